"""What changes after patching, in ways that leave the module's own attributes as they were."""

import copy
import io

import pytest
import torch
from exporting import ANY_SIZE, TASK, Stack, imported, kernel_calls, rendered
from torch import nn

from kernelagent.export.runtime.reference import original_class

pytestmark = pytest.mark.usefixtures("no_gradients")

IN_THE_CLASS = {"        self.floor = floor\n": "", "nn.Module):\n": "nn.Module):\n    floor = 0\n"}
NOT_ON_META = {"        y = (": "        assert torch.compiler.is_compiling() or x.isfinite().all()\n        y = ("}
OPTIONAL = {"* scale)": "* scale * getattr(self, 'gain', 1))"}
UNSAVED = {
    "* scale)": "* scale * self.gain)",
    "= floor\n": "= floor\n        self.register_buffer('gain', torch.ones(16), persistent=False)\n",
}
LEFT_OVER = {"= floor\n": "= floor\n        self.linear.forward = self.linear.forward\n"}
OTHER = nn.Linear(16, 16)
CHANGES = {
    "a submodule's forward": ({}, lambda layer: setattr(layer.linear, "forward", torch.tanh)),
    "another module's forward": ({}, lambda layer: setattr(layer.linear, "forward", OTHER.forward)),
    "a forward that was there": (LEFT_OVER, lambda layer: setattr(layer.linear, "forward", OTHER.forward)),
    "a class's value is hidden": (IN_THE_CLASS, lambda layer: setattr(layer, "floor", 0.5)),
    "with no meta device": (IN_THE_CLASS | NOT_ON_META, lambda layer: setattr(layer, "floor", 0.5)),
    "a class's value": (IN_THE_CLASS, lambda layer: setattr(type(layer), "floor", 0.5)),
    "the class's forward": ({}, lambda layer: setattr(original_class(layer), "forward", lambda _, x, *__, **___: -x)),
    "a new buffer": (OPTIONAL, lambda layer: layer.register_buffer("gain", torch.full((16,), 3.0))),
    "an unsaved buffer": (UNSAVED, lambda layer: layer.gain.mul_(3)),
}


def edited(edits):
    source = TASK.source
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    return imported(rendered(ANY_SIZE, task=TASK.model_copy(update={"source": source})))


def served_twice(edits, compiled):
    """The patched model, what calls it, and its plain twin."""
    plain = Stack([(fast := edited(edits)).EXPORT.reference.task.Model(16)]).eval()
    fast.patch(model := copy.deepcopy(plain))
    torch.compiler.reset()
    call = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    call(x := torch.randn(4, 16))
    before = kernel_calls()
    torch.testing.assert_close(call(x), plain(x))
    assert kernel_calls() == before + 1
    return model, call, plain


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_the_result_follows_the_change(name, compiled):
    edits, change = CHANGES[name]
    model, call, plain = served_twice(edits, compiled)
    change(model[0])
    change(plain[0])
    if edits is LEFT_OVER and torch.__version__ < "2.14":  # It has no guard on the module that a method is bound to.
        torch.compiler.reset()
    with pytest.warns(match="falls back"):
        torch.testing.assert_close(call(x := torch.randn(4, 16)), plain(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hook_on_all_modules_sees_the_submodules(compiled):
    _, call, plain = served_twice({}, compiled)
    hook = nn.modules.module.register_module_forward_hook(lambda part, _, y: y + 1 if type(part) is nn.Linear else y)
    with hook, pytest.warns(match="hooks on all modules"):
        torch.testing.assert_close(call(x := torch.randn(4, 16)), plain(x))


@pytest.mark.filterwarnings("error:ModelNew falls back")
def test_a_forward_that_a_removed_hook_left_is_served_and_can_be_saved():
    model, call, plain = served_twice({}, compiled=True)
    model[0].linear.forward = model[0].linear.forward
    for each in (call, model):
        torch.testing.assert_close(each(x := torch.randn(4, 16)), plain(x))
    torch.save(model, io.BytesIO())


def test_model_new_follows_an_unsaved_buffer():
    model, x = edited(UNSAVED).ModelNew(16).eval(), torch.randn(4, 16)
    once = model(x, 2.0)
    model.gain.mul_(3)
    with pytest.warns(match="falls back"):
        torch.testing.assert_close(model(x, 2.0), 3 * once)
