"""What a model is told of a failed build, and that only errors which stock would share are told at once."""

import os
from pathlib import Path
from unittest import mock

import pytest

from kernelagent.sandbox.build import binding, commands, diagnostics, environment, fast, genuine_errors
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.job import Job
from kernelagent.sandbox.build.names import declared_in
from kernelagent.sandbox.build.request import BuildFailure, BuildRequest
from kernelagent.sandbox.build.tokens import Unsupported
from kernelagent.schema.settings import cache_folder

DECLARATION = "torch::Tensor run(torch::Tensor x);"
CUDA = """
__global__ void kernel(float* x) {
    KERNEL
}
torch::Tensor run(torch::Tensor x) {
    HOST
    kernel<<<1, 1>>>(x.data_ptr<float>());
    return x;
}
"""


def cuda(kernel="", host="", declaration=DECLARATION):
    source = CUDA.replace("KERNEL", kernel).replace("HOST", host)
    return BuildRequest.from_call("failing", declaration, source, functions=["run"])


def cpp(body):
    return BuildRequest.from_call("failing", f"torch::Tensor run(torch::Tensor x) {{\n{body}\n}}", functions=["run"])


DONE = {}


def run_once(command):
    """Most of these sources differ in one file of three. The same command on the same text ends the same way."""
    if not (sources := [Path(word) for word in command if word.endswith((".cpp", ".cu"))]):
        return commands.run(command)
    made = [Path(word) for word in command if word.endswith(".o")]
    if (key := (*command, sources[0].read_text())) not in DONE:
        DONE[key] = commands.run(command), {file: file.read_bytes() for file in made if file.exists()}
    outcome, files = DONE[key]
    for file, content in files.items():
        file.write_bytes(content)
    return outcome


@pytest.fixture
def attempt(cuda_builder, monkeypatch):
    """The fast path alone, in this process, so that a fall-back shows without a stock build's minute."""
    for module in (fast, genuine_errors):
        monkeypatch.setattr(module, "run", run_once)

    def attempt(request):
        headers = cuda_builder._headers_for(request)
        job = Job(request=request, toolchain=cuda_builder.toolchain, capability="9.0", headers=headers)
        with mock.patch.dict(os.environ):
            environment.enter(job.toolchain, job.capability)
            try:
                failure = fast.Build(job).run()
            except Unsupported:
                return "stock"
        return failure.message if failure else "built"

    return attempt


def test_undeclared_names_in_both_halves_come_with_their_lines(attempt):
    assert attempt(cuda("x[0] = stride;", "int rows = batch_size;")) == (
        'cuda_sources: error: identifier "stride" is undefined\n'
        "    x[0] = stride;\n"
        "cuda_sources: error: 'batch_size' was not declared in this scope\n"
        "    int rows = batch_size;"
    )


def test_syntax_errors_and_wrong_arguments(attempt):
    message = attempt(cuda("x[0] = 1 x[1] = 2;", "kernel<<<1, 1>>>(x);"))
    assert 'expected a ";"\n    x[0] = 1 x[1] = 2;' in message
    assert "cannot convert 'at::Tensor' to 'float*'\n    kernel<<<1, 1>>>(x);" in message


def test_an_unclosed_brace(attempt):
    assert "'{' has no matching bracket" in attempt(cuda("if (x) {"))


def test_an_export_must_be_declared_in_cpp_sources(attempt):
    assert "each name in `functions` must be declared in cpp_sources" in attempt(cuda(declaration=""))


def test_a_declaration_that_differs_from_its_definition(attempt):
    message = attempt(cuda(declaration="torch::Tensor run(const torch::Tensor& x);"))
    assert "undefined symbol: run(at::Tensor const&)" in message


def test_the_cuda_file_does_not_see_what_the_cpp_file_declares(attempt):
    message = attempt(cuda(host="int n = rows_of_x;", declaration="constexpr int rows_of_x = 1;" + DECLARATION))
    assert "'rows_of_x' was not declared" in message


def test_a_name_that_torch_lacks_is_an_error_but_one_that_only_the_fast_path_lacks_is_not(attempt):
    assert "'rectify' is not a member of 'torch'" in attempt(cpp("return torch::rectify(x);"))
    assert attempt(cpp("return torch::nn::functional::relu(x);")) == "stock"


def test_a_device_function_that_only_the_splitter_hid_is_no_error(attempt):
    source = "template <int> __device__ int tile();\nusing Size = decltype(tile<1>());\n"
    request = cuda().model_copy(update={"cuda_source": source + cuda().cuda_source})
    assert attempt(request) == "stock"


def test_lists_of_tensors_and_indexing_build_with_the_wide_headers(attempt):
    assert attempt(cpp("return torch::cat({x, x}).index({torch::indexing::Slice(0, 1)});")) == "built"


def test_a_hung_compiler_costs_one_timeout_and_is_gone(warm, cpu_builder):
    doubling = "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(60))
    name = f"hangs_{os.getpid()}"
    request = BuildRequest.from_call(name, f"#define A0\n{doubling}A60\nint f() {{ return 1; }}", functions="f")
    failure = Builder(warm, None, cache_folder(), limit=2).build(request)
    assert failure == BuildFailure(status="timeout", message="The build ran past its limit of 2 s.")
    assert not [path for path in Path("/proc").glob("[0-9]*/cmdline") if name.encode() in command_line(path)]


def test_a_compiler_over_a_limit_is_the_candidates_fault(cpu_builder):
    flood = [";", *["sleep 60 &"] * 99, "wait;", "true"]
    request = BuildRequest.from_call("crowd", "int f;", no_implicit_headers=True, extra_ldflags=flood)
    assert cpu_builder.build(request).message.startswith("The compiler started more than 64 processes")


def command_line(path):
    try:
        return path.read_bytes()
    except OSError:
        return b""


def test_a_stock_failure_has_no_ninja_log_and_no_paths(cuda_builder):
    kernels = "\n".join(f"__global__ void k{n}() {{ missing{n}(); }}" for n in range(9))
    request = BuildRequest.from_call(
        "failing", "#include <vector>\nstd::vector<int&> v;", kernels, no_implicit_headers=True
    )
    message = cuda_builder.build(request.model_copy(update={"cpp_source": ""})).message
    assert message.count("error:") == diagnostics.MAX_ERRORS
    assert message.startswith('cuda_sources: error: identifier "missing0" is undefined\n    __global__ void k0()')
    in_header = cuda_builder.build(request.model_copy(update={"cuda_source": None})).message
    assert "    std::vector<int&> v;" in in_header
    assert not any(noise in message + in_header for noise in ("ninja", "/usr", "/tmp", "-isystem"))


def test_names_are_found_by_scope():
    names = declared_in(
        """#define MACRO(argument) {
        extern "C" { int c_function(int parameter); typedef void (*callback)(int); }
        enum __attribute__((packed)) Status { success = '}' };
        namespace at { struct Tensor { int member; }; inline void relu() { int local; } }
        at::Tensor global = f("{");"""
    )
    assert {"MACRO", "c_function", "callback", "success", "global"} <= names.unqualified
    assert {"Tensor", "relu"} <= names.anywhere - names.unqualified
    assert not {"argument", "parameter", "member", "local"} & names.anywhere


def test_a_macro_that_breaks_a_header_is_named():
    request = BuildRequest.from_call("x", "", "#define T 128\n#include <torch/extension.h>\n#define LATE 1")
    failure = diagnostics.explain(request, "/usr/include/State.h(12): error: expected an identifier")
    assert failure.message.endswith("may break it: T. Move them below it.")


def test_a_macro_that_breaks_stocks_binding_goes_to_stock():
    with pytest.raises(Unsupported, match="define m"):
        binding.main_file(BuildRequest.from_call("x", "#define m 64\nint f() { return m; }", functions=["f"]))
