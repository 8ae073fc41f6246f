// The epilogues that write FP8. Their b arrives shuffled, so that a thread holds runs of neighbouring
// columns.
#pragma once

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/fp16_pair.cuh"
#include "kernels/cuda/vectors.cuh"

namespace fused {

// GELU has twice as many outputs as a gated activation and no product that could overflow, so it runs in
// FP16.
template <Activation Kind, bool WithSlopes>
struct ActivateFp8 : Epilogue {
    static constexpr bool gated = is_gated(Kind), in_fp16 = Kind == Activation::gelu;
    static constexpr int run = gated ? 8 : 16, outputs = cols / (gated ? 4 : 2);
    ByteRows out, slopes;
    Bias bias;

    struct Carried {
        std::conditional_t<in_fp16, Fp16PairRounder, Rounder<Type::e4m3>> round_values, round_slopes;

        __device__ Carried(const ActivateFp8& to)
            : round_values(to.out.scaling), round_slopes(to.slopes.scaling) {}
        __device__ void end() const {
            round_values.report();
            if (WithSlopes) round_slopes.report();
        }
    };

    __device__ void start(auto& sums, Tile tile, Carried&) const { bias.fill<1 + gated, run>(sums, tile); }

    __device__ void finish(auto& sums, Tile tile, Carried& carried) const {
#pragma unroll
        for (int line = 0; line < 2 * bands; ++line) {
            const int band = line / 2, half = line % 2, row = tile.thread_row(band, half);
#pragma unroll
            for (int nth = 0; nth < outputs / (2 * run); ++nth) {
                Bytes<run> values, own_slopes, gated_slopes;
#pragma unroll
                for (int word = 0; word < run / 4; ++word) {
                    const auto x = [&](int i, int offset = 0) {
                        float& sum = sums[band][run_element<run>(nth, half, 4 * word + i) + offset];
                        pin(sum);  // else all runs are computed before the first is stored
                        return sum * tile.unscale;
                    };
                    const auto round = [&](const auto&... y) {
                        values.words[word] = carried.round_values(y.value...);
                        if (WithSlopes) own_slopes.words[word] = carried.round_slopes(y.slope...);
                        if (WithSlopes && gated)
                            gated_slopes.words[word] = carried.round_slopes(y.gated_slope...);
                    };
                    if constexpr (in_fp16) {
                        round(gelu(Fp16Pair{x(0), x(1)}), gelu(Fp16Pair{x(2), x(3)}));
                    } else {
                        const auto y = [&](int i) { return activate(Kind, x(i), x(i, gated * outputs)); };
                        round(y(0), y(1), y(2), y(3));
                    }
                }
                out.store(values, tile, row, nth);
                if (WithSlopes) slopes.store(own_slopes, tile, row, nth);
                if (WithSlopes && gated) slopes.store(gated_slopes, tile, row, nth, 1);
            }
        }
    }
};

// Promoted sums leave no other warpgroup to hide this one's traffic, so all of it is the accelerator's. A
// warp's rows of the slopes come into its slots during the products, and leave from there as the result.
template <int Halves>
struct TimesSlopesFp8 : Epilogue {
    static constexpr int run = 16, runs = cols / (4 * run);
    static constexpr int load_slots = Halves, store_slots = 0, slot_bytes = warp_rows * cols;
    CUtensorMap out, slopes;
    Scaling *out_scaling, *slopes_scaling;

    TimesSlopesFp8(Tensor out, Tensor slopes)
        : out(map_shaped_boxes(out, warp_rows, cols, Halves)),
          slopes(map_shaped_boxes(slopes, warp_rows, cols, Halves)),
          out_scaling(out.scaling),
          slopes_scaling(slopes.scaling) {}

    struct Carried {
        const TimesSlopesFp8& to;
        float largest = 0;  // in out's scale

        __device__ float factor() const { return scale_of(to.out_scaling) / scale_of(to.slopes_scaling); }
        __device__ void end() const { raise_largest(to.out_scaling, largest / scale_of(to.out_scaling)); }
    };

    __device__ void start(auto& sums, Tile tile, auto&) const {
#pragma unroll
        for (int half = 0; half < Halves; ++half) {
            if (elect_one()) prefetch_box(slopes, tile.patch(0, 0, half));
        }
        clear(sums);
    }

    __device__ void anticipate(Tile tile, auto& worker) const {
        await_stores_read<0>();
#pragma unroll
        for (int half = 0; half < Halves; ++half) worker.request(half, slopes, tile.patch(0, 0, half));
    }

    __device__ void finish(float (&sums)[1][cols / 2], Tile tile, auto& worker) const {
#pragma unroll
        for (int half = 0; half < Halves; ++half) {
            auto* const patch = static_cast<unsigned char*>(__cvta_shared_to_generic(worker.receive(half)));
#pragma unroll
            for (int i = 0; i < 2 * runs; ++i) {
                const int lower = i / runs, nth = i % runs;
                auto& place = reinterpret_cast<Bytes<run>*>(patch + fragment_row(lower) * cols +
                                                            run_start<run>())[4 * nth];
                Bytes<run> bytes = place;
#pragma unroll
                for (int word = 0; word < run / 4; ++word) {
                    const float2 low = unpack_e4m3(bytes.words[word], 0),
                                 high = unpack_e4m3(bytes.words[word], 1);
                    float y[4] = {low.x, low.y, high.x, high.y};
#pragma unroll
                    for (int j = 0; j < 4; ++j) y[j] *= sums[0][run_element<run>(nth, lower, 4 * word + j)];
                    worker.largest = fmaxf(worker.largest, largest_of(y[0], y[1], y[2], y[3]));
                    bytes.words[word] = pack_fp8<Type::e5m2>(y[0], y[1], y[2], y[3]);
                }
                place = bytes;
            }
            worker.send_back(half, out, tile.patch(0, 0, half));
        }
    }
};

}  // namespace fused
