"""Finds the compilers, and the parts of torch that they need, without importing torch."""

import importlib.util
import os
import re
import sys
import sysconfig
from pathlib import Path

from pydantic import BaseModel

from kernelagent.errors import MachineError
from kernelagent.sandbox.programs import files_of, find, output, part_of

_BINUTILS = ("nm", "readelf", "c++filt")


class Toolchain(BaseModel):
    """None stands for what is missing."""

    cxx: Path | None
    cxx_version: str | None
    binutils: dict[str, Path | None]
    compiler_files: list[Path]
    """What the C and C++ compilers need from outside the system's folders."""
    nvcc: Path | None
    nvcc_version: str | None
    cuda_home: Path | None
    unfit_nvcc: str | None
    """The version of one that was passed over, because its major version is not that of torch's CUDA."""
    ninja: Path | None
    sanitizer: Path | None
    """compute-sanitizer."""
    ncu: Path | None
    """Nsight Compute."""
    python_include: Path | None
    """The folder of Python.h."""
    torch_home: Path
    torch_version: str
    torch_cuda: str | None
    """Such as `13.0`."""
    standard: str
    """The `-std=` flag that this torch builds extensions with."""
    wheels: list[Path]
    """NVIDIA's wheels, which have the cuBLAS and cuDNN that a toolkit may lack."""

    @property
    def cuda_major(self) -> int:
        return int(_major(self.nvcc_version) or 0)

    @property
    def readable(self) -> list[Path]:
        """For every process that compiles, as torch.compile does too, or that loads what was compiled."""
        # A toolkit in /usr is readable as part of the system, without /usr/src.
        toolkit = [self.cuda_home] if self.cuda_home and self.cuda_home != Path("/usr") else []
        return [*toolkit, *self.compiler_files]

    def require(self, *, cuda: bool) -> None:
        if self.cxx is None:
            raise MachineError("No C++ compiler was found. Install g++ (apt install g++), or set CXX to one.")
        if missing := [name for name, program in self.binutils.items() if program is None]:
            raise MachineError(f"{missing[0]} was not found. Install binutils (apt install binutils).")
        if self.python_include is None:
            version = sysconfig.get_python_version()
            raise MachineError(f"Python.h was not found. Install Python's headers (apt install python{version}-dev).")
        if self.ninja is None:
            raise MachineError("ninja was not found. Install it with: pip install ninja")
        if cuda and self.nvcc is None:
            raise MachineError(self._how_to_get_nvcc())

    def _how_to_get_nvcc(self) -> str:
        cause = "nvcc was not found."
        if self.unfit_nvcc:
            cause = f"This torch is built for CUDA {self.torch_cuda}, and the only nvcc found is {self.unfit_nvcc}."
        if _major(self.torch_cuda) != "12":
            return f"{cause} Run pip install '.[cuda]' in kernelagent's clone, or set CUDA_HOME to a toolkit."
        return (
            f"{cause} No wheel has the nvcc of CUDA 12. Set CUDA_HOME to NVIDIA's toolkit {self.torch_cuda}, or run: "
            f"conda install -c conda-forge cuda-nvcc={self.torch_cuda}. Or install a torch that is built for CUDA 13, "
            "which needs driver 580 or later."
        )


def find_toolchain() -> Toolchain:
    torch_home = _torch_home()
    about_torch = (torch_home / "version.py").read_text()
    wheels = _wheels()
    torch_cuda = _match(r"cuda\b.*= '(\d+\.\d+)", about_torch)
    cuda_home, nvcc_version = _toolkit(wheels, _major(torch_cuda))
    cxx = _cxx()
    # torch.compile takes g++ where CXX is not set. nvcc and Triton take the C compiler.
    compilers = {cxx, find(os.environ.get("CXX", "g++")), find(os.environ.get("CC", "gcc"))}
    include = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    extensions = (torch_home / "utils" / "cpp_extension.py").read_text(encoding="utf-8")
    cuda_folders = [cuda_home / "bin", cuda_home / "compute-sanitizer"] if cuda_home else []
    return Toolchain(
        cxx=cxx,
        cxx_version=output(cxx, "--version").partition("\n")[0] if cxx else None,
        binutils={name: part_of(cxx, name) for name in _BINUTILS if cxx},
        compiler_files=sorted({file for compiler in compilers if compiler for file in files_of(compiler)}),
        nvcc=cuda_home / "bin" / "nvcc" if cuda_home else None,
        nvcc_version=nvcc_version if cuda_home else None,
        cuda_home=cuda_home,
        unfit_nvcc=None if cuda_home else nvcc_version,
        ninja=find("ninja", Path(sysconfig.get_path("scripts")), Path(sys.executable).parent),
        sanitizer=_sanitizer(cuda_folders, wheels),
        ncu=find("ncu", *cuda_folders),
        python_include=include if (include / "Python.h").exists() else None,
        torch_home=torch_home,
        torch_version=_match(r"__version__ = '(.+)'", about_torch) or "unknown",
        torch_cuda=torch_cuda,
        standard=_match(r"""['"]-fPIC['"], ['"](-std=c\+\+\d+)""", extensions) or "-std=c++20",
        wheels=wheels,
    )


def newer_runtime() -> Path | None:
    """The compiler's libstdc++, if it is newer than the one that this Python loads. What it builds then needs it."""
    if (cxx := _cxx()) is None:
        return None
    own = Path(output(cxx, "-print-file-name=libstdc++.so.6").strip()).resolve()
    # In a new interpreter, since this one may have been given another, which the sandbox would not inherit.
    asking = "import ctypes; ctypes.CDLL('libstdc++.so.6'); print(open('/proc/self/maps', 'rb').read())"
    loaded = output(Path(sys.executable), "-ISc", asking)
    needed, present = (int(_match(r"libstdc\+\+\.so\.6\.0\.(\d+)", text) or 0) for text in (own.name, loaded))
    return own if needed > present else None


def _cxx() -> Path | None:
    return find(os.environ.get("CXX", "c++")) or find("g++")


def _torch_home() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise MachineError("PyTorch is not installed. Install it with: pip install torch")
    return Path(spec.origin).parent


def _wheels() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations or [] if spec else []
    return sorted(include.parent for root in roots for include in Path(root).glob("*/include"))


def _toolkit(wheels: list[Path], torch_major: str | None) -> tuple[Path | None, str | None]:
    """The toolkit that the user named, or else the first with torch's major version of CUDA, and its version.

    Where all have another major version, only the version of the first.
    """
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if named and (toolkit := _inspect(Path(named) / "bin" / "nvcc")):
        return toolkit
    homes = [*wheels, Path("/usr/local/cuda")]
    unfit = None
    for nvcc in [find("nvcc"), *(home / "bin" / "nvcc" for home in homes)]:
        if nvcc and (toolkit := _inspect(nvcc)):
            if torch_major in (None, _major(toolkit[1])):
                return toolkit
            unfit = unfit or toolkit[1]
    return None, unfit


def _sanitizer(cuda_folders: list[Path], wheels: list[Path]) -> Path | None:
    """A toolkit's own comes first. Before 13.4 the wheel had it only in bin/, without the launcher that it needs."""
    homes = {wheel.resolve() for wheel in wheels}
    own = find("compute-sanitizer", *(folder for folder in cuda_folders if folder.parent not in homes))
    return own or find("compute-sanitizer", *(wheel / "compute-sanitizer" for wheel in wheels))


def _major(version: str | None) -> str | None:
    return version and version.partition(".")[0]


def _inspect(nvcc: Path) -> tuple[Path, str] | None:
    """Asks nvcc where it lives, since what is on the PATH may be a wrapper script."""
    version = _match(r"\bV(\d+\.\d+\.\d+)", output(nvcc, "--version"))
    if version is None:
        return None
    here = _match(r"#\$ _HERE_=(.+)", output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
    return Path(here or nvcc.resolve().parent).resolve().parent, version


def _match(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None
