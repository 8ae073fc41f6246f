// Stands in for kernels/cuda in a build without nvcc.
#include "kernels/backend.h"

int cuda_device_count() { return 0; }

std::unique_ptr<Backend> open_cuda(int /*device*/, CudaPath /*path*/) {
    fail("this build has no GPU support: install the CUDA Toolkit and run make again, or pass --device cpu");
}
