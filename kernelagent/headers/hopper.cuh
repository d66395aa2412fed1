// kernelagent's wrappers for Hopper: wgmma, TMA, mbarrier, cp.async, clusters and programmatic dependent launch.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

namespace hopper {

__device__ __forceinline__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class Layout>
__device__ __forceinline__ Layout& shared_as() {
    extern __shared__ __align__(1024) unsigned char hopper_shared[];
    return *reinterpret_cast<Layout*>(hopper_shared);
}

template <class Value>
__device__ __forceinline__ Value* swizzled(Value* tile, int row, int column) {
    constexpr unsigned WIDTH = 128 / sizeof(Value);
    return tile + row * WIDTH + (column ^ (row & 7) * (WIDTH / 8));
}

template <class Value>
__device__ __forceinline__ unsigned pack_pair(float low, float high) {
    unsigned pair;
    if constexpr (std::is_same_v<Value, __half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Launching

__device__ __forceinline__ void let_next_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ __forceinline__ void wait_for_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <class... Parameters, class... Arguments>
void launch_early(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared, Arguments... arguments) {
    if (shared) C10_CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared));
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {grid, block, shared, c10::cuda::getCurrentCUDAStream(), &early, 1};
    C10_CUDA_CHECK(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Synchronising

__device__ __forceinline__ void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void sync_threads(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int COUNT>
__device__ __forceinline__ void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
__device__ __forceinline__ void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

struct Barrier {
    unsigned long long state;

    __device__ __forceinline__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
            ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        fence_async();
    }
    __device__ __forceinline__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    __device__ __forceinline__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
            ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    __device__ __forceinline__ void arrive_in_block(int rank) {
        asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
            "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)), "r"(rank) : "memory");
    }
    __device__ __forceinline__ void wait(int phase) {
        // The loop is in the assembly, where the compiler does not take it for a branch that divides the warp.
        asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
            "@!done bra AGAIN; }" ::"r"(shared_address(this)), "r"(phase & 1) : "memory");
    }
};

// Copying

__device__ __forceinline__ void cp_async(void* to, const void* from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
        ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
}
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
__device__ __forceinline__ void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

__device__ __forceinline__ void prefetch_l2(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void bulk_load(void* to, const void* from, int bytes, Barrier& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// Extents and coordinates are in PyTorch's order throughout. The hardware takes the innermost first.
inline CUtensorMap tensor_map(const torch::Tensor& tensor, c10::IntArrayRef box, bool swizzle = true) {
    const int rank = tensor.dim(), item = tensor.element_size();
    TORCH_CHECK(rank >= 2 && rank <= 4 && rank == (int)box.size() && tensor.stride(-1) == 1 && item <= 4,
        "tensor_map takes 2 to 4 axes, the last contiguous, and a box with as many");
    TORCH_CHECK(!swizzle || box.back() * item == 128, "tensor_map: a swizzled box is 128 bytes wide");
    cuuint64_t sizes[4], strides[4];
    cuuint32_t extents[4], steps[4] = {1, 1, 1, 1};
    for (int i = 0; i < rank; ++i) {
        const int axis = rank - 1 - i;
        sizes[i] = tensor.size(axis), strides[i] = tensor.stride(axis) * item, extents[i] = box[axis];
    }
    static void* encode = nullptr;  // Asked of the runtime, so that nothing links to the driver.
    if (!encode) C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault));
    C10_CUDA_CHECK(cudaSetDevice(c10::cuda::current_device()));  // The driver needs a context, which a new thread lacks.
    CUtensorMap map;
    const CUresult status = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(&map,
        item == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : item == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
        rank, tensor.data_ptr(), sizes, strides + 1, extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    TORCH_CHECK(status == CUDA_SUCCESS, "tensor_map: error ", (int)status, ". The address, the strides and the box's "
        "width must be multiples of 16 bytes, and the box's extents at most 256");
    return map;
}

#define HOPPER_LOAD(RANK, TAIL, ...)                                                                          \
    asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes" TAIL ";" \
        ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&barrier)), __VA_ARGS__ : "memory")
#define HOPPER_STORE(RANK, PLACE, ...)                                                                   \
    asm volatile("cp.async.bulk.tensor." RANK ".global.shared::cta.bulk_group [%0, {" PLACE "}], [%1];" \
        ::"l"(&map), "r"(shared_address(from)), __VA_ARGS__ : "memory")

template <class... Index>
__device__ __forceinline__ void tma_load(void* to, const CUtensorMap& map, Barrier& barrier, Index... place) {
    const int i[] = {(int)place...};
    if constexpr (sizeof...(place) == 2) HOPPER_LOAD("2d", " [%0], [%1, {%4, %3}], [%2]", "r"(i[0]), "r"(i[1]));
    else if constexpr (sizeof...(place) == 3) HOPPER_LOAD("3d", " [%0], [%1, {%5, %4, %3}], [%2]", "r"(i[0]), "r"(i[1]), "r"(i[2]));
    else HOPPER_LOAD("4d", " [%0], [%1, {%6, %5, %4, %3}], [%2]", "r"(i[0]), "r"(i[1]), "r"(i[2]), "r"(i[3]));
}

__device__ __forceinline__ void tma_multicast(
    void* to, const CUtensorMap& map, Barrier& barrier, unsigned short ranks, int row, int column) {
    HOPPER_LOAD("2d", ".multicast::cluster [%0], [%1, {%4, %3}], [%2], %5", "r"(row), "r"(column), "h"(ranks));
}

template <class... Index>
__device__ __forceinline__ void tma_store(const CUtensorMap& map, const void* from, Index... place) {
    const int i[] = {(int)place...};
    if constexpr (sizeof...(place) == 2) HOPPER_STORE("2d", "%3, %2", "r"(i[0]), "r"(i[1]));
    else if constexpr (sizeof...(place) == 3) HOPPER_STORE("3d", "%4, %3, %2", "r"(i[0]), "r"(i[1]), "r"(i[2]));
    else HOPPER_STORE("4d", "%5, %4, %3, %2", "r"(i[0]), "r"(i[1]), "r"(i[2]), "r"(i[3]));
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

template <int PENDING>
__device__ __forceinline__ void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Multiplying

// Of a tile with the 128-byte swizzle: groups of 8 rows lie 1,024 bytes apart. `panel_bytes` counts only if transposed.
__device__ __forceinline__ unsigned long long descriptor(const void* start, unsigned panel_bytes = 16) {
    return (1ull << 62) | (64ull << 32) | ((panel_bytes >> 4) << 16) | ((shared_address(start) & 0x3FFFF) >> 4);
}

#define HOPPER_FOUR(I) "+f"(d[I]), "+f"(d[I + 1]), "+f"(d[I + 2]), "+f"(d[I + 3])
#define HOPPER_TYPED(TYPE, WIDTH, D, B, KEEP, TRANSPOSED, A0, A1, A2, A3, ...)                                        \
    if constexpr (std::is_same_v<std::decay_t<decltype(*a)>, unsigned>)                                               \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" WIDTH "k16.f32." \
            TYPE "." TYPE " {" D "}, {" A0 "," A1 "," A2 "," A3 "}, " B ", p, 1, 1, " TRANSPOSED "; }" : __VA_ARGS__  \
            : "l"(right), "r"((int)accumulate), "n"((int)(PANEL_ROWS > 0)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
    else                                                                                                              \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" WIDTH "k16.f32." \
            TYPE "." TYPE " {" D "}, " A0 ", " B ", p, 1, 1, 0, " TRANSPOSED "; }" : __VA_ARGS__                      \
            : "l"(right), "r"((int)accumulate), "n"((int)(PANEL_ROWS > 0)), "l"(descriptor(a)));
#define HOPPER_WGMMA(...) \
    if constexpr (std::is_same_v<Value, __half>) { HOPPER_TYPED("f16", __VA_ARGS__) } else { HOPPER_TYPED("bf16", __VA_ARGS__) }

template <int PANEL_ROWS = 0, int COUNT, class Left, class Value>
__device__ __forceinline__ void wgmma(float (&d)[COUNT], const Left* a, const Value* b, bool accumulate = true) {
    static_assert(std::is_same_v<Value, __half> || std::is_same_v<Value, __nv_bfloat16>, "b is __half or __nv_bfloat16");
    static_assert(std::is_same_v<Left, Value> || std::is_same_v<Left, unsigned>, "a is of b's type, or unsigned[4]");
    const unsigned long long right = descriptor(b, PANEL_ROWS ? 128 * PANEL_ROWS : 16);
    // WIDTHS
    static_assert(COUNT < 0, "n must be 8, 16, 24, a multiple of 16 up to 128, or of 32 up to 256");
}

// Keeps the compiler from moving its own uses of these registers across this point.
template <int COUNT>
__device__ __forceinline__ void pin(float (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int COUNT>
__device__ __forceinline__ void pin(unsigned (&a)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(a[i])::"memory");
}
template <class Row, int COUNT, int WIDTH>
__device__ __forceinline__ void pin(Row (&rows)[COUNT][WIDTH]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) pin(rows[i]);
}

template <class... Arrays>
__device__ __forceinline__ void wgmma_begin(Arrays&... registers) {
    (pin(registers), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING, class... Arrays>
__device__ __forceinline__ void wgmma_wait(Arrays&... registers) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(registers), ...);
}

}  // namespace hopper
// A later include of torch's must not meet them, or the build takes the slow path.
#undef HOPPER_LOAD
#undef HOPPER_STORE
#undef HOPPER_FOUR
#undef HOPPER_TYPED
#undef HOPPER_WGMMA
