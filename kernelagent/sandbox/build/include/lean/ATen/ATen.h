// Stands in for torch's header of this name, without IValue and all that needs it.
#pragma once
#include <c10/util/Logging.h>

#include <ATen/Dispatch.h>
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <c10/core/InferenceMode.h>
