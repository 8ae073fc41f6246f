// Flash attention's three passes, written once for every card.
//
// In each, a warpgroup keeps 64 rows of one side resident and streams the other side past them. Forward and
// the query gradient keep queries; the key and value gradients keep keys. Taking the query gradient in a pass
// of its own repeats two products, but every output then has one writer: backward is deterministic with no
// locks, no FP32 copy of dq, and no passes before or after.
//
// An engine (attention_hopper.cuh, attention_portable.cuh) moves the tiles and multiplies them:
//   for_each_step(body)                body(step) for each pair of streamed tiles that these rows can see
//   multiply_transposed(out, i, tile)  starts out = (the i-th resident tile) tile^T
//   multiply_add(out, pairs, tile)     starts out += pairs tile
//   store(i, pairs)                    this warp's rows of the i-th output, after the last step
//   await<N>(out...)                   until all but the last N products are done
#pragma once

#include "kernels/cuda/attention_problem.cuh"

namespace attention {

struct Span {
    int begin, end;
};

// One pair of streamed tiles in shared memory.
struct Step {
    int first;  // its first token
    uint32_t tiles[2];
    const float *log_sums, *deltas;  // where queries are streamed
};

// Which side is resident, and all that follows from it.
template <bool Keys>
struct Residence {
    static constexpr bool keys_resident = Keys, takes_deltas = false;

    __host__ __device__ static int resident_heads(const Problem& p) {
        return Keys ? p.heads / p.group : p.heads;
    }

    __host__ __device__ static int block_count(const Problem& p, int rows) {
        return p.sequences * resident_heads(p) * ceil_div(p.padded_length, rows);
    }

    // A head's blocks are adjacent, so they share the cache, and the longest comes first. The shortest may
    // hang over the edge of the sequence.
    __device__ static Place place(const Problem& p, int rows, int block) {
        const int per_head = ceil_div(p.padded_length, rows), head = block / per_head, nth = block % per_head;
        return {head / resident_heads(p), head % resident_heads(p),
                Keys ? nth * rows : p.padded_length - (nth + 1) * rows};
    }

    __device__ static Span streamed_heads(const Problem& p, int head) {
        return Keys ? Span{head * p.group, (head + 1) * p.group} : Span{head / p.group, head / p.group + 1};
    }

    // The streamed tokens that meet one resident row. Both ends grow with the row.
    __device__ static Span visible(const Problem& p, int sequence, int row) {
        int2 document{0, p.padded_length};
        if (p.documents) {
            document = row < p.length ? p.documents[int64_t(sequence) * p.length + row] : int2{row, row + 1};
        }
        return Keys ? Span{row, document.y} : Span{document.x, row + 1};
    }

    // Those that meet any of `rows` rows, from the start of a step.
    __device__ static Span visible(const Problem& p, Place at, int rows, int step) {
        const int first = max(at.row, 0), last = min(at.row + rows, p.padded_length) - 1;
        if (first > last) return {0, 0};
        return {visible(p, at.sequence, first).begin / step * step, visible(p, at.sequence, last).end};
    }
};

// The two resident rows of which this thread holds a part.
template <class Pass>
struct ThreadRows {
    const Problem& p;
    Place place;  // of the warp
    Span visible[2];

    __device__ ThreadRows(const Problem& p, Place place) : p(p), place(place) {
        for (int h = 0; h < 2; ++h) visible[h] = Pass::visible(p, place.sequence, at(h).row);
    }

    __device__ Place at(int half) const {
        return {place.sequence, place.head, place.row + fragment_row(half)};
    }
    __device__ int64_t statistic(int half) const { return p.statistics_at(at(half)); }

    // Most steps lie wholly within sight, and skip both loops.
    template <int Count>
    __device__ void hide_unseen(float (&scores)[Count], int first, float nothing) const {
        const int col = first + thread_col();
        if (first < visible[1].begin) {
#pragma unroll
            for (int i = 0; i < Count; ++i) {
                if (fragment_col(i) < visible[row_half(i)].begin - col) scores[i] = nothing;
            }
        }
        if (first + 2 * Count > visible[0].end) {
#pragma unroll
            for (int i = 0; i < Count; ++i) {
                if (fragment_col(i) >= visible[row_half(i)].end - col) scores[i] = nothing;
            }
        }
    }
};

template <Type Fp8, class Engine, int Count>
__device__ void store_scaled(Engine& engine, const Problem& p, Place place, int output,
                             float (&values)[Count], float upper_scale, float lower_scale) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] *= row_half(i) ? lower_scale : upper_scale;
    const Tensor& fp8 = p.fp8_outputs[output];
    if (Fp8 == Type::e4m3 || !fp8.data) {
        uint32_t pairs[Count / 2];
        pack_pairs(pairs, values);
        engine.store(output, pairs);
    }
    float& largest = engine.largest.of[output];
    if (fp8.data) largest = fmaxf(largest, store_fp8<Fp8>(p, fp8, place, values));
}

// Resident: q. Streamed: k, v. Output: out.
struct Forward : Residence<false> {
    static constexpr int resident_tiles = 1;

    template <class Engine>
    __device__ static void run(Engine& engine, const Problem& p, Place place) {
        constexpr int count = Engine::step_tokens / 2;
        const ThreadRows<Forward> rows(p, place);
        const float scale = p.scale * log2_e;

        // Exponentials are taken from a reference that follows a row's maximum only when that has grown 2^8
        // times past it. After the first step that is rare, and so is rescaling.
        float out[Engine::head_size / 2] = {}, reference[2] = {-1e30f, -1e30f}, sum[2] = {};
        engine.for_each_step([&](const Step& step) {
            float scores[count];
            engine.multiply_transposed(scores, 0, step.tiles[0]);
            engine.template await<0>(scores);
            rows.hide_unseen(scores, step.first, -INFINITY);

            float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
            for (int i = 4; i < count; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
            const float top[2] = {fmaxf(tops[0], tops[1]) * scale, fmaxf(tops[2], tops[3]) * scale};
            if (__any_sync(~0u, top[0] > reference[0] + 8 || top[1] > reference[1] + 8)) {
                float shrink[2];
#pragma unroll
                for (int h = 0; h < 2; ++h) {
                    const float highest = row_max(top[h]);
                    const float next = highest > reference[h] + 8 ? highest : reference[h];
                    shrink[h] = fast_exp2(reference[h] - next);
                    reference[h] = next;
                    sum[h] *= shrink[h];
                }
#pragma unroll
                for (int i = 0; i < Engine::head_size / 2; ++i) out[i] *= shrink[row_half(i)];
            }

#pragma unroll
            for (int i = 0; i < count; ++i) {
                scores[i] = fast_exp2(scores[i] * scale - reference[row_half(i)]);
                sum[row_half(i)] += scores[i];
            }
            uint32_t weights[count / 2];
            pack_pairs(weights, scores);
            engine.multiply_add(out, weights, step.tiles[1]);
            engine.template await<0>(out);
        });

#pragma unroll
        for (int h = 0; h < 2; ++h) {
            sum[h] = row_sum(sum[h]);
            if (thread_col() == 0) p.log_sums[rows.statistic(h)] = reference[h] + __log2f(sum[h]);
        }
        store_scaled<Type::e4m3>(engine, p, place, 0, out, __fdividef(1, sum[0]), __fdividef(1, sum[1]));
    }
};

// Resident: q, dout. Streamed: k, v. Outputs: dq, and the deltas that the next pass needs.
struct QueryGradient : Residence<false> {
    static constexpr int resident_tiles = 2;
    static constexpr bool takes_deltas = true;

    template <class Engine>
    __device__ static void run(Engine& engine, const Problem& p, Place place) {
        constexpr int count = Engine::step_tokens / 2;
        const ThreadRows<QueryGradient> rows(p, place);
        const float scale = p.scale * log2_e;
        const float log_sum[2] = {p.log_sums[rows.statistic(0)], p.log_sums[rows.statistic(1)]};

        // A row's delta is dout . out: the mean of its weights' gradients, under those weights.
        float delta[2] = {};
#pragma unroll
        for (int nth = 0; nth < Engine::head_size / 16; ++nth) {
            const int h = nth % 2, col = (nth / 2 * 4 + lane_index() % 4) * pack_size;
            const bool present = rows.at(h).row < p.length && col < p.head_size;
            const Packed out = present ? load(p.row_of(p.out, rows.at(h)) + col) : Packed{};
            const Packed dout = present ? load(p.row_of(p.dout, rows.at(h)) + col) : Packed{};
#pragma unroll
            for (int i = 0; i < pack_size; ++i) delta[h] += out[i] * dout[i];
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            delta[h] = row_sum(delta[h]);
            if (thread_col() == 0) p.deltas[rows.statistic(h)] = delta[h];
        }

        float dq[Engine::head_size / 2] = {};
        engine.for_each_step([&](const Step& step) {
            float weights[count], dweights[count];
            engine.multiply_transposed(weights, 0, step.tiles[0]);
            engine.multiply_transposed(dweights, 1, step.tiles[1]);
            engine.template await<1>(weights);
#pragma unroll
            for (int i = 0; i < count; ++i) weights[i] = fast_exp2(weights[i] * scale - log_sum[row_half(i)]);
            rows.hide_unseen(weights, step.first, 0);

            engine.template await<0>(dweights);
#pragma unroll
            for (int i = 0; i < count; ++i) weights[i] *= dweights[i] - delta[row_half(i)];
            uint32_t dscores[count / 2];
            pack_pairs(dscores, weights);
            engine.multiply_add(dq, dscores, step.tiles[0]);
            engine.template await<0>(dq);
        });
        store_scaled<Type::e5m2>(engine, p, place, 0, dq, p.scale, p.scale);
    }
};

// Resident: k, v. Streamed: q, dout, of every query head in the group. Outputs: dk, dv.
// Scores are transposed here, so that they leave one product as the left operand of the next.
struct KeyValueGradient : Residence<true> {
    static constexpr int resident_tiles = 2;

    template <class Engine>
    __device__ static void run(Engine& engine, const Problem& p, Place place) {
        constexpr int count = Engine::step_tokens / 2;
        const ThreadRows<KeyValueGradient> rows(p, place);
        const float scale = p.scale * log2_e;
        const auto of_column = [](const float* statistics, int i) {
            const float2 pair = *reinterpret_cast<const float2*>(statistics + thread_col() + i / 4 * 8);
            return i % 2 ? pair.y : pair.x;
        };

        float dk[Engine::head_size / 2] = {}, dv[Engine::head_size / 2] = {};
        engine.for_each_step([&](const Step& step) {
            float weights[count], dweights[count];
            engine.multiply_transposed(weights, 0, step.tiles[0]);
            engine.multiply_transposed(dweights, 1, step.tiles[1]);
            engine.template await<1>(weights);
#pragma unroll
            for (int i = 0; i < count; ++i)
                weights[i] = fast_exp2(weights[i] * scale - of_column(step.log_sums, i));
            rows.hide_unseen(weights, step.first, 0);

            engine.template await<0>(dweights);
#pragma unroll
            for (int i = 0; i < count; ++i)
                dweights[i] = weights[i] * (dweights[i] - of_column(step.deltas, i));
            uint32_t weight_pairs[count / 2], dscores[count / 2];
            pack_pairs(weight_pairs, weights);
            pack_pairs(dscores, dweights);
            engine.multiply_add(dv, weight_pairs, step.tiles[1]);
            engine.multiply_add(dk, dscores, step.tiles[0]);
            engine.template await<0>(dk, dv);
        });
        store_scaled<Type::e5m2>(engine, p, place, 0, dk, p.scale, p.scale);
        store_scaled<Type::e5m2>(engine, p, place, 1, dv, 1, 1);
    }
};

}  // namespace attention
