// Chooses each attention pass's engine and tile shape. Heads narrower than 64 or 128 are padded with zeros.
#include "kernels/cuda/attention.cuh"

#include <algorithm>

#include "kernels/cuda/attention_hopper.cuh"
#include "kernels/cuda/attention_portable.cuh"

using namespace attention;

using Launcher = void (*)(const Queue&, const Problem&, const Matrices&);

// One pass's kernels, for heads of up to 64 and up to 128.
struct Launchers {
    Launcher hopper[2], portable[2];

    void operator()(const Queue& queue, const Problem& p, const Matrices& matrices) const {
        (queue.hopper ? hopper : portable)[p.head_size > 64](queue, p, matrices);
    }
};

// The numbers are the head size, Hopper's warpgroups, and the tokens in a step. Where registers allow the
// choice, more warpgroups beat longer steps.
constexpr Launchers forward_pass{{launch_hopper<Forward, 64, 4, 64>, launch_hopper<Forward, 128, 3, 64>},
                                 {launch_portable<Forward, 64, 64>, launch_portable<Forward, 128, 64>}};
constexpr Launchers query_pass{
    {launch_hopper<QueryGradient, 64, 3, 64>, launch_hopper<QueryGradient, 128, 2, 64>},
    {launch_portable<QueryGradient, 64, 64>, launch_portable<QueryGradient, 128, 32>}};
constexpr Launchers key_value_pass{
    {launch_hopper<KeyValueGradient, 64, 2, 128>, launch_hopper<KeyValueGradient, 128, 2, 64>},
    {launch_portable<KeyValueGradient, 64, 64>, launch_portable<KeyValueGradient, 128, 32>}};

constexpr Launcher single_pass = launch_hopper<AllGradients, 64, 2, 64>;

// One warp for 16 rows of a head. The last rows come first: they are the likeliest to be in the cache, and
// the first rows will be the first to be needed again.
static __global__ void __launch_bounds__(block_threads) deltas_kernel(const __grid_constant__ Problem p) {
    await_earlier_kernels();
    const unsigned warp = (gridDim.x - 1 - blockIdx.x) * (block_threads / warp_lanes) + warp_index();
    const unsigned strip = warp / p.heads, strips = p.padded_length / warp_rows;
    float deltas[2];
    take_deltas<piece_cols>(p, {int(strip / strips), int(warp % p.heads), int(strip % strips * warp_rows)},
                            deltas);
}

static Problem describe_problem(const Attention& op) {
    require(op.head_size % 8 == 0 && op.head_size <= 128, "internal error: attention cannot take heads of ",
            op.head_size);
    return {.sequences = int(op.q.rows / op.length),
            .heads = int(op.q.cols / op.head_size),
            .group = int(op.q.cols / op.k.cols),
            .length = int(op.length),
            .padded_length = int(op.log_sums.cols),
            .head_size = int(op.head_size),
            .scale = 1 / sqrtf(op.head_size),
            .documents = reinterpret_cast<const int2*>(op.documents.as<int32_t>()),
            .log_sums = op.log_sums.as<float>()};
}

// The elements of one head, as the kernels pad it.
static int64_t head_elements(const Problem& p) { return p.padded_length * round_up(p.head_size, panel_cols); }

// As many resident heads as keep their two streamed matrices, of `streamed_heads` each, well within Hopper's
// cache, but enough to fill the card. Other cards may have a tenth of that cache.
static int wave_of(const Queue& queue, const Problem& p, int streamed_heads) {
    if (!queue.hopper) return 1;
    constexpr int64_t wave_bytes = 16 << 20, typical_block_rows = 128;
    const int64_t cached = wave_bytes / (2 * streamed_heads * head_elements(p) * sizeof(BF16));
    return std::max<int64_t>({1, cached, queue.multiprocessors * typical_block_rows / p.padded_length});
}

static Problem with_gradients(Problem p, std::initializer_list<Tensor> gradients) {
    int nth = 0;
    for (const Tensor& gradient : gradients)
        (is_fp8(gradient.type) ? p.fp8_outputs : p.outputs)[nth++] = gradient;
    return p;
}

void launch(const Queue& queue, const Attention& op) {
    Problem p = describe_problem(op);
    p.outputs[0] = op.out, p.fp8_outputs[0] = op.out_fp8;
    p.wave = wave_of(queue, p, 1);
    forward_pass(queue, p, {{op.q}, {op.k, op.v}});
}

static Problem describe_backward(const Queue& queue, const AttentionBackward& op) {
    Problem p = describe_problem(op.forward);
    p.deltas = op.deltas.as<float>(), p.out = op.forward.out, p.dout = op.dout;
    p.wave = wave_of(queue, p, p.group);
    static_assert(Queue::workspace_bytes / piece_bytes < Queue::counter_count);
    const int slots = Queue::workspace_bytes / (p.group * head_elements(p) * sizeof(float));
    p.sums = {static_cast<float*>(queue.workspace), queue.counters + 1, slots};
    return p;
}

static Matrices by_keys(const AttentionBackward& op) {
    return {{op.forward.k, op.forward.v}, {op.forward.q, op.dout}};
}

// One pass is the faster only where the workspace holds the sums of two waves, and of many heads.
bool suits_single_pass(const Queue& queue, const AttentionBackward& op) {
    const Problem p = describe_backward(queue, op);
    return queue.hopper && p.head_size <= piece_cols && p.sums.slots >= std::max(2 * p.wave, 32);
}

void launch_single_pass(const Queue& queue, const AttentionBackward& op) {
    single_pass(queue, with_gradients(describe_backward(queue, op), {op.dk, op.dv, op.dq}), by_keys(op));
}

void launch(const Queue& queue, const AttentionBackward& op) {
    const Problem p = describe_backward(queue, op);
    if (suits_single_pass(queue, op)) {
        constexpr int block_rows = block_threads / warp_lanes * warp_rows;
        launch_overlapped(deltas_kernel, p.sequences * p.heads * (p.padded_length / block_rows),
                          block_threads, 0, queue, p);
        return launch_single_pass(queue, op);
    }
    Problem queries = with_gradients(p, {op.dq});
    queries.wave = wave_of(queue, p, 1);
    query_pass(queue, queries, {{op.forward.q, op.dout}, {op.forward.k, op.forward.v}});
    key_value_pass(queue, with_gradients(p, {op.dk, op.dv}), by_keys(op));
}
