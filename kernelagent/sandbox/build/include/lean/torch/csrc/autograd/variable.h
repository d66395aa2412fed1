// Stands in for torch's header of this name. torch::empty and its like need only this function of it.
#pragma once
#include <ATen/core/Tensor.h>

namespace torch::autograd {
// A template, so that torch's own function takes over if it is included later. Factories pass it a new tensor.
template <class = void>
at::Tensor make_variable(at::Tensor fresh, bool requires_grad = false) {
  if (requires_grad) fresh.set_requires_grad(true);
  return fresh;
}
}  // namespace torch::autograd
