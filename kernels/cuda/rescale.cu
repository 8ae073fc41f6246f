// The next step's FP8 scales. There are a few hundred, so one block does them all.
#include "kernels/cuda/device.cuh"
#include "kernels/rescale.h"

namespace {

__global__ void rescale_kernel(Rescaler rescaler, float* squared_norm, int32_t* any_misfit) {
    const bool finite = isfinite(*squared_norm);
    bool misfit = false;
    for (int64_t i = threadIdx.x; i < rescaler.count; i += blockDim.x) misfit |= rescaler.advance(i, finite);
    misfit = __syncthreads_or(misfit);
    if (threadIdx.x > 0) return;
    *any_misfit = misfit;
    if (misfit) *squared_norm = INFINITY;
}

}  // namespace

void launch(const Queue& queue, const Rescale& op) {
    launch_kernel(rescale_kernel, 1, 1024, 0, queue, Rescaler(op), op.squared_norm.as<float>(),
                  op.misfit.as<int32_t>());
}
