// The next step's FP8 scales.
#include "kernels/rescale.h"

#include "kernels/cpu/workspace.h"

namespace cpu {

void run(Workspace& /*workspace*/, const Rescale& op) {
    const Rescaler rescaler(op);
    float& squared_norm = *op.squared_norm.as<float>();
    bool misfit = false;
    for (int64_t i = 0; i < rescaler.count; ++i) misfit |= rescaler.advance(i, std::isfinite(squared_norm));
    *op.misfit.as<int32_t>() = misfit;
    if (misfit) squared_norm = INFINITY;
}

}  // namespace cpu
