// The precompiled header. With lean/ on the include path it lacks IValue, the JIT's types and autograd, whose
// templates g++ would instantiate anew in every file that uses it.
#include <torch/types.h>

// Python.h and nvcc both bring these, and with them the float overloads of ::abs and ::exp.
#include <math.h>
#include <stdlib.h>

#include <thread>
#include <unordered_set>
