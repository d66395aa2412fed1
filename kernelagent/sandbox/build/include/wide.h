// What the lean headers leave out of <torch/types.h>, for sources that turn out to need it.
#include <ATen/ATen.h>
#include <ATen/DeviceGuard.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>
