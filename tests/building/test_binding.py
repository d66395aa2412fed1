"""The generated binding against pybind11's: one source, built both ways and called alike."""

import shutil

import numpy as np
import pytest
import torch

from kernelagent.sandbox.build.loading import load
from kernelagent.sandbox.build.request import BuildRequest

FUNCTIONS = {
    "tensor": "torch::Tensor tensor(const torch::Tensor& x) { return x + 1; }",
    "in_place": "void in_place(torch::Tensor& x) { x.mul_(1); }",
    "maybe": "c10::optional<torch::Tensor> maybe(c10::optional<torch::Tensor> x) { return x; }",
    "narrow": "int narrow(int x) { return x; }",
    "wide": "int64_t wide(int64_t x) { return x; }",
    "natural": "size_t natural(size_t x) { return x; }",
    "single": "float single(float x) { return abs(x); }",
    "real": "double real(const double x) { return x; }",
    "truth": "bool truth(bool x) { return x; }",
    "text": "std::string text(const std::string& x) { return x; }",
    "numbers": "std::vector<int64_t> numbers(std::vector<int64_t> x) { return x; }",
    "tensors": "std::vector<torch::Tensor> tensors(const std::vector<torch::Tensor>& x) { return x; }",
    "sizes": "std::vector<int64_t> sizes(at::IntArrayRef x) { return x.vec(); }",
    "scalar": "double scalar(const at::Scalar& x) { return x.toDouble(); }",
    "both": "std::tuple<int, double> both(std::tuple<int, double> x) { return x; }",
    "couple": "std::pair<torch::Tensor, bool> couple(torch::Tensor x) { return {x, x.dim() > 0}; }",
    "fresh": "torch::Tensor fresh(bool grad) { return torch::zeros({2}, torch::requires_grad(grad)); }",
    "undefined": "torch::Tensor undefined() { return {}; }",
    "fails": """int fails(int how) {
        TORCH_CHECK(how != 0, "checked ", how);
        TORCH_CHECK_INDEX(how != 1, "indexed");
        if (how == 2) throw std::invalid_argument("standard");
        if (how == 3) throw 3;
        return how;
    }""",
    "threaded": """int64_t threaded() {
        std::atomic<int64_t> sum{0};
        at::parallel_for(0, 1000, 1, [&](int64_t a, int64_t b) { for (auto i : c10::irange(a, b)) sum += i; });
        return sum;
    }""",
}
TENSORS = [torch.ones(2), torch.tensor(3), torch.tensor(2.5), torch.nn.Parameter(torch.ones(1), requires_grad=False)]
NUMBERS = [0, 1, 2, 3, -1, 2**31, 2**63, 2**70, 2.0, -2.5, True, np.int64(4), np.float32(1.5), np.bool_(True), 1j]
OTHERS = [
    None,
    "7",
    "é",
    b"a",
    [],
    [1, 2],
    (1, 2.5),
    [1.5],
    [None],
    {1},
    {1: 2},
    range(2),
    torch.Size([2]),
    TENSORS[:2],
]
CALLS = [(), (1, 1), *((value,) for value in TENSORS + NUMBERS + OTHERS)]
REQUEST = BuildRequest.from_call("binding", list(FUNCTIONS.values()), functions=list(FUNCTIONS))


@pytest.fixture(scope="module")
def modules(cpu_builder):
    fast, stock = cpu_builder.build(REQUEST), cpu_builder.build(REQUEST, stock=True)
    assert (fast.method, stock.method) == ("fast", "stock")
    return load(fast), load(stock)


def outcome(function, *args, **kwargs):
    try:
        return repr(function(*args, **kwargs))
    except TypeError:
        return TypeError
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error), str(error)


@pytest.mark.filterwarnings("ignore")
def test_every_call_ends_alike(modules):
    fast, stock = (
        {(name, repr(call)): outcome(getattr(module, name), *call) for name in FUNCTIONS for call in CALLS}
        for module in modules
    )
    assert fast == stock
    assert fast["narrow", "(2,)"] == "2"
    assert fast["fails", "(0,)"] == (RuntimeError, "checked 0")
    assert [outcome(module.narrow, x=1) for module in modules] == [TypeError, TypeError]


def test_a_wrong_call_names_both_signatures(cpu_builder):
    with pytest.raises(TypeError, match=r"narrow\(\).*takes \(int\) and was given \(float\)"):
        load(cpu_builder.build(REQUEST)).narrow(1.5)


def test_a_tensor_comes_back_as_itself_and_is_not_leaked(cpu_builder):
    module, x = load(cpu_builder.build(REQUEST)), torch.ones(1)
    before = x._use_count()
    assert module.tensors([x])[0] is x
    assert module.couple(x)[0] is x
    assert x._use_count() == before


def test_a_library_loads_from_anywhere_and_its_functions_can_be_replaced(cpu_builder, tmp_path):
    built = cpu_builder.build(REQUEST)
    copy = built.model_copy(update={"library": shutil.copy(built.library, tmp_path / "other name.so")})
    first, second = load(built), load(copy)
    first.wide = None
    assert second.wide(5) == 5
    assert second.__name__ == "binding"
