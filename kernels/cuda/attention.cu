// Chooses each attention pass's engine and tile shape. Heads narrower than 64 or 128 are padded with zeros.
#include "kernels/cuda/attention_hopper.cuh"
#include "kernels/cuda/attention_portable.cuh"
#include "kernels/cuda/tune.cuh"

using namespace attention;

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
    const Matrices matrices{{op.q}, {op.k, op.v}, {op.out}};
    const bool narrow = op.head_size <= 64;
    if (!queue.hopper)
        return (narrow ? launch_portable<Forward, 64, 64> : launch_portable<Forward, 128, 64>)(queue, p,
                                                                                               matrices);
    using L = void (*)(const Queue&, const Problem&, const Matrices&);
    const L n[] = {launch_hopper<Forward, 64, 4, 64>, launch_hopper<Forward, 64, 3, 128>};
    const L w[] = {launch_hopper<Forward, 128, 3, 64>, launch_hopper<Forward, 128, 2, 128>};
    (narrow ? n : w)[tune("FWD")](queue, p, matrices);
}

void launch(const Queue& queue, const AttentionBackward& op) {
    const Attention& forward = op.forward;
    Problem p = describe_problem(forward);
    p.out = forward.out, p.dout = op.dout;
    p.deltas = op.deltas.as<float>();
    const bool narrow = forward.head_size <= 64;
    using L = void (*)(const Queue&, const Problem&, const Matrices&);

    const L qn[] = {launch_hopper<QueryGradient, 64, 3, 64>, launch_hopper<QueryGradient, 64, 2, 128>};
    const L qw[] = {launch_hopper<QueryGradient, 128, 2, 64>};
    if (tune("DQ") >= 0)
        (queue.hopper ? narrow ? qn[tune("DQ")] : qw[0]
         : narrow ? launch_portable<QueryGradient, 64, 64>
                      : launch_portable<QueryGradient, 128, 32>)(queue, p,
                                                             {{forward.q, op.dout},
                                                              {forward.k, forward.v},
                                                              {op.dq}});

    const L kn[] = {launch_hopper<KeyValueGradient, 64, 2, 128>, launch_hopper<KeyValueGradient, 64, 3, 64>};
    const L kw[] = {launch_hopper<KeyValueGradient, 128, 2, 64>};
    if (tune("DKV") >= 0)
        (queue.hopper ? narrow ? kn[tune("DKV")] : kw[0]
         : narrow ? launch_portable<KeyValueGradient, 64, 64>
                      : launch_portable<KeyValueGradient, 128, 32>)(queue, p,
                                                                {{forward.k, forward.v},
                                                                 {forward.q, op.dout},
                                                                 {op.dk, op.dv}});
}
