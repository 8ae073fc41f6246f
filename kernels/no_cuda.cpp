// Stands in for kernels/cuda in a build without nvcc.
#include "kernels/collectives.h"

int cuda_device_count() { return 0; }

DeviceInfo describe_cuda(int /*device*/) { fail("internal error: a card without a GPU back end"); }

std::unique_ptr<Backend> open_cuda(int /*device*/, CudaPath /*path*/) {
    fail("this build has no GPU support: install the CUDA Toolkit and run make again, or pass --device cpu");
}

std::unique_ptr<Collectives> open_nccl(Backend& /*backend*/, const Peers& /*peers*/) {
    fail("internal error: NCCL without a GPU back end");
}
