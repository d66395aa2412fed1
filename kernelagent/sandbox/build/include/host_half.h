// Gives g++ what nvcc gives the host code of a .cu file.
#pragma once
#include <builtin_types.h>
#include <channel_descriptor.h>
#include <cuda_runtime_api.h>
#include <driver_functions.h>
#include <library_types.h>
#include <vector_functions.h>

#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include <crt/host_config.h>
#undef __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__

// cuda_runtime.h shows its overloads for kernels and symbols to nvcc alone. So pose as nvcc for that one file,
// with the guards set of the headers that only nvcc can compile.
#define __COMMON_FUNCTIONS_H__
#define __DEVICE_FUNCTIONS_H__
#define __DEVICE_LAUNCH_PARAMETERS_H__
#define __CUDACC__
#include <cuda_runtime.h>
#undef __CUDACC__

#undef __launch_bounds__
#undef __cluster_dims__
#undef __maxnreg__
#undef __block_size__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __block_size__(...)

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block = 1, size_t shared = 0, CUstream_st* stream = 0);

// Never defined.
void kernelagent_device_only();

// The same overloads as nvcc's, so that the same calls are ambiguous.
#define KERNELAGENT_INTEGERS(Result, A, B)                         \
  inline Result min(A a, B b) { return std::min<Result>(a, b); } \
  inline Result max(A a, B b) { return std::max<Result>(a, b); }
#define KERNELAGENT_WIDTH(T)                               \
  KERNELAGENT_INTEGERS(T, T, T)                            \
  KERNELAGENT_INTEGERS(unsigned T, unsigned T, unsigned T) \
  KERNELAGENT_INTEGERS(unsigned T, T, unsigned T)          \
  KERNELAGENT_INTEGERS(unsigned T, unsigned T, T)
#define KERNELAGENT_FLOATS(Result, A, B)                                 \
  inline Result min(A a, B b) { return std::fmin(Result(a), Result(b)); } \
  inline Result max(A a, B b) { return std::fmax(Result(a), Result(b)); }
KERNELAGENT_WIDTH(int)
KERNELAGENT_WIDTH(long)
KERNELAGENT_WIDTH(long long)
KERNELAGENT_FLOATS(float, float, float)
KERNELAGENT_FLOATS(double, double, double)
KERNELAGENT_FLOATS(double, float, double)
KERNELAGENT_FLOATS(double, double, float)
