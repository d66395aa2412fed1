"""The headers that a .cu file gets through <torch/types.h>, given to each half only if its words show a need."""

import re

from kernelagent.sandbox.toolchain import Toolchain

_STANDARD = ["algorithm", "array", "limits", "tuple", "type_traits", "utility"]
_TORCH_NUMBERS = """#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
namespace at { using namespace c10; }
namespace torch { using namespace at; }
"""


def for_host(text: str, tools: Toolchain) -> str:
    return _includes(_nvcc_only(text, tools)) + "#line 1\n" + text


def for_device(text: str, tools: Toolchain) -> str:
    standard = _STANDARD if re.search(r"\bstd\b", text) else []
    headers = ["cassert", "climits", "cstdint", "cstdio", *standard, *_nvcc_only(text, tools)]
    numbers = _TORCH_NUMBERS if re.search(r"\b(c10|at|torch)::|C10_|CUDA_KERNEL_ASSERT", text) else ""
    return _includes(headers) + numbers + "#line 1\n" + text


def _nvcc_only(text: str, tools: Toolchain) -> list[str]:
    """What torch's headers include only when nvcc reads them. <cfloat> comes with CUDA 13's Thrust."""
    needs = {"cuda_fp16.h": r"half|HALF|_FP16", "cuda_bf16.h": r"bfloat|BF16"}
    if tools.cuda_major >= 13:
        needs["cfloat"] = r"\b(FLT|DBL)_"
    return [header for header, words in needs.items() if re.search(words, text)]


def _includes(headers: list[str]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)
