// The epilogues of the blocks' matmuls on Hopper.
#include "kernels/cuda/fused_matmul.cuh"
#include "kernels/cuda/vectors.cuh"

using namespace fused;

namespace {

// Accumulators start from the bias, which loads while the other warpgroup has the tensor cores.
struct Bias {
    const BF16* values;  // optional
    int cols;            // of each half, if there are two

    template <int Halves = 1, int Count>
    __device__ void fill(float (&sums)[bands][Count], Tile tile) const {
#pragma unroll
        for (int i = 0; i < Count; i += 4) {
            const int half = i / (Count / Halves),
                      col = tile.col + fragment_col(i % (Count / Halves)) + thread_col();
            const bool present = values && col < cols;
            const float2 pair =
                unpack_pair(present ? *reinterpret_cast<const uint32_t*>(values + half * cols + col) : 0);
#pragma unroll
            for (auto& band : sums) band[i] = band[i + 2] = pair.x, band[i + 1] = band[i + 3] = pair.y;
        }
    }
};

template <Activation Kind, bool WithSlopes>
struct Activate : Epilogue {
    static constexpr bool gated = is_gated(Kind);
    static constexpr int cols = gated ? 128 : 192;  // each half must be whole patches
    CUtensorMap out, slopes;
    Bias bias;

    __device__ void start(Sums<cols>& sums, Tile tile, Patches<Activate>&) const {
        bias.fill<1 + gated>(sums, tile);
    }

    __device__ void finish(Sums<cols>& sums, Tile tile, Patches<Activate>& patches) const {
        constexpr int outputs = cols / (gated ? 4 : 2);
#pragma unroll
        for (int band = 0; band < bands; ++band) {
#pragma unroll
            for (int nth = 0; nth < outputs / patch_values; ++nth) {
                uint32_t values[patch_pairs], own_slopes[patch_pairs], gated_slopes[patch_pairs];
#pragma unroll
                for (int i = 0; i < patch_pairs; ++i) {
                    float* const x = sums[band] + nth * patch_values + 2 * i;
                    const float* partner = gated ? x + outputs : x;
                    pin(x[0]), pin(x[1]);  // else all patches are computed before the first is stored
                    const Activated low = activate(Kind, x[0], partner[0]),
                                    high = activate(Kind, x[1], partner[1]);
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
    CUtensorMap out, other;
    Bias bias;

    __device__ static Box box(Tile tile, int nth) {
        return tile.patch(nth / Halves % bands, nth / Halves / bands, nth % Halves);
    }

    __device__ void start(Sums<cols>& sums, Tile tile, Patches<Combine>& patches) const {
#pragma unroll
        for (int nth = 0; nth < load_slots; ++nth) patches.request(nth, other, box(tile, nth));
        (Multiply ? Bias{} : bias).fill(sums, tile);
    }

    __device__ void finish(Sums<cols>& sums, Tile tile, Patches<Combine>& patches) const {
        constexpr int total = bands * cols / panel_cols * Halves;
#pragma unroll
        for (int nth = 0; nth < total; ++nth) {
            uint32_t pairs[patch_pairs];
            patches.receive(nth, pairs);
#pragma unroll
            for (int i = 0; i < patch_pairs; ++i) {
                const float* x = sums[nth / Halves % bands] + nth / Halves / bands * patch_values + 2 * i;
                const float2 y = unpack_pair(pairs[i]);
                pairs[i] = Multiply ? pack_pair(x[0] * y.x, x[1] * y.y) : pack_pair(x[0] + y.x, x[1] + y.y);
            }
            patches.store(out, box(tile, nth), pairs);
            if (const int next = nth + load_slots; next < total)
                patches.request(next, other, box(tile, next));
        }
    }
};

// A weight's gradient has few tiles and great depth, so the depth is split to fill the card. The splits add
// to memory in order, which keeps the bits the same. With a bias, b gains columns of ones, whose product is
// its gradient.
template <bool WithBias>
struct Accumulate : Epilogue {
    static constexpr int cols = WithBias ? 200 : 192, store_slots = 1;
    Tensor out;
    float* bias_gradient;
    int splits;
    unsigned* turns;  // for each warp of each tile, the split that may add

    __device__ void start(Sums<cols>& sums, Tile tile, Patches<Accumulate>&) const {
        Bias{}.fill(sums, tile);
    }

    __device__ void finish(Sums<cols>& sums, Tile tile, Patches<Accumulate>&) const {
        volatile unsigned* const turn = turns + 4 * tile.number + warp_index() % 4;
        if (tile.split > 0) {
            while (*turn != tile.split) __nanosleep(64);
            __threadfence();
        }
#pragma unroll
        for (int nth = 0; nth < 2 * bands; ++nth) {
            const int band = nth / 2, half = nth % 2, row = tile.thread_row(band, half),
                      col = tile.col + thread_col();
            if (row >= out.rows) continue;
            float* const to = static_cast<float*>(out.data) + row * out.stride + col;
#pragma unroll
            for (int i = 2 * half; i < Epilogue::cols / 2; i += 4) {
                if (fragment_col(i) < int(out.cols) - col)
                    add_pair(to + fragment_col(i), sums[band][i], sums[band][i + 1]);
            }
            if constexpr (WithBias) {
                if (col == 0) atomicAdd(bias_gradient + row, sums[band][Epilogue::cols / 2 + 2 * half]);
            }
        }
        if (splits > 1) {
            __threadfence();
            __syncwarp();
            if (lane_index() == 0) *turn = (tile.split + 1) % splits;
        }
    }

    __device__ static void add_pair(float* to, float first, float second) {
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second) : "memory");
    }
};

int64_t tile_pairs(Tensor out) {
    return ceil_div(out.rows, 2 * tile_rows) * ceil_div(out.cols, Epilogue::cols);
}

// cuBLASLt has tiles of many shapes, so it wins a plain store where ours leave much of the card idle.
// Otherwise it takes about a tenth longer, and some steps' time to start.
bool library_is_faster(const Queue& queue, const Matmul& op) {
    const int64_t steps = ceil_div(op.a.cols(), stage_depth);
    const int64_t waves = ceil_div(tile_pairs(op.out), queue.multiprocessors / 2);
    const double perfect_waves = double(op.out.size()) / (queue.multiprocessors * tile_rows * Epilogue::cols);
    return 1.1 * perfect_waves * steps + 6 < waves * steps;
}

// The count that takes the fewest steps. Splits of a tile that end together add one after the other.
int best_splits(const Queue& queue, const Matmul& op) {
    constexpr int most_splits = 16, steps_to_add = 6;
    const int64_t places = queue.multiprocessors / 2;
    const int64_t pairs = tile_pairs(op.out);
    if (pairs * 2 * 4 > Queue::counter_count) return 1;
    const auto cost = [&](int splits) {
        return ceil_div(pairs * splits, places) * (ceil_div(op.a.cols(), stage_depth * splits) + 1) +
               std::min<int64_t>(splits, ceil_div(places, pairs)) * steps_to_add;
    };
    int best = 1;
    for (int splits = 2; splits <= most_splits; ++splits) best = cost(splits) < cost(best) ? splits : best;
    return best;
}

CUtensorMap map_patches(Tensor matrix, int halves = 1) { return map_boxes(matrix, warp_rows, halves); }

// Each epilogue is built only for the layouts that the model gives it.
template <Depth A, Depth B, class Kind>
bool run(const Queue& queue, const Matmul& op, const Kind& epilogue, int splits = 1) {
    if (op.a.transposed != (A == Depth::down) || op.b.transposed != (B == Depth::across)) return false;
    launch_matmul<A, B>(queue, op.a.values, op.b.values, epilogue, splits);
    return true;
}

template <class Kind>
bool run_forward(const Queue& queue, const Matmul& op, const Kind& epilogue) {
    return run<Depth::across, Depth::across>(queue, op, epilogue);
}

template <class Kind>
bool run_backward(const Queue& queue, const Matmul& op, const Kind& epilogue) {
    return run<Depth::across, Depth::down>(queue, op, epilogue);
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Store& store) {
    if (op.out.type != Type::bf16 || library_is_faster(queue, op)) return false;
    const CUtensorMap out = map_patches(op.out);
    const Bias bias{store.bias.as<BF16>(), int(op.out.cols)};
    if (store.residual)
        return run_forward(queue, op, Combine<false, 1>{{}, out, map_patches(store.residual), bias});
    const Activate<Activation::none, false> plain{{}, out, {}, bias};
    return run_forward(queue, op, plain) || run_backward(queue, op, plain);
}

template <Activation Kind>
bool run_activation(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    if (activate.activation != Kind) return false;
    const CUtensorMap out = map_patches(op.out), slopes = map_patches(activate.slopes, 1 + is_gated(Kind));
    const Bias bias{activate.bias.as<BF16>(), int(op.out.cols)};
    return activate.slopes ? run_forward(queue, op, Activate<Kind, true>{{}, out, slopes, bias})
                           : run_forward(queue, op, Activate<Kind, false>{{}, out, slopes, bias});
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    return run_activation<Activation::gelu>(queue, op, activate) ||
           run_activation<Activation::swiglu>(queue, op, activate);
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::TimesSlopes& times) {
    const int halves = op.out.cols / op.b.cols();
    const CUtensorMap out = map_patches(op.out, halves), slopes = map_patches(times.slopes, halves);
    return halves == 2 ? run_backward(queue, op, Combine<true, 2>{{}, out, slopes})
                       : run_backward(queue, op, Combine<true, 1>{{}, out, slopes});
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Accumulate& accumulate) {
    const int splits = best_splits(queue, op);
    const auto run_with = [&](const auto& epilogue) {
        return run<Depth::down, Depth::down>(queue, op, epilogue, splits);
    };
    float* const bias_gradient = accumulate.bias_gradient.as<float>();
    return bias_gradient ? run_with(Accumulate<true>{{}, op.out, bias_gradient, splits, queue.counters})
                         : run_with(Accumulate<false>{{}, op.out, nullptr, splits, queue.counters});
}

}  // namespace

bool try_fused_matmul(const Queue& queue, const Matmul& op) {
    constexpr int fewest_rows = 64;  // below this the tiles are mostly empty
    const bool suits = op.out.rows >= fewest_rows && op.b.cols() % pack_size == 0 && in_packs(op.out) &&
                       is_mappable(op.a.values) && is_mappable(op.b.values);
    return suits &&
           std::visit([&](const auto& epilogue) { return run_fused(queue, op, epilogue); }, op.epilogue);
}
