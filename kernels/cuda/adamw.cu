// Clipping and AdamW in one pass. The norm is read on the device, so the host need not wait for it.
#include "kernels/cuda/vectors.cuh"

namespace {

// 1 / (1 - beta^updates), without the cancellation that a beta near one invites.
__device__ float bias_correction(float beta, int updates) { return -1 / expm1f(updates * log1pf(beta - 1)); }

template <class Weight>
__global__ void adamw_kernel(AdamWSettings settings, int updates, const float* squared_norm, float clip,
                             const float* gradients, float* masters, float* means, float* variances,
                             Weight* weights, int64_t size) {
    const int64_t at = (int64_t(blockIdx.x) * block_threads + threadIdx.x) * pack_size, left = size - at;
    if (left <= 0) return;
    const Floats gradient = load(gradients + at, left);
    Floats master = load(masters + at, left), mean = load(means + at, left);
    Floats variance = load(variances + at, left);

    const float norm = sqrtf(*squared_norm);
    if (!isfinite(norm)) return;
    const float scale = clip_scale(norm, clip);
    const float correction1 = bias_correction(settings.beta1, updates + 1);
    const float correction2 = bias_correction(settings.beta2, updates + 1);
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
        adamw_update(settings, correction1, correction2, scale * gradient[i], master[i], mean[i],
                     variance[i]);
    }
    store(masters + at, master, left);
    store(means + at, mean, left);
    store(variances + at, variance, left);
    if (weights) store(weights + at, master, left);
}

template <class Weight>
void update(const Queue& queue, const AdamW& op) {
    launch_kernel(adamw_kernel<Weight>, blocks_for_packs(1, op.master.size()), block_threads, 0, queue,
                  op.settings, int(op.updates), op.squared_norm.as<float>(), op.clip,
                  op.gradients.as<float>(), op.master.as<float>(), op.mean.as<float>(),
                  op.variance.as<float>(), op.weights.as<Weight>(), op.master.size());
}

}  // namespace

void launch(const Queue& queue, const AdamW& op) {
    if (op.master.size() == 0) return;
    op.weights.type == Type::bf16 ? update<BF16>(queue, op) : update<float>(queue, op);
}
