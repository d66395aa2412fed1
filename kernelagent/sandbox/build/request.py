"""What a candidate asks `load_inline` to build, and what comes of it."""

import hashlib
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

MAX_SOURCE = 2_000_000
"""Characters in one file of an extension."""

Source = Annotated[str, Field(max_length=MAX_SOURCE)]
Words = Annotated[list[Annotated[str, Field(max_length=4096)]], Field(max_length=1024)]
Method = Literal["fast", "stock"]


class BuildRequest(BaseModel):
    """The arguments of `load_inline` that change the result. A list of sources is joined as `load_inline` joins it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(max_length=200)
    cpp_source: Source
    cuda_source: Source | None = None
    functions: dict[Source, Source] | None = Field(default=None, max_length=1024)
    """Each exported name with its docstring. None where the source has its own `PYBIND11_MODULE`."""
    extra_cflags: Words = []
    extra_cuda_cflags: Words = []
    extra_ldflags: Words = []
    extra_include_paths: Words = []
    with_cuda: bool = False
    is_python_module: bool = True
    with_pytorch_error_handling: bool = True
    no_implicit_headers: bool = False

    @classmethod
    def from_call(
        cls,
        name: Any,
        cpp_sources: Any,
        cuda_sources: Any = None,
        sycl_sources: Any = None,
        functions: Any = None,
        extra_cflags: Any = None,
        extra_cuda_cflags: Any = None,
        extra_sycl_cflags: Any = None,
        extra_ldflags: Any = None,
        extra_include_paths: Any = None,
        build_directory: Any = None,
        verbose: Any = False,
        with_cuda: Any = None,
        with_sycl: Any = None,
        is_python_module: Any = True,
        with_pytorch_error_handling: Any = True,
        keep_intermediates: Any = True,
        use_pch: Any = False,
        no_implicit_headers: Any = False,
    ) -> Self:
        """Takes exactly what `load_inline` takes."""
        if sycl_sources or with_sycl:
            raise ValueError("load_inline: SYCL is not supported; use cpp_sources and cuda_sources")
        try:
            return cls(
                name=name,
                cpp_source=_joined("cpp_sources", cpp_sources),
                cuda_source=_joined("cuda_sources", cuda_sources) if cuda_sources else None,
                functions=_functions(functions),
                extra_cflags=_flags("extra_cflags", extra_cflags),
                extra_cuda_cflags=_flags("extra_cuda_cflags", extra_cuda_cflags),
                extra_ldflags=_flags("extra_ldflags", extra_ldflags),
                extra_include_paths=[os.fspath(path) for path in extra_include_paths or []],
                with_cuda=bool(cuda_sources if with_cuda is None else with_cuda),
                is_python_module=bool(is_python_module),
                with_pytorch_error_handling=bool(with_pytorch_error_handling),
                no_implicit_headers=bool(no_implicit_headers),
            )
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"load_inline: {first['loc'][0]}: {first['msg']}") from None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    @property
    def cpp_file(self) -> str:
        """main.cpp as `load_inline` writes it, up to the binding that it appends."""
        return self.cpp_source if self.no_implicit_headers else "#include <torch/extension.h>\n" + self.cpp_source

    @property
    def cuda_file(self) -> str | None:
        """cuda.cu as `load_inline` writes it. Both build paths keep its line numbers."""
        if self.cuda_source is None or self.no_implicit_headers:
            return self.cuda_source
        return "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>\n" + self.cuda_source


class Built(BaseModel):
    library: Path
    """One self-contained file, which loads from any path."""
    module_name: str
    is_python_module: bool
    method: Method


class BuildFailure(BaseModel):
    status: Literal["build_error", "timeout"] = "build_error"
    message: str


def cuda_line(request: BuildRequest, line: int) -> str | None:
    """The candidate's text at a line of cuda.cu, as nvcc and compute-sanitizer number them."""
    return _own_line(request.cuda_file or "", request.cuda_source or "", line)


def cpp_line(request: BuildRequest, line: int) -> str | None:
    """The candidate's text at a line of main.cpp."""
    return _own_line(request.cpp_file, request.cpp_source, line)


def _own_line(file: str, source: str, line: int) -> str | None:
    lines = source.split("\n")
    index = line - 1 - (file.count("\n") - source.count("\n"))
    return lines[index].strip() or None if 0 <= index < len(lines) else None


def _joined(argument: str, sources: Any) -> str:
    if isinstance(sources, str):
        return sources
    if not isinstance(sources, list) or not all(isinstance(source, str) for source in sources):
        raise TypeError(f"load_inline: {argument} must be a string or a list of strings, not {sources!r:.80}")
    return "\n".join(sources)


def _functions(functions: Any) -> dict[str, str] | None:
    if functions is None:
        return None
    if isinstance(functions, str):
        functions = [functions]
    if isinstance(functions, list):
        functions = {name: name for name in functions}
    if not isinstance(functions, dict):
        raise ValueError(f"load_inline: functions must be a list or a dict, not {type(functions).__name__}")
    return {str(name): str(docstring) for name, docstring in functions.items()}


def _flags(argument: str, flags: Any) -> list[str]:
    if not flags:
        return []
    if not isinstance(flags, list | tuple) or not all(isinstance(flag, str) for flag in flags):
        raise TypeError(f"load_inline: {argument} must be a list of strings, not {flags!r:.80}")
    return [flag.strip() for flag in flags if flag.strip()]
