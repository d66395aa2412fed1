"""The compiler flags whose effect the fast path can reproduce. Any other flag makes the build a stock one."""

import re
import shlex
from dataclasses import dataclass

from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.build.tokens import Unsupported

_DEFINE = r"-[DU]\w+(=[\w.+-]*)?"
_IN_HEADER = re.compile(
    r"-m(arch|tune|prefer-vector-width)=[\w.-]+|-m(no-)?(avx|sse|ssse|fma|f16c|bmi|amx)[\w.-]*|-[DU]NDEBUG|-pthread"
    r"|-f(no-)?(openmp|fast-math|math-errno|trapping-math|signed-zeros|(finite-math-only|unsafe-math-optimizations))"
    r"|-f(no-)?(associative|reciprocal)-math"
)
"""g++ refuses a precompiled header that was made with other such flags."""
_HOST = re.compile(
    rf"{_IN_HEADER.pattern}|{_DEFINE}|-O([0-3]|fast)?|-std=c\+\+\d\d|-l\w+|-fPIC|-w|-W(all|extra|no-[\w-]+)"
    r"|-f(no-)?(unroll-loops|unroll-all-loops|tree-vectorize|openmp-simd|omit-frame-pointer|strict-aliasing)"
    r"|-ffp-contract=\w+"
)
_DEVICE = re.compile(
    rf"{_DEFINE}|-O[0-3]|-std=c\+\+\d\d|-l\w+|-w|-Wno-deprecated-gpu-targets"
    r"|--?(use_fast_math|restrict|expt-relaxed-constexpr|(expt-)?extended-lambda|generate-line-info)"
    r"|--?extra-device-vectorization|--?(Xptxas|ptxas-options)=[\w,=-]+"
    r"|--?(gencode|generate-code|arch|gpu-architecture|code|maxrregcount|ftz|prec-div|prec-sqrt|fmad|threads)=[\w,=]+"
)
_TAKES_VALUE = re.compile(
    r"--?(gencode|generate-code|arch|gpu-architecture|code|maxrregcount|threads|Xptxas|ptxas-options"
    r"|Xcompiler|compiler-options)"
)
_LINK = re.compile(r"-l\w+|-fopenmp|-pthread|-L/[\w/.+-]*")


@dataclass
class Flags:
    main: list[str]
    """For main.cpp."""
    host: list[str]
    """For the host's half of cuda.cu: what nvcc would pass on to g++."""
    device: list[str]
    link: list[str]


def read(request: BuildRequest) -> Flags:
    if request.extra_include_paths or (request.cuda_source is not None and not request.with_cuda):
        raise Unsupported("the options of load_inline are unusual")
    main, link = _words(request.extra_cflags), _words(request.extra_ldflags)
    host, device = _nvcc(_words(request.extra_cuda_cflags) if request.cuda_source is not None else [])
    _allow(_HOST, main + host)
    _allow(_LINK, link)
    return Flags(main, host, device, link)


def of_header(flags: list[str]) -> tuple[str, ...]:
    """The flags of the precompiled header that serves these. One made with -O2 serves -O1 and -O3 as well."""
    level = ["-O0", *(flag for flag in flags if flag.startswith("-O"))][-1]
    kept = [flag for flag in flags if _IN_HEADER.fullmatch(flag)]
    # Order only matters where one flag undoes another.
    if not any(flag.startswith(("-fno-", "-mno-", "-U")) for flag in kept) and str(kept).count("-march") < 2:
        kept = sorted(set(kept))
    return (*{"-O0": [], "-Ofast": ["-Ofast"]}.get(level, ["-O2"]), *kept)


def standards(request: BuildRequest) -> set[str]:
    return set(re.findall(r"-std=c\+\+\d\d", " ".join(request.extra_cflags + request.extra_cuda_cflags)))


def pin_native(flags: list[str], capability: str | None) -> list[str]:
    """A compiler sees no GPU, so nvcc must be told what `native` is."""
    target = "sm_" + (capability or "7.5").replace(".", "")
    return [re.sub(r"(^|-arch[= ]|-gpu-architecture[= ])native\b", rf"\g<1>{target}", flag) for flag in flags]


def _words(flags: list[str]) -> list[str]:
    """Stock hands the flags to a shell, joined."""
    line = " ".join(flags)
    if not re.fullmatch(r"[\w =,./+-]*", line, re.ASCII):
        raise Unsupported("a flag means something to the shell")
    return shlex.split(line)


def _nvcc(words: list[str]) -> tuple[list[str], list[str]]:
    host, device, rest = list[str](), list[str](), iter(words)
    for word in rest:
        flag = f"{word}={next(rest, '')}" if _TAKES_VALUE.fullmatch(word) else word
        name, _, value = flag.partition("=")
        if name in ("-Xcompiler", "--compiler-options"):
            host += value.split(",")
        else:
            _allow(_DEVICE, [flag])
            host += [flag] if flag.startswith(("-D", "-U", "-O", "-std=")) else []
        device.append(flag)
    return host, device


def _allow(pattern: re.Pattern[str], flags: list[str]) -> None:
    for flag in flags:
        if not pattern.fullmatch(flag):
            raise Unsupported(f"the flag {flag} is unusual")
