"""A task, a candidate and a run to export. The extension uses Python's C API alone, so a stock build takes a second."""

import importlib.util
import itertools
import sys
from datetime import UTC, datetime
from pathlib import Path

from torch import nn

from kernelagent.export.rendering import render_module
from kernelagent.runs.record import Attempt, Bench, Budget, Header, Run
from kernelagent.schema.preparation import Form, Formula, ListedSize, Machine, Preparation, Span, Value
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Accuracy, Timing, Verdict

TASK = Task(
    filename="scaled.py",
    source="""import torch
from torch import nn

import parts.sizes
from parts.layers import make_linear

torch.manual_seed(5)


class Model(nn.Module):
    def __init__(self, width, floor=0.0):
        super().__init__()
        self.linear = make_linear(width)
        self.floor = floor

    def forward(self, x, scale, mask=None):
        y = (self.linear(x) * scale).clamp(min=self.floor)
        return y if mask is None else y * mask


def get_inputs():
    return [torch.randn(4, parts.sizes.WIDTH), 2.0]


def get_init_inputs():
    return [parts.sizes.WIDTH]
""",
    helpers={
        "parts/sizes.py": "WIDTH = 16\n",
        "parts/layers.py": "import torch\nfrom . import sizes\n\nmake_linear = lambda n: torch.nn.Linear(n, n)\n",
    },
)

# A drop-in. It renames the weights, keeps a workspace, and returns a transposed layout.
CANDIDATE = '''import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <Python.h>
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
static long calls = 0;
static PyObject* finish(PyObject*, PyObject* args) {
    long address, n; float scale;
    if (!PyArg_ParseTuple(args, "llf", &address, &n, &scale)) return nullptr;
    float* y = (float*)address;
    for (long i = 0; i < n; i++) y[i] = y[i] * scale < 0 ? 0 : y[i] * scale;
    return PyLong_FromLong(++calls);
}
static PyObject* count(PyObject*, PyObject*) { return PyLong_FromLong(calls); }
static PyMethodDef methods[] = {{"finish", finish, METH_VARARGS}, {"count", count, METH_NOARGS}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "finish", nullptr, -1, methods};
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
"""
extension = load_inline("finish", SOURCE, no_implicit_headers=True)


class ModelNew(torch.nn.Module):
    def __init__(self, width, floor=0.0):
        super().__init__()
        self.gemm = torch.nn.Linear(width, width)
        self.scratch = None

    def forward(self, x, scale):
        if self.scratch is None:
            self.scratch = x.new_empty(16, 4)
        weight, bias = self.gemm.weight, self.gemm.bias[:, None]
        y = self.scratch.copy_(weight @ x.t()) + bias
        extension.finish(y.data_ptr(), y.numel(), scale)
        return y.t()
'''
ANY_SIZE = CANDIDATE.replace("self.scratch.copy_(weight @ x.t())", "weight @ x.t()")
PACKS = ANY_SIZE.replace(
    "self.gemm.weight, self.gemm.bias[:, None]",
    'vars(self).setdefault("packed", (self.gemm.weight.clone(), self.gemm.bias[:, None].clone()))',
)

CPU = Machine(kind="cpu", name="Test CPU", memory_bytes=1, cores=1, torch="2.14", python="3.11")
PREPARATION = Preparation(
    inputs=[
        Value(name="inputs[0]", dtype="float32", shape=[4, 16], strides=[16, 1]),
        Value(name="inputs[1]", dtype="float", literal="2.0"),
    ],
    outputs=[Value(name="output", dtype="float32", shape=[4, 16], strides=[16, 1])],
    weights=[Value(name="linear.weight", dtype="float32", shape=[16, 16])],
)
ROWS = [Formula(keywords=["rows"], factor=1), Formula(offset=16)]
SIZED = {
    "task": TASK.model_copy(
        update={
            "source": TASK.source.replace(
                "inputs():\n    return [torch.randn(4", "inputs(rows=4):\n    return [torch.randn(rows"
            )
        }
    ),
    "preparation": PREPARATION.model_copy(
        update={
            "spans": {"rows": Span(low=2, high=40)},
            "sizes": [ListedSize(size={"rows": 4}, inputs=PREPARATION.inputs, outputs=PREPARATION.outputs)],
            "forms": [Form(name=name, shape=ROWS, contiguous=True) for name in ("inputs[0]", "output")],
        }
    ),
}
_serial = itertools.count()
_imported = []


class Stack(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = x + layer(x.sin(), scale=2.0)
        return x


def correct(speedup=2.0):
    timing = Timing(
        baseline="eager", speedup=speedup, low=speedup - 0.01, high=speedup + 0.01, baselines_ms={"eager": 1}, rounds=20
    )
    accuracy = Accuracy(error=2e-7, allowed=5e-5, truth="float64")
    return Verdict(status="ok", message="", time_ms=1 / speedup, timing=timing, accuracy=accuracy)


def run_of(*attempts, task=TASK, machine=CPU, preparation=PREPARATION, **settings):
    """Each attempt is its code and its verdict."""
    header = Header(
        version="0", created=datetime.now(UTC), task=task.filename, settings=JudgeSettings(**settings), budget=Budget()
    )
    return Run(
        folder=Path("run"),
        header=header,
        task=task,
        bench=Bench(machine=machine, preparation=preparation),
        attempts=[
            Attempt(number=number, round=1, goal="first", code=code, verdict=verdict)
            for number, (code, verdict) in enumerate(attempts, 1)
        ],
    )


def rendered(code=CANDIDATE, lacks=(), **details):
    run = run_of((code, correct()), **details)
    verdict = correct().model_copy(update={"lacks": list(lacks), "graph_ms": 1.0})
    return render_module(run, run.best, run.bench, verdict)


def kernel_calls():
    """Of the extensions of all exports, as they count them."""
    extensions = {name: extension for module in _imported for (name, _), extension in module._EXTENSIONS.items()}
    return sum(extension.count() for extension in extensions.values() if hasattr(extension, "count"))


def imported(text):
    """Writes the text to the working folder and imports it."""
    path = Path(f"fast{next(_serial)}.py")
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    _imported.append(module)
    return module
