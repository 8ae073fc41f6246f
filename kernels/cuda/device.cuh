// What every kernel launcher needs, and the launchers themselves: one overload of `launch` for each op.
#pragma once

#include <cuda_runtime.h>

#include "kernels/ops.h"

inline void check(cudaError_t status, const char* doing) {
    require(status == cudaSuccess, "CUDA failed while ", doing, ": ", cudaGetErrorString(status));
}

class Cublas;

// Where a launch goes.
struct Queue {
    cudaStream_t stream;
    int multiprocessors;
    bool hopper;  // use the wgmma and TMA kernels
    Cublas* cublas;

    // Scratch for one op at a time, on the compute stream only.
    static constexpr int64_t workspace_bytes = 32 << 20;
    void* workspace;

    // Device words that are zero between launches: a kernel that counts in them leaves them zero again.
    static constexpr int counter_count = 4096;
    unsigned* counters;
};

template <class Kernel>
void allow_shared_bytes(Kernel kernel, int bytes) {
    if (bytes <= 32 << 10) return;  // a kernel gets 48 KiB unasked, its static arrays included
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "asking for shared memory");
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes, const Queue& queue,
                   const Arguments&... arguments) {
    allow_shared_bytes(kernel, shared_bytes);
    kernel<<<grid, block, shared_bytes, queue.stream>>>(arguments...);
    check(cudaGetLastError(), "launching a kernel");
}

void launch(const Queue& queue, const Matmul& op);
void launch(const Queue& queue, const LogitsLoss& op);
void launch(const Queue& queue, const Embed& op);
void launch(const Queue& queue, const EmbedBackward& op);
void launch(const Queue& queue, const Norm& op);
void launch(const Queue& queue, const NormBackward& op);
void launch(const Queue& queue, const Rotary& op);
void launch(const Queue& queue, const RotatedMatmul& op);
void launch(const Queue& queue, const RotaryBackward& op);
void launch(const Queue& queue, const Attention& op);
void launch(const Queue& queue, const AttentionBackward& op);
void launch(const Queue& queue, const ProjectedAttentionBackward& op);
void launch(const Queue& queue, const CachedAttention& op);
void launch(const Queue& queue, const CopyRows& op);
void launch(const Queue& queue, const Zero& op);
void launch(const Queue& queue, const Sum& op);
void launch(const Queue& queue, const Rescale& op);
void launch(const Queue& queue, const AdamW& op);
void launch(const Queue& queue, const Momentum& op);
void launch(const Queue& queue, const StackedMatmul& op);
void launch(const Queue& queue, const Descend& op);

// Runs the matmul on Hopper's fused kernel if that is the faster way, and says whether it did.
bool try_fused_matmul(const Queue& queue, const Matmul& op);
