// Chooses each attention pass's engine and tile shape. Heads narrower than 64 or 128 are padded with zeros.
#include "kernels/cuda/attention_hopper.cuh"
#include "kernels/cuda/attention_portable.cuh"

using namespace attention;

using Launcher = void (*)(const Queue&, const Problem&, const Matrices&);

// One pass's kernels, for heads of up to 64 and up to 128.
struct Launchers {
    Launcher hopper[2], portable[2];

    void operator()(const Queue& queue, Problem p, Matrices matrices) const {
        for (int i = 0; i < 2; ++i) {
            if (is_fp8(matrices.outputs[i].type)) std::swap(matrices.outputs[i], p.fp8_outputs[i]);
        }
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

void launch(const Queue& queue, const Attention& op) {
    Problem p = describe_problem(op);
    p.fp8_outputs[0] = op.out_fp8;
    forward_pass(queue, p, {{op.q}, {op.k, op.v}, {op.out}});
}

void launch(const Queue& queue, const AttentionBackward& op) {
    const Attention& forward = op.forward;
    Problem p = describe_problem(forward);
    p.deltas = op.deltas.as<float>(), p.out = forward.out, p.dout = op.dout;
    query_pass(queue, p, {{forward.q, op.dout}, {forward.k, forward.v}, {op.dq}});
    key_value_pass(queue, p, {{forward.k, forward.v}, {forward.q, op.dout}, {op.dk, op.dv}});
}
