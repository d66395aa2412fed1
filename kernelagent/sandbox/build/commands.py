"""The command lines of the fast path, which mirror those that stock `load_inline` writes."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from torch.utils import cpp_extension

from kernelagent.sandbox.build import flags
from kernelagent.sandbox.build.job import HEADER, INCLUDE, LIBRARY, Job
from kernelagent.sandbox.toolchain import Toolchain

_QUIET = ["-fmax-errors=8", "-fno-diagnostics-show-caret"]


@dataclass
class Outcome:
    failed: bool
    output: str


def run(command: list[str]) -> Outcome:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return Outcome(done.returncode != 0, done.stderr + done.stdout)


def write(name: str, text: str) -> Path:
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def precompile(tools: Toolchain, header_flags: tuple[str, ...]) -> list[str]:
    source = ["-x", "c++-header", str(INCLUDE / HEADER), "-o", f"{HEADER}.gch"]
    return [*_gxx(tools, cuda=False), f"-I{INCLUDE / 'lean'}", *header_flags, *source]


class Commands:
    def __init__(self, job: Job) -> None:
        self._job, self._tools, self._flags = job, job.toolchain, flags.read(job.request)
        self._name = f"-DTORCH_EXTENSION_NAME={job.request.name}"
        self._gxx = [*_gxx(job.toolchain, cuda=job.request.with_cuda), self._name]

    def main(self, *, wide: bool) -> list[str]:
        return [*self._host(self._flags.main, "binding.h", wide), "main.cpp", "-o", "main.o"]

    def host_half(self, *, wide: bool) -> list[str]:
        defines = [flag for flag in cpp_extension.COMMON_NVCC_FLAGS if flag.startswith("-D")]
        source = ["-isystem", f"{self._tools.cuda_home}/include/cccl", "-x", "c++", "host/cuda.cu", "-o", "host.o"]
        return [*self._host([*defines, *self._flags.host], "host_half.h", wide), *source]

    def device_half(self) -> list[str]:
        return [*self._nvcc(), "-lineinfo", "-c", "device/cuda.cu", "-o", "device.o", *self._public_stubs()]

    def link(self, objects: list[str]) -> list[str]:
        # libtorch_python.so brings the rest of torch at import, and reading the rest here would take a second.
        torch = [f"-L{self._tools.torch_home / 'lib'}", "-Wl,--no-as-needed", "-ltorch_python"]
        cuda = ["-lcudart"] if self._job.request.with_cuda else []
        return [str(self._tools.cxx), *objects, "-shared", *self._flags.link, *torch, *cuda, "-o", LIBRARY]

    def preprocess(self, path: Path) -> list[str]:
        """With torch's real headers, and showing their macros."""
        if path.suffix == ".cu":
            return [*self._nvcc(), "-E", "-Xcompiler=-dD,-P", str(path)]
        return [*self._gxx, *self._flags.main, "-E", "-dD", "-P", str(path)]

    def _host(self, own: list[str], prelude: str, wide: bool) -> list[str]:
        assert self._job.headers is not None
        header = self._job.headers[" ".join(flags.of_header(own))] / HEADER
        tier = ["-include", str(INCLUDE / "wide.h")] if wide else [f"-I{INCLUDE / 'lean'}"]
        preludes = ["-include", str(header), *tier, f"-I{INCLUDE / 'light'}", "-include", str(INCLUDE / prelude)]
        return [*self._gxx, *own, *preludes, *_QUIET, "-pipe", "-c"]

    def _nvcc(self) -> list[str]:
        own = flags.pin_native(self._flags.device, self._job.capability)
        standard = [] if any(flag.startswith("-std=") for flag in own) else [self._tools.standard]
        common = [*_common(self._tools, cuda=True), self._name, *cpp_extension.COMMON_NVCC_FLAGS]
        compiler = ["-ccbin", cc] if (cc := os.environ.get("CC")) else []
        targets = cpp_extension._get_cuda_arch_flags(own)
        return [str(self._tools.nvcc), *compiler, *common, *targets, "-Xcompiler=-fPIC", *own, *standard]

    def _public_stubs(self) -> list[str]:
        """From CUDA 13 on, the launch stubs of template kernels are private to their file unless asked for."""
        return ["-static-global-template-stub=false"] if self._tools.cuda_major >= 13 else []


def _gxx(tools: Toolchain, *, cuda: bool) -> list[str]:
    return [str(tools.cxx), *_common(tools, cuda=cuda), "-fPIC", tools.standard]


def _common(tools: Toolchain, *, cuda: bool) -> list[str]:
    torch = tools.torch_home / "include"
    toolkit = [tools.cuda_home / "include"] if cuda and tools.cuda_home else []
    folders = [torch, torch / "torch/csrc/api/include", *toolkit, tools.python_include]
    # As -isystem, /usr/include would come before the C++ library's own wrappers of its headers.
    words = [word for folder in folders if folder != Path("/usr/include") for word in ("-isystem", str(folder))]
    return ["-DTORCH_API_INCLUDE_EXTENSION_H", *words]
