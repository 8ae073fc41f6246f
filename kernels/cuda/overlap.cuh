// Generation is a long chain of tiny kernels, whose time would mostly go to starting each and fetching its
// weights. In a captured graph on Hopper, a kernel does both while those before it still run.
#pragma once

#include "kernels/cuda/device.cuh"

// Until this returns, a kernel from `launch_overlapped` may only prefetch. Every thread must call it.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;\n griddepcontrol.wait;" ::: "memory");
#endif
}

template <class... Parameters, class... Arguments>
void launch_overlapped(void (*kernel)(Parameters...), dim3 grid, dim3 block, const Queue& queue,
                       const Arguments&... arguments) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(queue.stream, &capture), "launching a kernel");
    cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{.gridDim = grid,
                                    .blockDim = block,
                                    .stream = queue.stream,
                                    .attrs = &overlap,
                                    .numAttrs = queue.hopper && capture == cudaStreamCaptureStatusActive};
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}
