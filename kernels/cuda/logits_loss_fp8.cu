// The loss head's first matmul and its cross-entropy, in FP8.
//
// Eight bits lack the range to take every exponential from the target's logit, as BF16 does. On Hopper the
// epilogue takes them from the greatest in their row of the tile, and stores them as E4M3. One pass over
// these bytes then puts a row's tiles on one footing, as E5M2. The loss comes from sums that were never
// rounded.
#include "kernels/cuda/fused_matmul.cuh"
#include "kernels/cuda/logits_loss.cuh"

using namespace fused;

namespace {

[[maybe_unused]] constexpr float stored_top = 8;  // a tile's greatest exponential is stored as 2^8

// Of one row of one tile, without the target: its exponentials are 2^(logit log2(e) - offset).
struct alignas(8) Part {
    float offset, sum;
};

struct Head {
    ByteRows dlogits;
    const int32_t* targets;
    float *losses, *row_scales;
    int vocab;
    float scale;

    explicit Head(const LogitsLoss& op)
        : dlogits(op.dlogits),
          targets(op.targets.as<int32_t>()),
          losses(op.losses.as<float>()),
          row_scales(op.row_scales.as<float>()),
          vocab(op.vocab),
          scale(op.scale) {}

    __device__ unsigned char* row(int index) const { return dlogits.data + index * dlogits.stride; }
};

struct Exponentials : Epilogue {
    static constexpr int run = 16;
    Head head;
    Part* parts;  // [tiles across, rows]

    struct Carried : Epilogue::Carried {
        int targets[2 * bands];
        using Epilogue::Carried::Carried;
    };

    __device__ void start(auto& sums, Tile tile, Carried& carried) const {
#pragma unroll
        for (int line = 0; line < 2 * bands; ++line)
            carried.targets[line] =
                head.targets[min(tile.thread_row(line / 2, line % 2), head.dlogits.rows - 1)];
        clear(sums);
    }

    __device__ void finish(auto& sums, Tile tile, Carried& carried) const {
        constexpr int runs = cols / (4 * run);
        const float to_base_2 = tile.unscale * log2_e;
#pragma unroll
        for (int band = 0; band < bands; ++band) {
            set_aside(sums[band], tile, band, carried.targets + 2 * band);
            float tops[4] = {-1e30f, -1e30f, -1e30f, -1e30f};
#pragma unroll
            for (int i = 0; i < cols / 2; ++i) tops[i % 4] = fmaxf(tops[i % 4], sums[band][i]);
            Part part[2] = {{row_max(fmaxf(tops[0], tops[1])) * to_base_2 - stored_top},
                            {row_max(fmaxf(tops[2], tops[3])) * to_base_2 - stored_top}};
#pragma unroll
            for (int line = 0; line < 2 * runs; ++line) {
                const int nth = line / 2, half = line % 2;
                Bytes<run> bytes;
#pragma unroll
                for (int word = 0; word < run / 4; ++word) {
                    float y[4];
#pragma unroll
                    for (int i = 0; i < 4; ++i) {
                        const float logit = sums[band][run_element<run>(nth, half, 4 * word + i)];
                        y[i] = fast_exp2(logit * to_base_2 - part[half].offset);
                    }
                    part[half].sum += (y[0] + y[1]) + (y[2] + y[3]);
                    bytes.words[word] = pack_fp8<Type::e4m3>(y[0], y[1], y[2], y[3]);
                }
                head.dlogits.store(bytes, tile, tile.thread_row(band, half), nth);
            }
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int row = tile.thread_row(band, half);
                part[half].sum = row_sum(part[half].sum);
                if (thread_col() == 0 && row < head.dlogits.rows)
                    parts[tile.col / cols * head.dlogits.rows + row] = part[half];
            }
        }
    }

    // Hides the padding and the targets, whose logits wait in `losses`. Most tiles have neither.
    __device__ void set_aside(auto& logits, Tile tile, int band, const int* targets) const {
        const int first = tile.col + run_start<run>();
        if (tile.col + cols > head.vocab) {
#pragma unroll
            for (int i = 0; i < cols / 2; ++i)
                logits[i] = run_col<run>(i) < head.vocab - first ? logits[i] : -INFINITY;
        }
#pragma unroll
        for (int line = 0; line < cols / (2 * run); ++line) {
            const int nth = line / 2, half = line % 2, row = tile.thread_row(band, half);
            const unsigned within = targets[half] - first - 4 * run * nth;
            if (within >= run || row >= head.dlogits.rows) continue;
            float own = 0;
#pragma unroll
            for (int i = 0; i < run; ++i) {
                float& logit = logits[run_element<run>(nth, half, i)];
                if (i == within) own = logit, logit = -INFINITY;
            }
            head.losses[row] = own * tile.unscale;
        }
    }
};

__device__ void mark_target(const Head& head, int row) {
    if (head.targets[row] >= 0)
        head.row(row)[head.targets[row]] = pack_fp8<Type::e5m2>(-fp8_target_gradient, 0, 0, 0);
}

// Four E4M3 values times a factor, as E5M2.
__device__ uint32_t rescaled(uint32_t word, __half2 factor) {
    return pack_fp8<Type::e5m2>(e4m3_halves(word, 0) * factor, e4m3_halves(word, 1) * factor);
}

// A block to a row. It goes from the last row to the first, since those may still be in the cache.
__global__ void __launch_bounds__(block_threads)
    finish_kernel(const Head head, const Part* parts, int tiles_across) {
    await_earlier_kernels();
    extern __shared__ float offsets[];
    const int row = gridDim.x - 1 - blockIdx.x;
    float top = -INFINITY, others = 0;
    for (int tile = threadIdx.x; tile < tiles_across; tile += block_threads) {
        const Part part = parts[tile * head.dlogits.rows + row];
        offsets[tile] = part.offset;
        const float higher = fmaxf(top, part.offset);
        others = others * fast_exp2(top - higher) + part.sum * fast_exp2(part.offset - higher);
        top = higher;
    }
    const float own_top = top;
    top = block_max(top);
    others *= fast_exp2(own_top - top);
    sum_over_x(others);

    const bool counts = head.targets[row] >= 0;
    const float factor = counts && others > 0 ? fp8_target_gradient / others : 0;
    constexpr int batch = 4, piece = sizeof(uint4);
    uint4* const pieces = reinterpret_cast<uint4*>(head.row(row));
    const int count = head.dlogits.cols / piece;
    for (int first = threadIdx.x; first < count; first += batch * block_threads) {
        uint4 words[batch];
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            if (first + i * block_threads < count) words[i] = pieces[first + i * block_threads];
        }
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            const unsigned at = first + i * block_threads;
            if (at >= count) break;
            const __half2 own =
                __float2half2_rn(factor * fast_exp2(offsets[at / (Epilogue::cols / piece)] - top));
            pieces[at] = {rescaled(words[i].x, own), rescaled(words[i].y, own), rescaled(words[i].z, own),
                          rescaled(words[i].w, own)};
        }
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    mark_target(head, row);
    const float odds_against = (top + log2f(others)) / log2_e - head.losses[row];  // their logarithm
    head.losses[row] = counts ? fmaxf(odds_against, 0) + log1pf(expf(-fabsf(odds_against))) : 0;
    head.row_scales[row] = counts ? head.scale / fp8_target_gradient / (1 + expf(-odds_against)) : 0;
}

// From the BF16 gradients of a plain softmax. A block to a row.
__global__ void __launch_bounds__(block_threads) round_kernel(const Head head, Rows<BF16> gradients) {
    const int row = blockIdx.x, target = head.targets[row];
    const float others = target < 0 ? 0 : -float(gradients[row][target]);
    const float factor = others > 1e-30f ? fp8_target_gradient / others : 0;
    for (int col = threadIdx.x * pack_size; col < head.dlogits.cols; col += block_threads * pack_size) {
        const Packed x = load(gradients[row] + col);
        const auto word = [&](int i) {
            return pack_fp8<Type::e5m2>(x[i] * factor, x[i + 1] * factor, x[i + 2] * factor,
                                        x[i + 3] * factor);
        };
        *reinterpret_cast<uint2*>(head.row(row) + col) = {word(0), word(4)};
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    mark_target(head, row);
    head.row_scales[row] *= others / fp8_target_gradient;
}

}  // namespace

void launch_fp8(const Queue& queue, const LogitsLoss& op) {
    const int64_t cols = op.weight.rows;
    if (queue.hopper && cols % (4 * Exponentials::run) == 0) {
        const int tiles_across = ceil_div(cols, Epilogue::cols);
        Part* const parts = static_cast<Part*>(queue.workspace);
        return in_lots(op, tiles_across * sizeof(Part), [&](const LogitsLoss& lot) {
            launch_matmul<Fp8Forward>(queue, lot.x, op.weight, Exponentials{{}, Head(lot), parts});
            launch_overlapped(finish_kernel, lot.x.rows, block_threads, tiles_across * sizeof(float), queue,
                              Head(lot), parts, tiles_across);
        });
    }
    in_lots(op, cols * sizeof(BF16), [&](const LogitsLoss& lot) {
        LogitsLoss wide = lot;
        wide.dlogits = {queue.workspace, Type::bf16, lot.x.rows, cols};
        launch_plain(queue, wide);
        launch_kernel(round_kernel, lot.x.rows, block_threads, 0, queue, Head(lot), wide.dlogits);
    });
}
