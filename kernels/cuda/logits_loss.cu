// The loss head's first matmul and its cross-entropy.
//
// On Hopper there is no softmax pass. A row's target logit is one dot product, so it is known beforehand, and
// the matmul's epilogue stores exp(logit - target logit) and sums all of those but the target's own. With
// that sum, `others`, the loss is log(1 + others) and the gradient is the stored row over 1 + others, once
// the target's entry is set to -others. Nothing cancels, however sure the model is.
#include "kernels/cuda/cublas.cuh"
#include "kernels/cuda/fused_matmul.cuh"
#include "kernels/cuda/logits_loss.cuh"

using namespace fused;

namespace {

struct Head {
    Rows<BF16> x, weight, dlogits;
    const int32_t* targets;
    float *losses, *row_scales;
    int rows, width, vocab, padded_vocab;
    float scale;

    explicit Head(const LogitsLoss& op)
        : x(op.x),
          weight(op.weight),
          dlogits(op.dlogits),
          targets(op.targets.as<int32_t>()),
          losses(op.losses.as<float>()),
          row_scales(op.row_scales.as<float>()),
          rows(op.x.rows),
          width(op.x.cols),
          vocab(op.vocab),
          padded_vocab(op.weight.rows),
          scale(op.scale) {}

    // The whole warp calls.
    __device__ float logit(int row, int token) const {
        float sum = 0;
        for (int col = lane_index() * pack_size; col < width; col += warp_lanes * pack_size) {
            const Packed a = load(x[row] + col), b = load(weight[token] + col);
#pragma unroll
            for (int i = 0; i < pack_size; ++i) sum += a[i] * b[i];
        }
        return warp_sum(sum);
    }

    // `own` is the target's exponential, and `others` the sum of the rest.
    __device__ void finish(int row, float loss, float own, float others) const {
        const int target = targets[row];
        losses[row] = target < 0 ? 0 : loss;
        if (!row_scales) return;
        row_scales[row] = target < 0 ? 0 : scale / (own + others);
        if (target >= 0) dlogits[row][target] = BF16(-others);
    }

    // The plain way, from logits that are already in dlogits. The whole block calls.
    __device__ void softmax(int row) const {
        BF16* const logits = dlogits[row];
        const int target = targets[row], first = threadIdx.x * pack_size, stride = blockDim.x * pack_size;
        const float target_logit = float(logits[max(target, 0)]);
        float top = target_logit;
        for (int col = first; col < vocab; col += stride) {
            const Packed pack = load(logits + col, vocab - col);
#pragma unroll
            for (int i = 0; i < pack_size; ++i) top = col + i < vocab ? fmaxf(top, pack[i]) : top;
        }
        top = block_max(top);

        float others = 0;
        for (int col = first; col < padded_vocab; col += stride) {
            Floats pack = load(logits + col, padded_vocab - col);
#pragma unroll
            for (int i = 0; i < pack_size; ++i) {
                pack[i] = col + i < vocab && col + i != target ? __expf(pack[i] - top) : 0;
                others += pack[i];
            }
            if (row_scales) store(logits + col, pack, padded_vocab - col);
        }
        sum_over_x(others);
        const float own = expf(target_logit - top);
        if (threadIdx.x == 0) finish(row, top - target_logit + log1pf(own - 1 + others), own, others);
    }
};

constexpr int block_warps = 32;

__global__ void __launch_bounds__(block_warps* warp_lanes) softmax_kernel(const Head head) {
    head.softmax(blockIdx.x);
}

// The target logits wait in `losses`. A masked row's is so high that all its exponentials are zero.
__global__ void target_logits_kernel(const Head head) {
    await_earlier_kernels();
    const int row = (blockIdx.x * blockDim.x + threadIdx.x) / warp_lanes;
    if (row >= head.rows) return;
    const float logit = head.targets[row] < 0 ? 1e30f : head.logit(row, head.targets[row]);
    if (lane_index() == 0) head.losses[row] = logit;
}

template <bool Stores>
struct Exponentials : Epilogue {
    static constexpr int store_slots = 4;
    CUtensorMap out;
    Head head;
    float* partial_sums;  // [tiles across, rows]

    __device__ void start(auto& sums, Tile tile, auto&) const {
        float target_logits[2 * bands];
        tile.load_by_row(target_logits, head.losses, head.rows);
#pragma unroll
        for (int band = 0; band < bands; ++band) {
#pragma unroll
            for (int i = 0; i < cols / 2; ++i) sums[band][i] = -target_logits[2 * band + row_half(i)];
        }
    }

    __device__ void finish(auto& sums, Tile tile, auto& patches) const {
        int targets[2 * bands];
        tile.load_by_row(targets, head.targets, head.rows);
#pragma unroll
        for (int band = 0; band < bands; ++band) {
            const int target[2] = {targets[2 * band] - tile.col, targets[2 * band + 1] - tile.col};
            if (unsigned(target[0]) < cols || unsigned(target[1]) < cols || tile.col + cols > head.vocab) {
#pragma unroll
                for (int i = 0; i < cols / 2; ++i) {
                    const int col = fragment_col(i) + thread_col();
                    if (col == target[row_half(i)] || col >= head.vocab - tile.col) sums[band][i] = -INFINITY;
                }
            }

            float others[2] = {};
#pragma unroll
            for (int nth = 0; nth < cols / 2 / patch_values; ++nth) {
                float* const values = sums[band] + nth * patch_values;
#pragma unroll
                for (int i = 0; i < patch_values; ++i) {
                    pin(values[i]);  // else all patches are computed before the first is stored
                    values[i] = fast_exp2(values[i] * log2_e);
                    others[row_half(i)] += values[i];
                }
                uint32_t pairs[patch_pairs];
                pack_pairs(pairs, values);
                if (Stores) patches.store(out, tile.patch(band, nth), pairs);
            }
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                const int own_row = tile.thread_row(band, h);
                others[h] = row_sum(others[h]);
                if (thread_col() == 0 && own_row < head.rows)
                    partial_sums[tile.col / cols * head.rows + own_row] = others[h];
            }
        }
    }
};

// Each lane has a row, and each warp some of its partial sums.
__global__ void __launch_bounds__(block_warps* warp_lanes)
    finish_kernel(const Head head, const float* partial_sums, int tiles_across) {
    await_earlier_kernels();
    __shared__ float by_warp[block_warps][warp_lanes];
    const int first_row = blockIdx.x * warp_lanes, row = first_row + lane_index(),
              warp = threadIdx.x / warp_lanes;
    float others = 0;
    for (int tile = warp; tile < tiles_across && row < head.rows; tile += block_warps) {
        others += partial_sums[tile * head.rows + row];
    }
    by_warp[warp][lane_index()] = others;
    __syncthreads();
    others = 0;
    for (const auto& part : by_warp) others += part[lane_index()];

    // Past a loss of 60 the exponentials near overflow and their scale nears underflow. Such a row, which a
    // working model almost never has, is done again the plain way.
    const bool out_of_range = others > 1e26f;
    if (warp == 0 && row < head.rows && !out_of_range) head.finish(row, log1pf(others), 1, others);
    for (unsigned lanes = __ballot_sync(~0u, out_of_range); lanes; lanes &= lanes - 1) {
        const int again = first_row + __ffs(lanes) - 1;
        for (int token = warp; token < head.vocab; token += block_warps) {
            const float logit = head.logit(again, token);
            if (lane_index() == 0) head.dlogits[again][token] = BF16(logit);
        }
        __syncthreads();
        head.softmax(again);
    }
}

void launch_fused(const Queue& queue, const LogitsLoss& op) {
    const int tiles_across = ceil_div(op.weight.rows, Epilogue::cols);
    float* const partial_sums = static_cast<float*>(queue.workspace);
    in_lots(op, tiles_across * sizeof(float), [&](const LogitsLoss& part) {
        const int64_t rows = part.x.rows;
        const Head head(part);
        launch_overlapped(target_logits_kernel, ceil_div(rows * warp_lanes, block_threads), block_threads, 0,
                          queue, head);
        const auto multiply = [&](const auto& epilogue) {
            launch_matmul<Bf16Inputs<Depth::across, Depth::across>>(queue, part.x, op.weight, epilogue);
        };
        const CUtensorMap out = map_boxes(part.dlogits, warp_rows);
        op.row_scales ? multiply(Exponentials<true>{{}, out, head, partial_sums})
                      : multiply(Exponentials<false>{{}, out, head, partial_sums});
        launch_overlapped(finish_kernel, ceil_div(rows, warp_lanes), block_warps * warp_lanes, 0, queue, head,
                          partial_sums, tiles_across);
    });
}

void launch_plain(const Queue& queue, const LogitsLoss& op) {
    queue.cublas->multiply(queue.stream, op.x, transposed(op.weight), op.dlogits);
    launch_kernel(softmax_kernel, op.x.rows, block_warps * warp_lanes, 0, queue, Head(op));
}

}  // namespace

void launch(const Queue& queue, const LogitsLoss& op) {
    if (op.x.rows == 0) return;
    require_packs(op.x, op.weight, op.dlogits);
    if (is_fp8(op.x.type)) return launch_fp8(queue, op);
    queue.hopper ? launch_fused(queue, op) : launch_plain(queue, op);
}
