// Flash attention's passes, written once for every card.
//
// In each, a warpgroup keeps 64 rows of one side resident and streams the other side past them. Forward and
// the query gradient keep queries; the key and value gradients keep keys. Taking the query gradient in a pass
// of its own repeats two products, but every output then has one writer. Hopper can often spare that pass:
// see attention_relay.cuh.
//
// An engine (attention_hopper.cuh, attention_portable.cuh) moves the tiles and multiplies them:
//   for_each_step(body)                body(step) for each pair of streamed tiles that these rows can see
//   multiply_transposed(out, i, tile)  starts out = (the i-th resident tile) tile^T
//   multiply_add(out, pairs, tile)     starts out += pairs tile
//   store(i, pairs)                    this warp's rows of the i-th output, after the last step
//   scaling(i)                         that output's, where it is FP8
//   await<N>(out...)                   until all but the last N products are done
#pragma once

#include "kernels/cuda/attention_problem.cuh"

namespace attention {

// One pair of streamed tiles in shared memory.
struct Step {
    int first;  // its first token
    uint32_t tiles[2];
    const float *log_sums, *deltas;  // where queries are streamed
};

// Which side is resident, and all that follows from it.
template <bool Keys>
struct Residence {
    static constexpr bool keys_resident = Keys, takes_deltas = false, relays = false;

    __host__ __device__ static int resident_heads(const Problem& p) {
        return Keys ? p.heads / p.group : p.heads;
    }

    __host__ __device__ static int block_count(const Problem& p, int rows) {
        return p.sequences * resident_heads(p) * ceil_div(p.padded_length, rows);
    }

    // Heads go in waves that fit the cache, and within a wave the longest blocks come first. Counting from
    // the end makes the last wave a full one, so the kernel ends on short blocks. The shortest may hang over
    // the edge of the sequence.
    __device__ static Place place(const Problem& p, int rows, int block) {
        const unsigned per_head = ceil_div(p.padded_length, rows), heads = p.sequences * resident_heads(p);
        const unsigned later_blocks = heads * per_head - 1 - block, per_wave = p.wave * per_head;
        const unsigned later_heads = later_blocks / per_wave * p.wave, in_wave = later_blocks % per_wave;
        const unsigned wave = min(p.wave, heads - later_heads);
        const int head = heads - 1 - later_heads - in_wave % wave, nth = per_head - 1 - in_wave / wave;
        return {head / resident_heads(p), head % resident_heads(p),
                Keys ? nth * rows : p.padded_length - (nth + 1) * rows};
    }

    // Keys meet each query head of their group, and queries one key head.
    __device__ static int streamed_heads(const Problem& p) { return Keys ? p.group : 1; }
    __device__ static Place streamed(const Problem& p, Place resident, int first, int nth) {
        return {resident.sequence, Keys ? resident.head * p.group + nth : resident.head / p.group, first};
    }

    // The streamed tokens that meet one resident row. Both ends grow with the row.
    __device__ static Span visible(const Problem& p, int sequence, int row) {
        const Span document = p.document_of(sequence, row);
        return Keys ? Span{row, document.end} : Span{document.begin, row + 1};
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

    __device__ Place at(int half) const { return place.of_thread(half); }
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
    if (p.outputs[output].data) {
        uint32_t pairs[Count / 2];
        pack_pairs(pairs, values);
        engine.store(output, pairs);
    }
    if (p.fp8_outputs[output].data)
        store_fp8<Fp8>(p, p.fp8_outputs[output], place, values, engine.scaling(output));
}

// A thread's part of the softmax of two rows, so far.
//
// Exponentials are taken from a reference that follows a row's maximum only when that has grown 2^16 times
// past it. After the first step that is so rare that the maximum is not even looked for, unless the
// exponentials turn out too large. What a row gets never depends on the other rows.
struct RunningSoftmax {
    static constexpr float slack = 16, alarming_sum = 0x1p15f;
    float scale, reference[2] = {-1e30f, -1e30f}, sum[2] = {};
    bool started = false;

    // Rescales `out` whenever the references move.
    template <int Count, int Outs>
    __device__ void weigh(const float (&scores)[Count], uint32_t (&weights)[Count / 2], float (&out)[Outs]) {
        float added[2];
        bool fits = started;
        if (started) {
            exponentiate(scores, weights, added);
            fits = !__any_sync(~0u, added[0] + added[1] > alarming_sum);
        }
        if (!fits) {
            follow_maxima(scores, out);
            exponentiate(scores, weights, added);
        }
        started = true;
        sum[0] += added[0], sum[1] += added[1];
    }

    template <int Count>
    __device__ void exponentiate(const float (&scores)[Count], uint32_t (&weights)[Count / 2],
                                 float (&sums)[2]) const {
#pragma unroll
        for (int i = 0; i < Count; i += 2) {
            const int h = row_half(i);
            const float left = fast_exp2(scores[i] * scale - reference[h]);
            const float right = fast_exp2(scores[i + 1] * scale - reference[h]);
            sums[h] = i < 4 ? left + right : sums[h] + (left + right);
            weights[i / 2] = pack_pair(left, right);
        }
    }

    template <int Count, int Outs>
    __device__ void follow_maxima(const float (&scores)[Count], float (&out)[Outs]) {
        float tops[4] = {scores[0], scores[1], scores[2], scores[3]}, shrink[2];
#pragma unroll
        for (int i = 4; i < Count; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const float highest = row_max(fmaxf(tops[2 * h], tops[2 * h + 1]) * scale);
            const float next = highest > reference[h] + slack ? highest : reference[h];
            shrink[h] = fast_exp2(reference[h] - next);
            reference[h] = next;
            sum[h] *= shrink[h];
        }
        if (!started) return;
#pragma unroll
        for (int i = 0; i < Outs; ++i) out[i] *= shrink[row_half(i)];
    }
};

// Resident: q. Streamed: k, v. Output: out.
struct Forward : Residence<false> {
    static constexpr int resident_tiles = 1;

    template <class Engine>
    __device__ static void run(Engine& engine, const Problem& p, Place place) {
        constexpr int count = Engine::step_tokens / 2;
        const ThreadRows<Forward> rows(p, place);
        RunningSoftmax softmax{p.scale * log2_e};
        float out[Engine::head_size / 2] = {};
        engine.for_each_step([&](const Step& step) {
            float scores[count];
            engine.multiply_transposed(scores, 0, step.tiles[0]);
            engine.template await<0>(scores);
            rows.hide_unseen(scores, step.first, -INFINITY);

            uint32_t weights[count / 2];
            softmax.weigh(scores, weights, out);
            engine.multiply_add(out, weights, step.tiles[1]);
            engine.template await<0>(out);
        });

        float factors[2];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const float sum = row_sum(softmax.sum[h]);
            if (thread_col() == 0) p.log_sums[rows.statistic(h)] = softmax.reference[h] + __log2f(sum);
            factors[h] = rows.at(h).row < p.length ? __fdividef(1, sum) : 0;
        }
        store_scaled<Type::e4m3>(engine, p, place, 0, out, factors[0], factors[1]);
    }
};

// A row's delta is dout . out: the mean of its weights' gradients, under those weights. Stores those of a
// warp's 16 rows, and gives this thread its two.
template <int HeadSize>
__device__ void take_deltas(const Problem& p, Place place, float (&deltas)[2]) {
    deltas[0] = deltas[1] = 0;
#pragma unroll
    for (int nth = 0; nth < HeadSize / 16; ++nth) {
        const Place at = place.of_thread(nth % 2);
        const int col = (nth / 2 * 4 + lane_index() % 4) * pack_size;
        const bool present = at.row < p.length && col < p.head_size;
        const Packed out = present ? load(p.row_of(p.out, at) + col) : Packed{};
        const Packed dout = present ? load(p.row_of(p.dout, at) + col) : Packed{};
#pragma unroll
        for (int i = 0; i < pack_size; ++i) deltas[nth % 2] += out[i] * dout[i];
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        deltas[h] = row_sum(deltas[h]);
        if (thread_col() == 0) p.deltas[p.statistics_at(place.of_thread(h))] = deltas[h];
    }
}

// One step's weights, found again, and the gradients of its scores. `log_sum` and `delta` give those of an
// element's query.
template <class Engine, class Rows, int Count, class LogSum, class Delta>
__device__ void differentiate_softmax(Engine& engine, const Rows& rows, const Step& step,
                                      float (&weights)[Count], uint32_t (&dscores)[Count / 2], LogSum log_sum,
                                      Delta delta) {
    const float scale = rows.p.scale * log2_e;
    float dweights[Count];
    engine.multiply_transposed(weights, 0, step.tiles[0]);
    engine.multiply_transposed(dweights, 1, step.tiles[1]);
    engine.template await<1>(weights);
    if constexpr (Engine::relays) engine.begin_softmax(weights);
#pragma unroll
    for (int i = 0; i < Count; ++i) weights[i] = fast_exp2(weights[i] * scale - log_sum(i));
    rows.hide_unseen(weights, step.first, 0);

    engine.template await<0>(dweights);
#pragma unroll
    for (int i = 0; i < Count; ++i) dweights[i] = weights[i] * (dweights[i] - delta(i));
    pack_pairs(dscores, dweights);
    if constexpr (Engine::relays) engine.end_softmax(dscores);
}

// Resident: q, dout. Streamed: k, v. Outputs: dq, and the deltas that the next pass needs.
struct QueryGradient : Residence<false> {
    static constexpr int resident_tiles = 2;
    static constexpr bool takes_deltas = true;

    template <class Engine>
    __device__ static void run(Engine& engine, const Problem& p, Place place) {
        constexpr int count = Engine::step_tokens / 2;
        const ThreadRows<QueryGradient> rows(p, place);
        const float log_sums[2] = {p.log_sums[rows.statistic(0)], p.log_sums[rows.statistic(1)]};
        float deltas[2];
        take_deltas<Engine::head_size>(p, place, deltas);

        float dq[Engine::head_size / 2] = {};
        engine.for_each_step([&](const Step& step) {
            float weights[count];
            uint32_t dscores[count / 2];
            differentiate_softmax(
                engine, rows, step, weights, dscores, [&](int i) { return log_sums[row_half(i)]; },
                [&](int i) { return deltas[row_half(i)]; });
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
        const auto of_column = [](const float* statistics, int i) {
            const float2 pair = *reinterpret_cast<const float2*>(statistics + thread_col() + i / 4 * 8);
            return i % 2 ? pair.y : pair.x;
        };

        float dk[Engine::head_size / 2] = {}, dv[Engine::head_size / 2] = {};
        engine.for_each_step([&](const Step& step) {
            float weights[count];
            uint32_t weight_pairs[count / 2], dscores[count / 2];
            differentiate_softmax(
                engine, rows, step, weights, dscores, [&](int i) { return of_column(step.log_sums, i); },
                [&](int i) { return of_column(step.deltas, i); });
            pack_pairs(weight_pairs, weights);
            engine.multiply_add(dv, weight_pairs, step.tiles[1]);
            engine.multiply_add(dk, dscores, step.tiles[0]);
            if constexpr (Engine::relays) engine.offer(dscores);
            engine.template await<0>(dk, dv);
        });
        store_scaled<Type::e5m2>(engine, p, place, 0, dk, p.scale, p.scale);
        store_scaled<Type::e5m2>(engine, p, place, 1, dv, 1, 1);
    }
};

// The same with a third output, dq, which the engine takes from the gradients of the scores that it is
// offered.
struct AllGradients : KeyValueGradient {
    static constexpr bool relays = true;
};

}  // namespace attention
