// The gradient's norm and AdamW. This is also the optimizer of a GPU run with --offload, where it passes over
// billions of parameters and is bound by memory bandwidth.
#include <cfloat>

#include "kernels/cpu/workspace.h"

namespace cpu {
namespace {

// The moments of a row that gets no gradient would decay into subnormal numbers and stay there, where
// arithmetic on some processors is many times slower.
float flushed(float moment) { return std::abs(moment) < FLT_MIN ? 0 : moment; }

template <class Weight>
void adamw(const AdamW& op, float gradient_scale) {
    const auto updates = double(op.updates + 1);
    const auto correction1 = float(1 / (1 - std::pow(op.settings.beta1, updates)));
    const auto correction2 = float(1 / (1 - std::pow(op.settings.beta2, updates)));
    const float* gradients = op.gradients.as<float>();
    float *master = op.master.as<float>(), *mean = op.mean.as<float>(), *variance = op.variance.as<float>();
    Weight* weights = op.weights.as<Weight>();

    const auto update = [=, settings = op.settings](int64_t i) {
        float weight = master[i], new_mean = mean[i], new_variance = variance[i];
        adamw_update(settings, correction1, correction2, gradient_scale * gradients[i], weight, new_mean,
                     new_variance);
        mean[i] = flushed(new_mean);
        variance[i] = flushed(new_variance);
        return master[i] = weight;
    };
    parallel_chunks(op.master.size(), 2 * chunk_elements, [=](int64_t first, int64_t end) {
        if (weights) {
#pragma GCC ivdep
            for (int64_t i = first; i < end; ++i) weights[i] = Weight(update(i));
        } else {
#pragma GCC ivdep
            for (int64_t i = first; i < end; ++i) update(i);
        }
    });
}

}  // namespace

void run(Workspace& workspace, const Sum& op) {
    const float* x = op.x.as<float>();
    const Matrix parts = workspace.scratch(1, ceil_div(op.x.size(), chunk_elements));
    parallel_chunks(op.x.size(), chunk_elements, [&](int64_t first, int64_t end) {
        const float* part = x + first;
        parts[0][first / chunk_elements] =
            float(op.squares ? sum_of(end - first, [=](int64_t i) { return double(part[i]) * part[i]; })
                             : sum_of(end - first, [=](int64_t i) { return double(part[i]); }));
    });
    float& total = *op.total.as<float>();
    total = float(total + sum_of(parts.cols, [&](int64_t i) { return double(parts[0][i]); }));
}

void run(const AdamW& op) {
    const float norm = std::sqrt(*op.squared_norm.as<float>());
    if (!std::isfinite(norm)) return;
    const float scale = clip_scale(norm, op.clip);
    op.weights.type == Type::bf16 ? adamw<BF16>(op, scale) : adamw<float>(op, scale);
}

}  // namespace cpu
