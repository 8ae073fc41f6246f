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

// The one that takes the fewest steps. Splits of a tile that end together add one after the other.
// `hidden_adds` says whether all but a block's last additions run behind products.
inline Division best_division(const Queue& queue, int pairs, int steps, bool hidden_adds) {
    constexpr int most_splits = 16, steps_to_add = 6;
    const int places = queue.multiprocessors / 2, per_job = hidden_adds ? 1 : steps_to_add;
    const auto cost = [&](Division division) {
        const auto [whole, splits] = division;
        const int rest = pairs - whole, in_line = rest ? std::min<int>(splits, ceil_div(places, rest)) : 1;
        return ceil_div(whole, places) * (steps + per_job) +
               ceil_div(rest * splits, places) * (ceil_div(steps, splits) + per_job) + in_line * steps_to_add;
    };
    Division best{pairs, 1};
    for (int whole = pairs / places * places; whole >= 0; whole -= places) {
        if (2 * (pairs - whole) * turns_per_tile > Queue::counter_count) break;
        for (int splits = 2; splits <= most_splits; ++splits)
            best = std::ranges::min(best, {whole, splits}, {}, cost);
    }
    return best;
}

// a and b are as `launch_matmul` takes them.
template <class In, Adding Kind, RowOrder Order = RowOrder::plain>
void launch_accumulate(const Queue& queue, Tensor a, Tensor b, Tensor out, Tensor bias_gradient = {}) {
    if constexpr (Kind == Adding::with_bias) {
        if (!bias_gradient) return launch_accumulate<In, Adding::only, Order>(queue, a, b, out);
    }
    using Add = Accumulate<Kind, Order>;
    const Operand left(a, In::a_depth == Depth::down), right(b, In::b_depth == Depth::across);
    const Division division = best_division(queue, tile_pairs(left.rows(), right.cols()),
                                            ceil_div(left.cols(), stage_depth(a.type)), !In::promotes);
    const Add add{
        {},       Add::map(out), int(out.rows), division.splits, queue.counters, bias_gradient.as<float>(),
        b.scaling};
    launch_matmul<In>(queue, a, b, add, division);
}

// Whether it ran. See `try_fused_matmul`.
bool try_fp8_matmul(const Queue& queue, const Matmul& op);

}  // namespace fused
