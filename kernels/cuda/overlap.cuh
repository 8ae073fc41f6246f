// A step is a chain of about a thousand kernels, and generation one of tiny ones. On Hopper, a kernel can
// start, set itself up and prefetch while those before it still run.
#pragma once

#include "kernels/cuda/device.cuh"

// Until this returns, a kernel from `launch_overlapped` may only prefetch. Every thread must call it.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;\n griddepcontrol.wait;" ::: "memory");
#endif
}

template <class... Parameters, class... Arguments>
void launch_overlapped(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
                       const Queue& queue, const Arguments&... arguments) {
    allow_shared_bytes(kernel, shared_bytes);
    cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{.gridDim = grid,
                                    .blockDim = block,
                                    .dynamicSmemBytes = size_t(shared_bytes),
                                    .stream = queue.stream,
                                    .attrs = &overlap,
                                    .numAttrs = queue.hopper};
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}
