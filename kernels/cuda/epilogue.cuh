// What Hopper's matmul and its epilogues agree on.
#pragma once

#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/patches.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace fused {

constexpr int bands = 2, tile_rows = bands * warpgroup_rows;

// A warp's part of a tile: 16 rows from `row` in each of its bands of 64, and the columns from `col`.
struct Tile {
    int row, col;
    int number, split;             // where the depth is split, tiles of one number add up; elsewhere it is -1
    float scale = 1, unscale = 1;  // the accumulators hold `scale` times the product

    __device__ int thread_row(int band, int half) const {
        return row + band * warpgroup_rows + fragment_row(half);
    }

    // The value for each of a thread's rows, by 2 * band + half. Rows past the end borrow the last one's.
    template <class Value>
    __device__ void load_by_row(Value (&to)[2 * bands], const Value* values, int rows) const {
#pragma unroll
        for (int line = 0; line < 2 * bands; ++line)
            to[line] = values[min(thread_row(line / 2, line % 2), rows - 1)];
    }

    __device__ Box patch(int band, int nth, int half = 0) const {
        return {row + band * warpgroup_rows, col + nth * panel_cols, half};
    }
};

// An epilogue overrides what it needs of these, and adds two functions of (sums, tile, worker): `start` gives
// the accumulators, [bands or 1][cols / 2], their first values, and `finish` disposes of their last.
struct Epilogue {
    static constexpr int cols = 192;      // any past the last whole panel multiply ones
    static constexpr bool gated = false;  // b is [gates; gated values], and a tile has half of each
    static constexpr int run = 2;         // how many neighbouring columns a thread holds
    static constexpr bool may_split = false;
    static constexpr int load_slots = 0, store_slots = 1, slot_bytes = patch_bytes;

    // What a thread carries from tile to tile.
    struct Carried {
        __device__ Carried(const Epilogue&) {}
        __device__ float factor() const { return 1; }  // promoted sums take it at no cost
        __device__ void end() const {}
    };

    // Where sums are promoted nothing hides `finish`, so this is called behind a tile's first products.
    __device__ void anticipate(Tile, auto&) const {}
};

template <class Epilogue>
struct Worker : Patches<Epilogue>, Epilogue::Carried {};

// Of a thread's accumulators for one band, each 2 * Run make a run in each of its two rows. An element's
// column is `run_col(element) + run_start()`, of which the first is a constant.
template <int Run>
__device__ __forceinline__ constexpr int run_col(int element) {
    return element / (2 * Run) * 4 * Run + element % (2 * Run) / 4 * 2 + element % 2;
}
template <int Run>
__device__ __forceinline__ int run_start() {
    return lane_index() % 4 * Run;
}

// The element that is the i-th of a thread's n-th run in one of its rows.
template <int Run>
__device__ __forceinline__ constexpr int run_element(int nth, int half, int i) {
    return nth * 2 * Run + i / 2 * 4 + 2 * half + i % 2;
}

// One run in FP8. Four threads' runs fill whole sectors, so they go straight to memory.
template <int Run>
struct alignas(Run) Bytes {
    uint32_t words[Run / 4];
};

struct ByteRows {
    unsigned char* data;
    int64_t stride;
    int rows, cols;  // of each half, if there are two
    Scaling* scaling;

    ByteRows(Tensor matrix, int halves = 1)
        : data(static_cast<unsigned char*>(matrix.data)),
          stride(matrix.stride),
          rows(matrix.rows),
          cols(matrix.cols / halves),
          scaling(matrix.scaling) {}

    // A thread's n-th run of a tile's row, unless that lies outside the matrix.
    template <int Run>
    __device__ void store(const Bytes<Run>& bytes, Tile tile, int row, int nth, int half = 0) const {
        const int col = tile.col + run_start<Run>();
        unsigned char* const first = data + row * stride + half * cols + col;
        if (row < rows && 4 * Run * nth < cols - col) reinterpret_cast<Bytes<Run>*>(first)[4 * nth] = bytes;
    }
};

// Accumulators start from the bias, which loads while the other warpgroup has the tensor cores.
struct Bias {
    const BF16* values;  // optional
    int cols;            // of each half, if there are two

    template <int Halves = 1, int Run = 2, int Bands, int Count>
    __device__ void fill(float (&sums)[Bands][Count], Tile tile) const {
#pragma unroll
        for (int i = 0; i < Count; i += 4) {
            const int half = i / (Count / Halves),
                      col = tile.col + run_col<Run>(i % (Count / Halves)) + run_start<Run>();
            const bool present = values && col < cols;
            const float2 pair =
                unpack_pair(present ? *reinterpret_cast<const uint32_t*>(values + half * cols + col) : 0);
#pragma unroll
            for (auto& band : sums) {
                band[i] = band[i + 2] = pair.x * tile.scale;
                band[i + 1] = band[i + 3] = pair.y * tile.scale;
            }
        }
    }
};

template <int Bands, int Count>
__device__ __forceinline__ void clear(float (&sums)[Bands][Count]) {
#pragma unroll
    for (int i = 0; i < Bands * Count; ++i) sums[i / Count][i % Count] = 0;
}

}  // namespace fused
