"""The fast path: main.cpp and the two halves of cuda.cu, compiled side by side and linked."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelagent.sandbox.build import binding, diagnostics, flags, symbols
from kernelagent.sandbox.build.certainty import Certainty
from kernelagent.sandbox.build.commands import Commands, run
from kernelagent.sandbox.build.diagnostics import Diagnostic
from kernelagent.sandbox.build.job import Job
from kernelagent.sandbox.build.request import BuildFailure
from kernelagent.sandbox.build.splitter import Halves, split
from kernelagent.sandbox.build.tokens import Malformed, Unsupported

_IMPLICIT_HEADERS = {
    "": ["cstdint", "climits", "cstdio", "cassert"],
    r"\bstd\b": ["algorithm", "array", "limits", "tuple", "type_traits", "utility"],
    r"half|HALF": ["cuda_fp16.h"],
    r"bfloat|BF16": ["cuda_bf16.h"],
    r"\b(c10|at|torch)::|C10_|CUDA_KERNEL_ASSERT": ["c10/util/Half.h", "c10/util/BFloat16.h"],
}
"""Some of what <torch/types.h> gives a .cu file, each by the words that show a need for it."""


def build(job: Job) -> BuildFailure | None:
    """Raises `Unsupported` unless the outcome is surely the one that stock would have."""
    return _Build(job).run()


class _Build:
    def __init__(self, job: Job) -> None:
        self.job, self.request, self.commands = job, job.request, Commands(job)
        self.certainty = Certainty(job.request, self.commands)

    def run(self) -> BuildFailure | None:
        if errors := self._standard() or self._compile():
            return diagnostics.report(self.request, errors)
        if self._link():
            self._compile_wide()
            return self._missing_definitions(self._link())
        return None

    def _standard(self) -> list[Diagnostic]:
        """A torch that needs a newer C++ than was asked for says so at once, to the preprocessor."""
        if not flags.standards(self.request) - {self.job.toolchain.standard}:
            return []
        for name, text in (("main.cpp", self.request.cpp_file), ("cuda.cu", self.request.cuda_file)):
            if text and (outcome := run(self.commands.preprocess(_write(f"real/{name}", text)))).failed:
                for error in diagnostics.parse(outcome.output)[:1]:
                    if error.text.startswith("#error"):
                        return [Diagnostic(error.text, detail="leave out the -std= flag")]
        raise Unsupported("the C++ standard is not torch's own")

    def _compile(self) -> list[Diagnostic]:
        _write("main.cpp", binding.main_file(self.request))
        steps = [lambda: self._gxx(self.commands.main)]
        if self.request.cuda_file is not None:
            try:
                steps += self._cuda_steps(split(self.request.cuda_file))
            except Malformed as error:
                return [Diagnostic(str(error), "cuda.cu", error.line)]
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(step) for step in steps]
        # One sure error settles it, even if another step could not tell.
        errors = [error for future in futures if not future.exception() for error in future.result()]
        if not errors:
            for future in futures:
                future.result()
        return sorted(errors, key=lambda error: (error.file, error.line))

    def _cuda_steps(self, halves: Halves) -> list[Callable[[], list[Diagnostic]]]:
        _write("host/cuda.cu", _prelude(halves.host, only_numbers=True) + halves.host)
        if halves.templates:
            return [lambda: self._gxx(self.commands.host_half) or self._nvcc(halves.device + _instances(halves))]
        return [lambda: self._gxx(self.commands.host_half), lambda: self._nvcc(halves.device)]

    def _gxx(self, command: Callable[..., list[str]]) -> list[Diagnostic]:
        for wide in (False, True):
            outcome = run(command(wide=wide))
            if not outcome.failed:
                return []
            errors = diagnostics.parse(outcome.output)
            if sure := self.certainty.sure(errors, device=False, wide=wide):
                return sure
        raise Unsupported(f"g++ said: {errors[0].text if errors else outcome.output[-300:]}")

    def _nvcc(self, text: str) -> list[Diagnostic]:
        _write("device/cuda.cu", _prelude(text) + text)
        outcome = run(self.commands.device_half())
        if not outcome.failed:
            return []
        errors = diagnostics.parse(outcome.output)
        if sure := self.certainty.sure(errors, device=True, wide=False):
            return sure
        raise Unsupported(f"nvcc said: {errors[0].text if errors else outcome.output[-300:]}")

    def _link(self) -> list[str]:
        """Returns the symbols that nothing defines."""
        objects = ["main.o"] if self.request.cuda_file is None else ["main.o", "host.o", "device.o"]
        if (outcome := run(self.commands.link(objects))).failed:
            raise Unsupported(f"the linker said: {outcome.output[-300:]}")
        return symbols.unresolved(self.job)

    def _compile_wide(self) -> None:
        """The lean headers declare some inline functions that only the wide ones define."""
        missing = symbols.unresolved(self.job)
        if not all(map(self._is_exported, missing)):
            steps = [self.commands.main] + [self.commands.host_half] * (self.request.cuda_file is not None)
            with ThreadPoolExecutor() as pool:
                if any(outcome.failed for outcome in pool.map(run, [step(wide=True) for step in steps])):
                    raise Unsupported("a symbol is undefined")

    def _missing_definitions(self, missing: list[str]) -> BuildFailure | None:
        if exported := list(filter(self._is_exported, missing)):
            return symbols.report(exported)
        if missing:
            raise Unsupported(f"{missing[0]} is undefined")
        return None

    def _is_exported(self, symbol: str) -> bool:
        return symbol.partition("(")[0] in (self.request.functions or {})


def _instances(halves: Halves) -> str:
    """Explicit instantiations of the template kernels that the host's half refers to."""
    kernel = re.compile(rf"void (\w+::)*({'|'.join(halves.templates)})<")
    needed = filter(kernel.match, symbols.demangle(symbols.undefined("host.o")))
    return "".join(f"\ntemplate __global__ {signature};" for signature in needed) + "\n"


def _prelude(text: str, *, only_numbers: bool = False) -> str:
    wanted = [header for words, headers in _IMPLICIT_HEADERS.items() if re.search(words, text) for header in headers]
    lines = [f"#include <{header}>" for header in wanted if header.startswith("cuda_") or not only_numbers]
    if "c10/util/Half.h" in wanted and not only_numbers:
        lines.append("namespace at { using namespace c10; } namespace torch { using namespace at; }")
    return "\n".join([*lines, "#line 1\n"])


def _write(name: str, text: str) -> Path:
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
