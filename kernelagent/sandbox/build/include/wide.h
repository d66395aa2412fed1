// What the lean headers leave out of ATen, for sources that need it: lists of tensors, indexing and IValue.
#include <ATen/DeviceGuard.h>
#include <ATen/ScalarOps.h>
#include <ATen/TensorIndexing.h>
