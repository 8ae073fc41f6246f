#pragma once

#include "kernels/cuda/device.cuh"

// Runs a forward matmul of a very few rows, as in generation, and says whether it did.
bool try_matvec(const Queue& queue, const Matmul& op);
