// The epilogues that write BF16.
#pragma once

#include "kernels/cuda/epilogue.cuh"

namespace fused {

inline CUtensorMap map_patches(Tensor matrix, int halves = 1) { return map_boxes(matrix, warp_rows, halves); }

// Each half of a gated tile must be whole patches.
template <Activation Kind, bool WithSlopes, int Cols = is_gated(Kind) ? 128 : Epilogue::cols>
struct Activate : Epilogue {
    static constexpr bool gated = is_gated(Kind);
    static constexpr int cols = Cols;
    static constexpr int store_slots = 4;
    CUtensorMap out, slopes;
    Bias bias;

    __device__ void start(auto& sums, Tile tile, auto&) const { bias.fill<1 + gated>(sums, tile); }

    __device__ void finish(auto& sums, Tile tile, auto& patches) const {
        constexpr int outputs = cols / (gated ? 4 : 2);
#pragma unroll
        for (int band = 0; band < std::size(sums); ++band) {
#pragma unroll
            for (int nth = 0; nth < outputs / patch_values; ++nth) {
                uint32_t values[patch_pairs], own_slopes[patch_pairs], gated_slopes[patch_pairs];
#pragma unroll
                for (int i = 0; i < patch_pairs; ++i) {
                    float* const x = sums[band] + nth * patch_values + 2 * i;
                    const float* partner = gated ? x + outputs : x;
                    pin(x[0]), pin(x[1]);  // else all patches are computed before the first is stored
                    const Activated low = activate(Kind, x[0] * tile.unscale, partner[0]),
                                    high = activate(Kind, x[1] * tile.unscale, partner[1]);
                    values[i] = pack_pair(low.value, high.value);
                    own_slopes[i] = pack_pair(low.slope, high.slope);
                    gated_slopes[i] = pack_pair(low.gated_slope, high.gated_slope);
                }
                patches.store(out, tile.patch(band, nth), values);
                if (WithSlopes) patches.store(slopes, tile.patch(band, nth), own_slopes);
                if (WithSlopes && gated) patches.store(slopes, tile.patch(band, nth, 1), gated_slopes);
            }
        }
    }
};

// out = product + other or product * other, where out and other may have two halves that share the product.
template <bool Multiply, int Halves>
struct Combine : Epilogue {
    static constexpr int load_slots = 2, store_slots = 2;
    static constexpr int total = bands * cols / panel_cols * Halves;
    CUtensorMap out, other;
    Bias bias;

    __device__ static Box box(Tile tile, int nth) {
        return tile.patch(nth / Halves % bands, nth / Halves / bands, nth % Halves);
    }

    __device__ void start(auto& sums, Tile tile, auto& patches) const {
        patches.template request_first<total>(other, [&](int nth) { return box(tile, nth); });
        Multiply ? clear(sums) : bias.fill(sums, tile);
    }

    __device__ void finish(auto& sums, Tile tile, auto& patches) const {
#pragma unroll
        for (int nth = 0; nth < total; ++nth) {
            uint32_t pairs[patch_pairs];
            load_rows<warp_rows>(pairs, patches.receive(nth), 0);
#pragma unroll
            for (int i = 0; i < patch_pairs; ++i) {
                const float* x = sums[nth / Halves % bands] + nth / Halves / bands * patch_values + 2 * i;
                const float2 y = unpack_pair(pairs[i]);
                pairs[i] = Multiply ? pack_pair(x[0] * y.x, x[1] * y.y)
                                    : pack_pair(x[0] * tile.unscale + y.x, x[1] * tile.unscale + y.y);
            }
            patches.store(out, box(tile, nth), pairs);
            if (const int next = nth + load_slots; next < total)
                patches.request(next, other, box(tile, next));
        }
    }
};

}  // namespace fused
