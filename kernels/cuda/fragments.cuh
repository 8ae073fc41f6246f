// How the tensor cores hold matrices, on every supported card.
//
// In registers, a warp holds 16 rows. Of an FP32 accumulator, a thread has element 4 j + 2 h + e at row
// lane / 4 + 8 h and column 8 j + 2 (lane % 4) + e. Rounding neighbours into BF16 pairs gives, four words for
// each 16 columns, the left operand of another product.
//
// In shared memory a matrix is a run of panels, each 64 BF16 columns wide, with the 16-byte pieces of a row
// permuted so that eight rows never share a bank. Panels start on 1,024-byte boundaries.
#pragma once

#include <cstdint>

constexpr int panel_cols = 64, panel_row_bytes = 128, panel_alignment = 1024;
constexpr int warp_rows = 16, warpgroup_rows = 64, warpgroup_threads = 128;
constexpr float log2_e = 1.4426950409f;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that a warp's threads agree, so what follows can use uniform registers.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

__device__ __forceinline__ constexpr int row_half(int element) { return element / 2 % 2; }
__device__ __forceinline__ int fragment_row(int half) { return lane_index() / 4 + 8 * half; }

// An element's column is `fragment_col(element) + thread_col()`, of which the first is a constant.
__device__ __forceinline__ constexpr int fragment_col(int element) { return element / 4 * 8 + element % 2; }
__device__ __forceinline__ int thread_col() { return lane_index() % 4 * 2; }

// Over the four threads that share a row.
__device__ __forceinline__ float row_sum(float value) {
    value += __shfl_xor_sync(~0u, value, 1);
    return value + __shfl_xor_sync(~0u, value, 2);
}

__device__ __forceinline__ float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
    return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}

__device__ __forceinline__ float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

template <int Pairs>
__device__ __forceinline__ void pack_pairs(uint32_t (&pairs)[Pairs], const float* values) {
#pragma unroll
    for (int i = 0; i < Pairs; ++i) pairs[i] = pack_pair(values[2 * i], values[2 * i + 1]);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void store_shared(uint32_t to, float first, float second) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(first), "f"(second) : "memory");
}

// Starts to copy sixteen bytes, or as many zeros, into shared memory.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
                 : "memory");
}

// A kernel's dynamic shared memory as one struct, which begins with its panels.
template <class Layout>
__device__ __forceinline__ Layout& shared_memory() {
    extern __shared__ __align__(panel_alignment) unsigned char panel_memory[];
    return *reinterpret_cast<Layout*>(panel_memory);
}

// Where the eight columns from `col` of a row lie, in a matrix of `Rows` rows.
template <int Rows>
__device__ __forceinline__ uint32_t piece_address(uint32_t matrix, int row, int col) {
    return matrix + (col / panel_cols * Rows + row) * panel_row_bytes + ((col / 8 ^ row) & 7) * 16;
}

// Four 8 x 8 blocks; each lane names one row of one block.
template <bool Transposed = false>
__device__ __forceinline__ void load_blocks(uint32_t* pairs, uint32_t address) {
    if constexpr (Transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(address)
                     : "memory");
    }
}

// The address that this lane gives to move the 16 x 16 square at (row, col).
template <int Rows>
__device__ __forceinline__ uint32_t square_address(uint32_t matrix, int row, int col) {
    return piece_address<Rows>(matrix, row + lane_index() % 16, col + lane_index() / 16 * 8);
}

// A warp's 16 rows from `row`, as 4 * Pairs columns of BF16 pairs.
template <int Rows, int Pairs>
__device__ __forceinline__ void load_rows(uint32_t (&pairs)[Pairs], uint32_t matrix, int row) {
#pragma unroll
    for (int i = 0; i < Pairs; i += 4) load_blocks(pairs + i, square_address<Rows>(matrix, row, 4 * i));
}
