// Estimates of the fused matmul's time, in steps of its main loop. They choose its kernel without timing it.
#pragma once

#include "kernels/cuda/epilogue_accumulate.cuh"
#include "kernels/cuda/fused_matmul.cuh"
#include "kernels/cuda/vectors.cuh"

namespace fused {

inline bool suits_fused_matmul(const Matmul& op) {
    constexpr int fewest_rows = 64;  // below this the tiles are mostly empty
    const auto mappable = [](Tensor matrix) {
        return has_aligned_rows(matrix) && has_aligned_rows(matrix.twin());
    };
    return op.out.rows >= fewest_rows && op.b.cols() % pack_size == 0 && in_packs(op.out) &&
           mappable(op.a.values) && mappable(op.b.values);
}

inline int64_t tile_pairs(int64_t rows, int64_t cols) {
    return ceil_div(rows, 2 * tile_rows) * ceil_div(cols, Epilogue::cols);
}

// cuBLASLt has tiles of many shapes, so it wins a plain store where ours leave much of the card idle.
// Otherwise it takes about a tenth longer, and some steps' time to start.
inline bool library_is_faster(const Queue& queue, const Matmul& op) {
    const int64_t steps = ceil_div(op.a.cols(), stage_depth(op.a.values.type));
    const int64_t waves = ceil_div(tile_pairs(op.out.rows, op.out.cols), queue.multiprocessors / 2);
    const double perfect_waves = double(op.out.size()) / (queue.multiprocessors * tile_rows * Epilogue::cols);
    return 1.1 * perfect_waves * steps + 6 < waves * steps;
}

// The count that takes the fewest steps. Splits of a tile that end together add one after the other.
// `hidden_adds` says whether all but a block's last additions run behind products.
inline int best_splits(const Queue& queue, int64_t pairs, int64_t steps, bool hidden_adds) {
    constexpr int most_splits = 16, steps_to_add = 6;
    const int64_t places = queue.multiprocessors / 2;
    if (2 * pairs * Accumulate<false>::turns_per_tile > Queue::counter_count) return 1;
    const auto cost = [&](int splits) {
        return ceil_div(pairs * splits, places) * (ceil_div(steps, splits) + (hidden_adds ? 1 : 4)) +
               std::min<int64_t>(splits, ceil_div(places, pairs)) * steps_to_add;
    };
    int best = 1;
    for (int splits = 2; splits <= most_splits; ++splits) best = cost(splits) < cost(best) ? splits : best;
    return best;
}

// a and b are as `launch_matmul` takes them.
template <class In, RowOrder Order, bool MayHaveBias = true, bool Replaces = false>
void launch_accumulate(const Queue& queue, Tensor a, Tensor b, Tensor out, Tensor bias_gradient = {}) {
    const Operand left(a, In::a_depth == Depth::down), right(b, In::b_depth == Depth::across);
    const int splits = best_splits(queue, tile_pairs(left.rows(), right.cols()),
                                   ceil_div(left.cols(), stage_depth(a.type)), !In::promotes);
    const auto launch_as = [&]<bool WithBias>() {
        const Accumulate<WithBias, Order, Replaces> add{
            {}, out, splits, queue.counters, bias_gradient.as<float>(), b.scaling};
        launch_matmul<In>(queue, a, b, add, splits);
    };
    bias_gradient ? launch_as.template operator()<MayHaveBias>() : launch_as.template operator()<false>();
}

// Whether it ran. See `try_fused_matmul`.
bool try_fp8_matmul(const Queue& queue, const Matmul& op);

}  // namespace fused
