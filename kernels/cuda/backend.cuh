// For CUDA code that queues work of its own beside a back end's.
#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/device.cuh"

// `backend` must come from `open_cuda`. Also makes its card the calling thread's current one.
const Queue& cuda_queue(Backend& backend, Stream stream = Stream::compute);
