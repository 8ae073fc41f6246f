// Attention of single tokens over the key/value cache.
//
// A few lanes along x share a key, and y counts keys. A long cache is split among blocks too. The grid
// depends only on the cache's capacity, so one captured launch serves every position.
#include <algorithm>
#include <bit>
#include <cfloat>

#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/vectors.cuh"

namespace {

constexpr int largest_head = 128;
constexpr int keys_in_flight = 4;  // for each thread
constexpr int fewest_lanes = 8, most_groups = block_threads / fewest_lanes;

// Attention over some of the keys: the sums of 2^(score - peak), alone and times the values.
struct alignas(16) Partial {
    float values[largest_head];
    float peak, weight;
};

struct Merged {
    float value, peak, weight;
};

__device__ Merged merge(const Partial* partials, int count, int element) {
    Merged all{0, -FLT_MAX, 0};
#pragma unroll 8
    for (int i = 0; i < count; ++i) all.peak = fmaxf(all.peak, partials[i].peak);
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
        const float factor = exp2f(partials[i].peak - all.peak);
        all.value += factor * partials[i].values[element];
        all.weight += factor * partials[i].weight;
    }
    return all;
}

// The grid is [rows * heads, splits].
__global__ void __launch_bounds__(block_threads)
    cached_attention_kernel(Rows<BF16> queries, Rows<BF16> keys, Rows<BF16> values, const int32_t* positions,
                            int heads, int heads_per_key, int head_size, float score_scale, Rows<BF16> out,
                            Partial* block_partials, unsigned* arrivals) {
    const int row = blockIdx.x / heads, head = blockIdx.x % heads, offset = threadIdx.x * pack_size;
    const bool in_head = offset < head_size;
    await_earlier_kernels();
    const Packed query = in_head ? load(queries[row] + head * head_size + offset) : Packed{};

    // Merging between blocks costs about as much as two rounds, so shorter caches are not split.
    const int length = positions[row] + 1, round_keys = keys_in_flight * blockDim.y;
    const int splits = min(int(gridDim.y), ceil_div(length, 2 * round_keys));
    if (blockIdx.y >= splits) return;

    const int col = head / heads_per_key * head_size + offset;
    float peak = -FLT_MAX, weight = 0;
    Floats sum{};
    for (int first = blockIdx.y * round_keys; first < length; first += splits * round_keys) {
        const auto token = [&](int j) { return first + j * int(blockDim.y) + int(threadIdx.y); };
        Packed key[keys_in_flight] = {}, value[keys_in_flight] = {};
#pragma unroll
        for (int j = 0; j < keys_in_flight; ++j) {
            if (!in_head || token(j) >= length) continue;
            key[j] = load(keys[token(j)] + col);
            value[j] = load(values[token(j)] + col);
        }
#pragma unroll
        for (int j = 0; j < keys_in_flight; ++j) {
            float dot = 0;
#pragma unroll
            for (int i = 0; i < pack_size; ++i) dot += query[i] * key[j][i];
            dot = warp_sum(dot, blockDim.x);
            const float score = token(j) < length ? dot * score_scale : -INFINITY;
            const float new_peak = fmaxf(peak, score);
            const float fade = exp2f(peak - new_peak), share = exp2f(score - new_peak);
            peak = new_peak;
            weight = weight * fade + share;
#pragma unroll
            for (int i = 0; i < pack_size; ++i) sum[i] = sum[i] * fade + share * value[j][i];
        }
    }

    __shared__ Partial groups[most_groups];
    store(groups[threadIdx.y].values + offset, sum);
    if (threadIdx.x == 0) groups[threadIdx.y].peak = peak, groups[threadIdx.y].weight = weight;
    __syncthreads();

    // From here on, a thread stands for one element of the head.
    const int element = threadIdx.y * blockDim.x + threadIdx.x;
    Merged merged{};
    if (element < head_size) merged = merge(groups, blockDim.y, element);
    if (splits > 1) {  // the last block to arrive merges all, in their fixed order
        Partial* partials = block_partials + blockIdx.x * gridDim.y;
        if (element < head_size) partials[blockIdx.y].values[element] = merged.value;
        if (element == 0)
            partials[blockIdx.y].peak = merged.peak, partials[blockIdx.y].weight = merged.weight;
        __threadfence();
        __syncthreads();
        const bool last = element == 0 && atomicInc(&arrivals[blockIdx.x], splits - 1) == splits - 1;
        if (!__syncthreads_or(last)) return;
        __threadfence();
        if (element < head_size) merged = merge(partials, splits, element);
    }
    if (element < head_size) out[row][head * head_size + element] = BF16(merged.value / merged.weight);
}

}  // namespace

void launch(const Queue& queue, const CachedAttention& op) {
    if (op.q.rows == 0) return;
    require_packs(op.q, op.keys, op.values);
    require(op.head_size % pack_size == 0 && op.head_size <= largest_head,
            "the GPU needs a head size that is a multiple of ", pack_size, " up to ", largest_head, ", not ",
            op.head_size, "; use --device cpu");
    const int heads = op.q.cols / op.head_size;
    const int lanes = std::max<int>(fewest_lanes, std::bit_ceil(unsigned(op.head_size / pack_size)));
    const dim3 block(lanes, block_threads / lanes);
    const int splits = std::clamp<int64_t>(3 * queue.multiprocessors / (op.q.rows * heads), 1,
                                           ceil_div(op.keys.rows, 2 * keys_in_flight * block.y));
    launch_overlapped(cached_attention_kernel, dim3(op.q.rows * heads, splits), block, 0, queue, op.q,
                      op.keys, op.values, op.positions.as<int32_t>(), heads, op.q.cols / op.keys.cols,
                      op.head_size, float(M_LOG2E / std::sqrt(op.head_size)), op.out,
                      static_cast<Partial*>(queue.workspace), queue.counters);
}
