// The epilogue that adds to FP32.
#pragma once

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/vectors.cuh"

namespace fused {

// Where a tile's rows go. `load_transposed` interleaves them, and a flipped product is the transpose of out.
enum class RowOrder { plain, interleaved, interleaved_and_flipped };

// A weight's gradient has few tiles and great depth, so the depth is split to fill the card. The splits add
// to memory in order, which keeps the bits the same. With a bias, b gains columns of ones, whose product is
// its gradient. With `Replaces` the first split stores, so that out need not start at zero.
template <bool WithBias, RowOrder Order = RowOrder::plain, bool Replaces = false>
struct Accumulate : Epilogue {
    static constexpr int cols = WithBias ? 200 : 192, turns_per_tile = tile_rows / warp_rows;
    Tensor out;
    int splits;
    unsigned* turns;  // for each warp of each tile, the split that may add
    float* bias_gradient;
    const Scaling* b_scaling;  // which the ones lack

    __device__ void start(auto& sums, Tile, auto&) const { clear(sums); }

    // Else every block would wait at once for its additions to fetch what they add to.
    __device__ void anticipate(Tile tile) const {
        constexpr bool flipped = Order == RowOrder::interleaved_and_flipped;
        constexpr int piece = 16, pieces_across = flipped ? 1 : Epilogue::cols / piece;
#pragma unroll 1
        for (int i = lane_index(); !Replaces && i < warp_rows * Epilogue::cols / piece; i += warp_lanes) {
            const int row = (flipped ? tile.col : tile.row) + i / pieces_across,
                      col = (flipped ? tile.row : tile.col) + i % pieces_across * piece;
            if (row < out.rows && col < out.cols)
                prefetch(static_cast<float*>(out.data) + row * out.stride + col);
        }
    }

    __device__ void finish(auto& sums, Tile tile, auto&) const {
        volatile unsigned* const turn =
            turns + turns_per_tile * tile.number + tile.row % tile_rows / warp_rows;
        if (tile.split > 0) {
            while (*turn != tile.split) __nanosleep(64);
            __threadfence();
        }
        if constexpr (Order == RowOrder::interleaved_and_flipped) {
            add_flipped(sums[0], tile);
        } else {
#pragma unroll
            for (int nth = 0; nth < 2 * std::size(sums); ++nth)
                add_row(sums[nth / 2], tile, nth / 2, nth % 2);
        }
        if (splits > 1) {
            __threadfence();
            __syncwarp();
            if (lane_index() == 0) *turn = (tile.split + 1) % splits;
        }
    }

    __device__ void add_row(const float* sums, Tile tile, int band, int half) const {
        const int row =
            Order == RowOrder::plain ? tile.thread_row(band, half) : tile.row + 2 * fragment_row(0) + half;
        const int col = tile.col + thread_col();
        if (row >= out.rows) return;
        float* const to = static_cast<float*>(out.data) + row * out.stride + col;
#pragma unroll
        for (int i = 2 * half; i < Epilogue::cols / 2; i += 4) {
            if (fragment_col(i) >= int(out.cols) - col) break;
            if (Replaces && tile.split == 0) {
                *reinterpret_cast<float2*>(to + fragment_col(i)) = {sums[i], sums[i + 1]};
            } else {
                add_pair(to + fragment_col(i), sums[i], sums[i + 1]);
            }
        }
        if constexpr (WithBias) {
            if (col == 0)
                atomicAdd(bias_gradient + row, sums[Epilogue::cols / 2 + 2 * half] * scale_of(b_scaling));
        }
    }

    __device__ void add_flipped(const float* sums, Tile tile) const {
        const int row = tile.col + thread_col(), col = tile.row + 2 * fragment_row(0);
        if (col >= out.cols) return;
        float* const to = static_cast<float*>(out.data) + row * out.stride + col;
#pragma unroll
        for (int i = 0; i < cols / 2; ++i) {
            if (fragment_col(i) >= int(out.rows) - row) break;
            if (row_half(i) == 0) add_pair(to + fragment_col(i) * out.stride, sums[i], sums[i + 2]);
        }
    }

    __device__ static void add_pair(float* to, float first, float second) {
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second) : "memory");
    }
};

}  // namespace fused
