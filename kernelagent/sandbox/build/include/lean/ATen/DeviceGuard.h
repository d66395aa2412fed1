// Stands in for torch's header of this name, through which every operator's header would reach IValue.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

namespace at {
// A template, so that torch's own function takes over if it is included later.
template <class = void>
std::optional<Device> device_of(const Tensor& tensor) {
  return tensor.defined() ? std::optional<Device>(tensor.device()) : std::nullopt;
}
}  // namespace at
