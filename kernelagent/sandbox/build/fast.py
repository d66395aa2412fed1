"""The fast path: main.cpp and the two halves of cuda.cu, compiled side by side and linked."""

import functools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kernelagent.sandbox.build import binding, diagnostics, flags, implicit, symbols
from kernelagent.sandbox.build.commands import Commands, run, write
from kernelagent.sandbox.build.diagnostics import Diagnostic
from kernelagent.sandbox.build.genuine_errors import GenuineErrors
from kernelagent.sandbox.build.job import Job
from kernelagent.sandbox.build.request import BuildFailure
from kernelagent.sandbox.build.splitter import Halves, split
from kernelagent.sandbox.build.tokens import Malformed, Unsupported

_NEEDS_WIDE = re.compile(r"::(cat|concat|stack|indexing)\b|\.index(_put_?)?\(")
"""Saves a try with the lean headers that is bound to fail."""


class Build:
    def __init__(self, job: Job) -> None:
        self.job, self.request, self.commands = job, job.request, Commands(job)
        self.genuine_errors = GenuineErrors(job.request, self.commands)

    def run(self) -> BuildFailure | None:
        """Raises `Unsupported` unless the outcome is surely the one that stock would have."""
        if errors := self._standard() or self._compile():
            return diagnostics.report(self.request, errors)
        missing = self._link()
        if exported := [name for name in missing if name.partition("(")[0] in (self.request.functions or {})]:
            return symbols.report(exported)
        if missing:
            raise Unsupported(f"{missing[0]} is undefined")
        return None

    def _standard(self) -> list[Diagnostic]:
        """A torch that needs a newer C++ than was asked for says so at once, to the preprocessor."""
        if not flags.standards(self.request) - {self.job.toolchain.standard}:
            return []
        for name, text in (("main.cpp", self.request.cpp_file), ("cuda.cu", self.request.cuda_file)):
            if text and (outcome := run(self.commands.preprocess(write(f"real/{name}", text)))).failed:
                for error in diagnostics.parse(outcome.output)[:1]:
                    if error.text.startswith("#error"):
                        return [Diagnostic(error.text, detail="leave out the -std= flag")]
        raise Unsupported("the C++ standard is not torch's own")

    def _compile(self) -> list[Diagnostic]:
        write("main.cpp", binding.main_file(self.request))
        steps = [lambda: self._gxx(self.commands.main, self.request.cpp_source)]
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
        write("host/cuda.cu", implicit.for_host(halves.host, self.job.toolchain))
        host = functools.partial(self._gxx, self.commands.host_half, halves.host)
        if halves.templates:
            return [lambda: host() or self._nvcc(halves.device + _instances(halves))]
        return [host, lambda: self._nvcc(halves.device)]

    def _gxx(self, command: Callable[..., list[str]], source: str) -> list[Diagnostic]:
        if not _NEEDS_WIDE.search(source):
            with suppress(Unsupported):
                return self._errors_of(command(wide=False))
        return self._errors_of(command(wide=True), wide=True)

    def _nvcc(self, text: str) -> list[Diagnostic]:
        write("device/cuda.cu", implicit.for_device(text, self.job.toolchain))
        return self._errors_of(self.commands.device_half(), device=True)

    def _errors_of(self, command: list[str], *, device: bool = False, wide: bool = False) -> list[Diagnostic]:
        if not (outcome := run(command)).failed:
            return []
        errors = diagnostics.parse(outcome.output)
        if sure := self.genuine_errors.sure(errors, device=device, wide=wide):
            return sure
        raise Unsupported(f"{'nvcc' if device else 'g++'} said: {errors[0].text if errors else outcome.output[-300:]}")

    def _link(self) -> list[str]:
        """Returns the symbols that nothing defines."""
        objects = ["main.o"] if self.request.cuda_file is None else ["main.o", "host.o", "device.o"]
        if (outcome := run(self.commands.link(objects))).failed:
            raise Unsupported(f"the linker said: {outcome.output[-300:]}")
        return symbols.unresolved(self.job)


def _instances(halves: Halves) -> str:
    """Takes the address of each template kernel that the host's half refers to, which instantiates it.

    An explicit instantiation would have to repeat `__grid_constant__`, and a symbol does not show that.
    """
    kernel = re.compile(rf"void ((?:\w+::)*(?:{'|'.join(halves.templates)})<.*?>)(\(.*\))")
    needed = filter(None, map(kernel.fullmatch, symbols.demangle(symbols.undefined("host.o"))))
    return "".join(f"\nvoid (*kernelagent_instance_{n}){x[2]} = {x[1]};" for n, x in enumerate(needed)) + "\n"
