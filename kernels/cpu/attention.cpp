// Attention by strips: a few queries of one head, against all the keys that any of them sees. Each thread has
// one strip of scores at a time, so memory grows with the length and not with its square.
#include <span>

#include "kernels/cpu/workspace.h"

namespace cpu {
namespace {

constexpr int64_t strip_queries = 128;

struct Heads {
    int64_t size, count, group;  // `group` query heads share a key/value head
    float scale;

    Heads(int64_t size, Tensor q, Tensor k)
        : size(size), count(q.cols / size), group(q.cols / k.cols), scale(1 / std::sqrt(float(size))) {}
};

// Queries [first, end) of one head of one sequence, and keys [first_key, end).
class Strip {
public:
    Strip(const Attention& op, int64_t sequence_head, int64_t first)
        : op_(op),
          heads_(op.head_size, op.q, op.k),
          sequence_head_(sequence_head),
          head_(sequence_head % heads_.count),
          origin_(sequence_head / heads_.count * op.length),
          first_(first),
          end_(std::min(first + strip_queries, op.length)),
          first_key_(document_begin(0)) {}

    // This strip's part of a matrix that is like q, like k, or like log_sums.
    Matrix queries(Matrix all) const {
        return all.window(origin_ + first_, end_ - first_, head_ * heads_.size, heads_.size);
    }
    Matrix keys(Matrix all) const {
        return all.window(origin_ + first_key_, end_ - first_key_, head_ / heads_.group * heads_.size,
                          heads_.size);
    }
    float* statistics(Matrix all) const { return all[sequence_head_] + first_; }

    // scale * queries keys^T, in this thread's row of `scratch`.
    Matrix products(Matrix like_q, Matrix like_k, float scale, Matrix scratch) const {
        const Matrix out{scratch[omp_get_thread_num()], end_ - first_, end_ - first_key_};
        gemm(queries(like_q), transposed(keys(like_k)), out, 0, scale);
        return out;
    }

    // Zeroes what a query may not see in its row of scores, and returns the rest.
    std::span<float> visible(Matrix scores, int64_t query) const {
        float* row = scores[query];
        const std::span<float> seen(row + document_begin(query) - first_key_,
                                    row + first_ + query + 1 - first_key_);
        std::fill(row, seen.data(), 0.0f);
        std::fill(seen.data() + seen.size(), row + scores.cols, 0.0f);
        return seen;
    }

private:
    int64_t document_begin(int64_t query) const {
        const auto* documents = static_cast<const int32_t*>(op_.documents.data);
        return documents ? documents[(origin_ + first_ + query) * op_.documents.stride] : 0;
    }

    const Attention& op_;
    Heads heads_;
    int64_t sequence_head_, head_, origin_, first_, end_, first_key_;
};

Matrix strip_scratch(Workspace& workspace, int64_t length) {
    return workspace.scratch(omp_get_max_threads(), std::min(strip_queries, length) * length);
}

// Turns scores into probabilities, and returns the logarithm of the sum of their exponentials.
float softmax(std::span<float> scores) {
    const auto count = int64_t(scores.size());
    const float most = max_of(scores.data(), count), sum = exponentiate(scores.data(), count, most);
    const float inverse = 1 / sum;
    for (float& score : scores) score *= inverse;
    return most + std::log(sum);
}

void zero(Matrix matrix) {
    parallel_rows(matrix.rows, matrix.cols,
                  [&](int64_t row) { std::fill_n(matrix[row], matrix.cols, 0.0f); });
}

}  // namespace

void run(Workspace& workspace, const Attention& op) {
    const Matrix q = workspace.read(op.q), k = workspace.read(op.k), v = workspace.read(op.v);
    const Matrix out = workspace.write(op.out), log_sums = workspace.write(op.log_sums);
    require_no_twins(op.out_fp8);
    workspace.write_again(out, op.out_fp8, Type::e4m3);
    const Matrix scratch = strip_scratch(workspace, op.length);
    const Heads heads(op.head_size, op.q, op.k);
    const int64_t strips = ceil_div(op.length, strip_queries);

    parallel_chunks(q.rows / op.length * heads.count * strips, 1, [&](int64_t item, int64_t) {
        const Strip strip(op, item / strips, item % strips * strip_queries);
        const Matrix scores = strip.products(q, k, heads.scale, scratch);
        for (int64_t query = 0; query < scores.rows; ++query) {
            strip.statistics(log_sums)[query] = softmax(strip.visible(scores, query));
        }
        gemm(scores, strip.keys(v), strip.queries(out));
    });
}

void run(Workspace& workspace, const AttentionBackward& op) {
    const Attention& forward = op.forward;
    const Matrix q = workspace.read(forward.q), k = workspace.read(forward.k), v = workspace.read(forward.v);
    const Matrix out = workspace.read(forward.out), log_sums = workspace.read(forward.log_sums);
    const Matrix dout = workspace.read(op.dout);
    require(op.dq.type == op.dk.type && (!is_fp8(op.dq.type) || is_fp8(op.dv.type)),
            "internal error: dq and dk are FP8 only together, and with dv");
    require_no_twins(op.dq, op.dk, op.dv);
    const Matrix dq = workspace.write(op.dq, Type::e5m2), dk = workspace.write(op.dk, Type::e5m2),
                 dv = workspace.write(op.dv, Type::e5m2);
    const Matrix scratch = strip_scratch(workspace, forward.length);
    const Matrix gradient_scratch = strip_scratch(workspace, forward.length);
    const Heads heads(forward.head_size, forward.q, forward.k);

    const auto backward = [&](const Strip& strip) {
        const Matrix weights = strip.products(q, k, heads.scale, scratch);
        const Matrix dscores = strip.products(dout, v, 1, gradient_scratch);
        for (int64_t query = 0; query < weights.rows; ++query) {
            const std::span<float> seen = strip.visible(weights, query),
                                   dseen = strip.visible(dscores, query);
            const float log_sum = strip.statistics(log_sums)[query];
            const float delta = dot(strip.queries(dout)[query], strip.queries(out)[query], heads.size);
#pragma omp simd
            for (size_t key = 0; key < seen.size(); ++key) {
                seen[key] = exponential(seen[key] - log_sum);
                dseen[key] = seen[key] * (dseen[key] - delta);
            }
        }
        gemm(transposed(weights), strip.queries(dout), strip.keys(dv), 1);
        gemm(transposed(dscores), strip.queries(q), strip.keys(dk), 1, heads.scale);
        gemm(dscores, strip.keys(k), strip.queries(dq), 0, heads.scale);
    };

    // One thread takes all the heads that add to a key/value head's gradients.
    zero(dk);
    zero(dv);
    parallel_chunks(q.rows / forward.length * heads.count, heads.group, [&](int64_t first, int64_t end) {
        for (int64_t head = first; head < end; ++head) {
            for (int64_t query = 0; query < forward.length; query += strip_queries) {
                backward(Strip(forward, head, query));
            }
        }
    });
}

void run(Workspace& workspace, const CachedAttention& op) {
    const int32_t* positions = op.positions.as<int32_t>();
    const int64_t filled = *std::max_element(positions, positions + op.q.rows) + 1;
    const Matrix keys = workspace.read(op.keys.row_range(0, filled));
    const Matrix values = workspace.read(op.values.row_range(0, filled));
    const Matrix q = workspace.read(op.q), out = workspace.write(op.out);
    const Matrix scratch = workspace.scratch(omp_get_max_threads(), op.keys.rows);
    const Heads heads(op.head_size, op.q, op.keys);

    parallel_rows(q.rows * heads.count, filled * heads.size, [&](int64_t item) {
        const int64_t row = item / heads.count, head = item % heads.count, seen = positions[row] + 1;
        const int64_t shared = head / heads.group * heads.size;
        float *scores = scratch[omp_get_thread_num()], *result = out[row] + head * heads.size;
        for (int64_t key = 0; key < seen; ++key) {
            scores[key] = heads.scale * dot(q[row] + head * heads.size, keys[key] + shared, heads.size);
        }
        softmax({scores, size_t(seen)});
        std::fill_n(result, heads.size, 0.0f);
        for (int64_t key = 0; key < seen; ++key) {
#pragma omp simd
            for (int64_t i = 0; i < heads.size; ++i) result[i] += scores[key] * values[key][shared + i];
        }
    });
}

}  // namespace cpu
