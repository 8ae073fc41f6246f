// The least that each op must compute or move, for estimates of its time.
#pragma once

#include "kernels/ops.h"

// An op is bound by the tensor cores or by memory, so only one of the two is counted.
struct Work {
    double flops = 0, bytes = 0;
};

template <class... Tensors>
Work moving(const Tensors&... tensors) {
    return {.bytes = double((tensors.bytes() + ...))};
}

inline Work work_of(const Matmul& op) {
    return {2.0 * double(op.a.rows() * op.b.cols()) * double(op.a.cols())};
}
inline Work work_of(const RotatedMatmul& op) { return work_of(op.projection); }
inline Work work_of(const LogitsLoss& op) { return {2.0 * double(op.x.rows) * double(op.weight.size())}; }
inline Work work_of(const Attention& op) { return {2.0 * double(op.q.size()) * double(op.length)}; }
inline Work work_of(const AttentionBackward& op) { return {2.5 * work_of(op.forward).flops}; }
inline Work work_of(const ProjectedAttentionBackward& op) {
    return {work_of(op.projection).flops + work_of(op.attention).flops};
}
inline Work work_of(const Norm& op) { return moving(op.x, op.out, op.out.twin()); }
inline Work work_of(const NormBackward& op) {
    return moving(op.x, op.dout, op.dresidual, op.dx, op.dx_fp8, op.dx_fp8.twin());
}
inline Work work_of(const Rotary& op) { return moving(op.x, op.out); }
inline Work work_of(const RotaryBackward& op) {
    return moving(op.dx, op.dx, op.dquery_gain ? op.dx : Tensor{});
}
inline Work work_of(const Embed& op) { return moving(op.out, op.out); }
inline Work work_of(const EmbedBackward& op) { return moving(op.dout); }
inline Work work_of(const CopyRows& op) {
    const Tensor& listed = op.to_rows ? op.from : op.to;  // the side that has only the rows that move
    return {.bytes =
                double(listed.size() * (size_of(op.from.type) + size_of(op.to.type)) + op.to.twin().bytes())};
}
inline Work work_of(const Zero& op) { return moving(op.out); }
inline Work work_of(const Sum& op) { return moving(op.x); }
inline Work work_of(const AdamW& op) {
    return moving(op.gradients, op.master, op.master, op.mean, op.mean, op.variance, op.variance, op.weights);
}
inline Work work_of(const StackedMatmul& op) {
    return {2.0 * double(op.a.values.size()) * double(op.out.cols)};
}
inline Work work_of(const Momentum& op) {
    return {.bytes = double(op.directions.size() * 3 * size_of(Type::f32) + op.directions.bytes())};
}
inline Work work_of(const Descend& op) {
    return {.bytes = double(op.directions.size() * 2 * size_of(Type::f32) + 2 * op.directions.bytes())};
}

// The rest take no time worth counting, or the same in every plan.
template <class Other>
Work work_of(const Other&) {
    return {};
}
