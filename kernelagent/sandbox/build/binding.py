"""Writes main.cpp with a binding that needs no pybind11."""

import re

from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.build.tokens import Unsupported

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_DOCSTRING = r'[^"\\\n\r]*'
_DEFINITION = re.compile(rf'\s*m\.def\(\s*"(\w+)"\s*,\s*&?\s*(\w+)\s*(?:,\s*"({_DOCSTRING})"\s*)?\)\s*;')
_PLAIN_MODULE = re.compile(
    rf"^PYBIND11_MODULE\(\s*TORCH_EXTENSION_NAME\s*,\s*m\s*\)\s*\{{((?:{_DEFINITION.pattern})+)\s*\}}\s*\Z",
    re.MULTILINE,
)
_NEEDS_STOCK = re.compile(r"\b(PYBIND11_\w+|pybind11|py\s*::|TORCH_LIBRARY\w*)")
# Stock's binding comes after the source and uses these names, so a macro of that name breaks it.
_BREAKS_STOCK = re.compile(r"#\s*define\s+(m|def|torch)\b")


def main_file(request: BuildRequest) -> str:
    if request.no_implicit_headers or not (request.is_python_module and request.with_pytorch_error_handling):
        raise Unsupported("the options of load_inline are unusual")
    source, exports = _exports(request)
    if found := _NEEDS_STOCK.search(f"{source}\n{request.cuda_source}") or _BREAKS_STOCK.search(source):
        raise Unsupported(f"the source uses {found[0]}")
    names = [request.name, *(function for _, function, _ in exports)]
    if not all(map(_NAME.fullmatch, names)) or not all(re.fullmatch(_DOCSTRING, doc) for *_, doc in exports):
        raise Unsupported("a name or a docstring is unusual")
    lines = [source, f"PyMODINIT_FUNC PyInit_{request.name}() {{", "static PyMethodDef kernelagent_methods[] = {"]
    lines += [_entry(*export) for export in exports]
    lines += [
        "{}};",
        "static PyModuleDef kernelagent_module =",
        f'{{PyModuleDef_HEAD_INIT, "{request.name}", nullptr, 0, kernelagent_methods}};',
        "return PyModuleDef_Init(&kernelagent_module); }",
    ]
    return "\n".join(lines) + "\n"


def _exports(request: BuildRequest) -> tuple[str, list[tuple[str, str, str]]]:
    """The source without its own binding, and each export's Python name, C++ name and docstring."""
    source = request.cpp_file
    if request.functions is not None:
        return source, [(name, name, docstring) for name, docstring in request.functions.items()]
    module = _PLAIN_MODULE.search(source)
    exports = _DEFINITION.findall(module[1]) if module else []
    if module is None or len({name for name, *_ in exports}) < len(exports):
        raise Unsupported("the source's own binding is more than a list of functions")
    return source[: module.start()] + "\n" * module[0].count("\n"), exports


def _entry(name: str, function: str, docstring: str) -> str:
    call = (
        f'kernelagent::Exported<decltype({function})>::call<{function}>("{name}", kernelagent_all, kernelagent_count)'
    )
    parameters = "PyObject*, PyObject* const* kernelagent_all, Py_ssize_t kernelagent_count"
    return f'kernelagent::method("{name}", []({parameters}) {{ return {call}; }}, "{docstring}"),'
