// Stands in for torch's header of this name: the little that kernels use of it, beyond the precompiled header.
#pragma once
#include <ATen/Parallel.h>
// Without it, torch::cuda would mean at::cuda.
#include <torch/cuda.h>

namespace torch {
using NoGradGuard = at::NoGradGuard;
}
