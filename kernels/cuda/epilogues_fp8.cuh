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

// The first slopes wait in registers while the products run, and any others in the L2 cache.
template <int Halves>
struct TimesSlopesFp8 : Epilogue {
    static constexpr int run = 16, runs = cols / (4 * run);
    ByteRows out, slopes;

    using Part = Bytes<run>[2][runs];  // of one band and one half

    struct Carried {
        float out_scale, slopes_scale, largest = 0;  // the largest is in out's scale
        Scaling* scaling;
        Part first;

        __device__ Carried(const TimesSlopesFp8& to)
            : out_scale(scale_of(to.out.scaling)),
              slopes_scale(scale_of(to.slopes.scaling)),
              scaling(to.out.scaling) {}
        __device__ float factor() const { return out_scale / slopes_scale; }
        __device__ void end() const { raise_largest(scaling, largest / out_scale); }
    };

    template <class Visit>
    __device__ void visit_slopes(Tile tile, int part, Visit visit) const {
#pragma unroll
        for (int i = 0; i < 2 * runs; ++i) {
            const int half = i / runs, nth = i % runs;
            visit(half, nth,
                  slopes.find<run>(tile, tile.thread_row(part / Halves, half), nth, part % Halves));
        }
    }

    __device__ void load_slopes(Part& to, Tile tile, int part) const {
        visit_slopes(tile, part, [&](int half, int nth, const Bytes<run>* from) {
            const uint4 words = from ? __ldcs(reinterpret_cast<const uint4*>(from)) : uint4{};
            to[half][nth] = {words.x, words.y, words.z, words.w};
        });
    }

    __device__ void start(auto& sums, Tile tile, Carried& carried) const {
        load_slopes(carried.first, tile, 0);
#pragma unroll
        for (int part = 1; part < std::size(sums) * Halves; ++part) {
            visit_slopes(tile, part, [](int, int, const void* from) {
                if (from) prefetch(from);
            });
        }
        clear(sums);
    }

    __device__ void finish(auto& sums, Tile tile, Carried& carried) const {
        const int parts = std::size(sums) * Halves;
        Part next;
#pragma unroll
        for (int part = 0; part < parts; ++part) {
            Part& own = part % 2 ? next : carried.first;
            if (part + 1 < parts) load_slopes(part % 2 ? carried.first : next, tile, part + 1);
#pragma unroll
            for (int i = 0; i < 2 * runs; ++i) {
                const int half = i / runs, nth = i % runs;
                Bytes<run>& bytes = own[half][nth];
#pragma unroll
                for (int word = 0; word < run / 4; ++word) {
                    const float2 low = unpack_e4m3(bytes.words[word], 0),
                                 high = unpack_e4m3(bytes.words[word], 1);
                    float y[4] = {low.x, low.y, high.x, high.y};
#pragma unroll
                    for (int j = 0; j < 4; ++j) {
                        y[j] *= sums[part / Halves][run_element<run>(nth, half, 4 * word + j)];
                    }
                    carried.largest = fmaxf(carried.largest, largest_of(y[0], y[1], y[2], y[3]));
                    bytes.words[word] = pack_fp8<Type::e5m2>(y[0], y[1], y[2], y[3]);
                }
                out.store(bytes, tile, tile.thread_row(part / Halves, half), nth, part % Halves);
            }
        }
    }
};

}  // namespace fused
