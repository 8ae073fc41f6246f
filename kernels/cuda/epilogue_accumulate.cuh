// The epilogue that adds to FP32.
#pragma once

#include "kernels/cuda/epilogue.cuh"

namespace fused {

constexpr int turns_per_tile = tile_rows / warp_rows;

// Where a tile's rows go. `load_transposed` interleaves them, and a flipped product is the transpose of out.
enum class RowOrder { plain, interleaved, interleaved_and_flipped };

// What a tile does besides adding: b gains columns of ones, whose product is the gradient of a bias, or the
// first split stores, so that out need not start at zero.
enum class Adding { only, with_bias, from_zero };

// A weight's gradient has few tiles and great depth, so the depth is split to fill the card. The splits add
// to memory in order, which keeps the bits the same.
template <Adding Kind, RowOrder Order = RowOrder::plain>
struct Accumulate : Epilogue {
    static constexpr bool may_split = true, flipped = Order == RowOrder::interleaved_and_flipped;
    static constexpr int cols = Kind == Adding::with_bias ? 200 : 192;
    static constexpr int patch_cols = panel_row_bytes / sizeof(float),
                         patches_across = Epilogue::cols / patch_cols;
    CUtensorMap out;
    int rows, splits;
    unsigned* turns;  // for each warp of each tile, the split that may add
    float* bias_gradient;
    const Scaling* b_scaling;  // which the ones lack

    static CUtensorMap map(Tensor out) {
        return flipped ? map_shaped_boxes(out, patch_cols, warp_rows) : map_boxes(out, warp_rows);
    }

    __device__ void start(auto& sums, Tile, auto&) const { clear(sums); }

    __device__ void finish(auto& sums, Tile tile, auto& patches) const {
        unsigned* const turn = turns + turns_per_tile * tile.number + tile.row % tile_rows / warp_rows;
        if (tile.split > 0) await_value(turn, tile.split), __syncwarp();
#pragma unroll
        for (int band = 0; band < std::size(sums); ++band) {
#pragma unroll
            for (int nth = 0; nth < patches_across; ++nth) {
                const uint32_t slot = patches.claim();
                lay_out(slot, sums[band] + nth * patch_cols / 2);
                if (!elect_one()) continue;
                const bool stores = Kind == Adding::from_zero && tile.split == 0;
                stores ? store_box(out, box(tile, band, nth), slot)
                       : add_box(out, box(tile, band, nth), slot);
            }
            if constexpr (Kind == Adding::with_bias) add_bias(sums[band] + Epilogue::cols / 2, tile, band);
        }
        if (tile.number < 0) return;
        __syncwarp();
        if (elect_one()) publish_value(turn, (tile.split + 1) % splits);
    }

private:
    __device__ static int own_row(int half) {
        return Order == RowOrder::plain ? fragment_row(half) : 2 * fragment_row(0) + half;
    }

    __device__ static Box box(Tile tile, int band, int nth) {
        const int row = tile.row + band * warpgroup_rows, col = tile.col + nth * patch_cols;
        return flipped ? Box{col, row} : Box{row, col};
    }

    // A thread's values of one patch, in pairs that are neighbours in out.
    __device__ static void lay_out(uint32_t slot, const float* values) {
        constexpr int row_bytes = flipped ? warp_rows * sizeof(float) : panel_row_bytes;
#pragma unroll
        for (int i = 0; i < patch_cols / 2; ++i) {
            if (flipped ? row_half(i) : i % 2) continue;
            const int row = own_row(row_half(i)), col = fragment_col(i) + thread_col();
            const uint32_t plain =
                flipped ? col * row_bytes + row * sizeof(float) : row * row_bytes + col * sizeof(float);
            store_shared(slot + swizzled<row_bytes>(plain), values[i], values[i + 1 + flipped]);
        }
        fence_for_accelerator();
        __syncwarp();
    }

    __device__ void add_bias(const float* sums, Tile tile, int band) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = tile.row + band * warpgroup_rows + own_row(half);
            if (tile.col + thread_col() == 0 && row < rows)
                atomicAdd(bias_gradient + row, sums[2 * half] * scale_of(b_scaling));
        }
    }
};

}  // namespace fused
