// Hopper's tensor memory accelerator copies boxes of a matrix between global memory and panels.
// What lies outside the matrix reads as zero and is never written, so kernels need no edge cases.
#pragma once

#include <cuda.h>

#include "kernels/cuda/barriers.cuh"
#include "kernels/tensor.h"

// Describes `matrix` as a grid of equal pieces, such as heads across and sequences down. A box is one panel
// row wide and `box_rows` high, and stops at the edge of its piece.
CUtensorMap map_boxes(Tensor matrix, int box_rows, int64_t pieces_across = 1, int64_t pieces_down = 1);

// The same for boxes of any width. In shared memory, rows of 64 or 128 bytes are `swizzled`.
CUtensorMap map_shaped_boxes(Tensor matrix, int box_rows, int box_cols, int64_t pieces_across = 1,
                             int64_t pieces_down = 1);

// Describes an FP8 matrix, of a multiple of 4 * run rows, so that its rows arrive shuffled. As the right
// operand of a product, it then deals each thread runs of `run` neighbouring columns where it would get
// pairs.
CUtensorMap map_dealt_rows(Tensor matrix, int run);
constexpr int dealt_rows = 32;  // in a box

// Where the byte at this offset of a box really lies.
template <int RowBytes>
__device__ __forceinline__ uint32_t swizzled(uint32_t offset) {
    return offset ^ offset / 128 % (RowBytes / 16) * 16;
}

struct Box {
    int row, col;              // within the piece
    int across = 0, down = 0;  // which piece
};

__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, Box box, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
        "l"(&map), "r"(box.col), "r"(box.across), "r"(box.row), "r"(box.down), "r"(barrier.address())
        : "memory");
}

// To the same place, and the same barrier, in both blocks of a cluster.
__device__ __forceinline__ void load_box_for_pair(uint32_t to, const CUtensorMap& map, Box box,
                                                  Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
        "l"(&map), "r"(box.col), "r"(box.across), "r"(box.row), "r"(box.down), "r"(barrier.address()),
        "h"(uint16_t(0b11))
        : "memory");
}

// The same for the n-th box of a map from `map_dealt_rows`.
template <int Run>
__device__ __forceinline__ void load_dealt_for_pair(uint32_t to, const CUtensorMap& map, unsigned nth,
                                                    int col, Barrier& barrier) {
    constexpr int boxes = 4 * Run / dealt_rows;
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %3, %4, %5}], [%6], %7;" ::"r"(to),
        "l"(&map), "r"(col), "r"(0), "r"(nth % boxes * (dealt_rows / 8)), "r"(nth / boxes),
        "r"(barrier.address()), "h"(uint16_t(0b11))
        : "memory");
}

__device__ __forceinline__ void load_bytes(uint32_t to, const void* from, int bytes, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier.address())
        : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// These two bring data as far as the L2 cache.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, Box box) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(box.col), "r"(box.across), "r"(box.row), "r"(box.down));
}

__device__ __forceinline__ void prefetch_bytes(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Between a thread's writes to shared memory and the accelerator's, or the tensor cores', reads.
__device__ __forceinline__ void fence_for_accelerator() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Lays a warp's 16 rows into a matrix of `Rows` rows, from the row at `to`, ready for one of its threads to
// store.
template <int Rows, int Pairs>
__device__ __forceinline__ void store_rows(uint32_t to, const uint32_t (&pairs)[Pairs]) {
#pragma unroll
    for (int i = 0; i < Pairs; i += 4) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         square_address<Rows>(to, 0, 4 * i)),
                     "r"(pairs[i]), "r"(pairs[i + 1]), "r"(pairs[i + 2]), "r"(pairs[i + 3])
                     : "memory");
    }
    fence_for_accelerator();
    __syncwarp();
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, Box box, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
        "cp.async.bulk.commit_group;" ::"l"(&map),
        "r"(box.col), "r"(box.across), "r"(box.row), "r"(box.down), "r"(from)
        : "memory");
}

// The same, adding to what is there.
__device__ __forceinline__ void add_box(const CUtensorMap& map, Box box, uint32_t from) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
        "cp.async.bulk.commit_group;" ::"l"(&map),
        "r"(box.col), "r"(box.across), "r"(box.row), "r"(box.down), "r"(from)
        : "memory");
}

// Until all but the last `Pending` of this thread's stores have read their shared memory.
template <int Pending>
__device__ __forceinline__ void await_stores_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Blocks take turns at memory through a word in it. These two order a thread's bulk copies as well as its own
// accesses.
__device__ __forceinline__ void await_value(const unsigned* word, unsigned value) {
    for (unsigned seen = ~value; seen != value;)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ __forceinline__ void publish_value(unsigned* word, unsigned value) {
    asm volatile(
        "cp.async.bulk.wait_group 0; fence.proxy.async.global; st.release.gpu.global.u32 [%0], %1;" ::"l"(
            word),
        "r"(value)
        : "memory");
}
