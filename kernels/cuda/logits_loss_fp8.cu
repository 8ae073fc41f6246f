// The loss head's first matmul and its cross-entropy, in FP8.
//
// Eight bits lack the range to take every exponential from the target's logit, as BF16 does. On Hopper the
// epilogue takes them from the greatest in their row of the tile, and stores them as E4M3. One pass over
// these bytes then puts a row's tiles on one footing, as E5M2. The loss comes from sums that were never
// rounded.
#include "kernels/cuda/cublas.cuh"
#include "kernels/cuda/fused_matmul.cuh"
#include "kernels/cuda/logits_loss.cuh"

using namespace fused;

namespace {

[[maybe_unused]] constexpr float stored_top = 8;  // a tile's greatest exponential is stored as 2^8

// Of some columns of a row, without the target: their exponentials are 2^(logit log2(e) - offset).
struct alignas(8) Part {
    float offset = -1e30f, sum = 0;

    __device__ void add(Part other) {
        const float higher = fmaxf(offset, other.offset);
        *this = {higher, sum * fast_exp2(offset - higher) + other.sum * fast_exp2(other.offset - higher)};
    }

    // The whole block calls, once.
    __device__ Part over_block() const {
        Part all{block_max(offset)};
        all.sum = sum * fast_exp2(offset - all.offset);
        sum_over_x(all.sum);
        return all;
    }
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

    // What a row's exponentials are multiplied by, so that they sum to its target's entry.
    __device__ float factor(int index, Part others) const {
        return targets[index] >= 0 && others.sum > 0 ? fp8_target_gradient / others.sum : 0;
    }

    // The whole block calls, once it has stored the row.
    __device__ void finish(int index, Part others, float target_logit) const {
        __syncthreads();
        if (threadIdx.x != 0) return;
        const bool counts = targets[index] >= 0;
        if (counts) row(index)[targets[index]] = pack_fp8<Type::e5m2>(-fp8_target_gradient, 0, 0, 0);
        const float odds_against =
            (others.offset + log2f(others.sum)) / log2_e - target_logit;  // their logarithm
        losses[index] = counts ? fmaxf(odds_against, 0) + log1pf(expf(-fabsf(odds_against))) : 0;
        row_scales[index] = counts ? scale / fp8_target_gradient / (1 + expf(-odds_against)) : 0;
    }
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
        tile.load_by_row(carried.targets, head.targets, head.dlogits.rows);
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
    Part own;
    for (int tile = threadIdx.x; tile < tiles_across; tile += block_threads) {
        const Part part = parts[tile * head.dlogits.rows + row];
        offsets[tile] = part.offset;
        own.add(part);
    }
    const Part others = own.over_block();
    const float factor = head.factor(row, others);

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
            const __half2 by =
                __float2half2_rn(factor * fast_exp2(offsets[at / (Epilogue::cols / piece)] - others.offset));
            pieces[at] = {rescaled(words[i].x, by), rescaled(words[i].y, by), rescaled(words[i].z, by),
                          rescaled(words[i].w, by)};
        }
    }
    head.finish(row, others, head.losses[row]);
}

// For other cards, from BF16 logits. A block to a row.
constexpr int softmax_threads = 512;
__global__ void __launch_bounds__(softmax_threads) softmax_kernel(const Head head, Rows<BF16> logits) {
    const int row = blockIdx.x, target = head.targets[row];
    const auto for_each_pack = [&](const auto& body) {
#pragma unroll 4
        for (int col = threadIdx.x * pack_size; col < head.dlogits.cols; col += softmax_threads * pack_size) {
            Floats x = load(logits[row] + col);
            if (unsigned(target - col) < pack_size || col + pack_size > head.vocab) {
#pragma unroll
                for (int i = 0; i < pack_size; ++i)
                    x[i] = col + i == target || col + i >= head.vocab ? -INFINITY : x[i];
            }
            body(x, col);
        }
    };

    Part own;
    for_each_pack([&](const Floats& x, int) {
        Part pack;
#pragma unroll
        for (const float logit : x.values) pack.offset = fmaxf(pack.offset, logit * log2_e);
#pragma unroll
        for (const float logit : x.values) pack.sum += fast_exp2(logit * log2_e - pack.offset);
        own.add(pack);
    });
    const Part others = own.over_block();
    const float factor = head.factor(row, others);
    for_each_pack([&](Floats x, int col) {
#pragma unroll
        for (float& logit : x.values) logit = factor * fast_exp2(logit * log2_e - others.offset);
        *reinterpret_cast<uint2*>(head.row(row) + col) = {pack_fp8<Type::e5m2>(x[0], x[1], x[2], x[3]),
                                                          pack_fp8<Type::e5m2>(x[4], x[5], x[6], x[7])};
    });
    head.finish(row, others, float(logits[row][max(target, 0)]));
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
        const Tensor logits{queue.workspace, Type::bf16, lot.x.rows, cols};
        queue.cublas->multiply(queue.stream, lot.x, transposed(op.weight), logits);
        launch_kernel(softmax_kernel, lot.x.rows, softmax_threads, 0, queue, Head(lot), logits);
    });
}
