// What the loss head's kernels for BF16 and for FP8 share.
#pragma once

#include "kernels/cuda/vectors.cuh"

void launch_fp8(const Queue& queue, const LogitsLoss& op);

// Calls `work` on as many of the op's rows at a time as the workspace has room for.
template <class Work>
void in_lots(const LogitsLoss& op, int64_t bytes_per_row, const Work& work) {
    const int64_t most_rows = Queue::workspace_bytes / bytes_per_row;
    for (int64_t first = 0; first < op.x.rows; first += most_rows) {
        const int64_t rows = std::min(most_rows, op.x.rows - first);
        work({op.x.row_range(first, rows), op.weight, op.targets.col_range(first, rows), op.vocab, op.scale,
              op.losses.col_range(first, rows), op.dlogits.row_range(first, rows),
              op.row_scales.col_range(first, rows)});
    }
}

// The whole block calls, once.
__device__ inline float block_max(float value) {
    __shared__ float by_warp[warp_lanes];
    for (int distance = warp_lanes / 2; distance > 0; distance /= 2) {
        value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
    }
    if (lane_index() == 0) by_warp[threadIdx.x / warp_lanes] = value;
    __syncthreads();
    for (int warp = 0; warp < blockDim.x / warp_lanes; ++warp) value = fmaxf(value, by_warp[warp]);
    return value;
}
