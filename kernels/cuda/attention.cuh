// Attention's single backward pass, for a caller that takes the deltas by itself.
#pragma once

#include "kernels/cuda/device.cuh"

bool suits_single_pass(const Queue& queue, const AttentionBackward& op);
void launch_single_pass(const Queue& queue, const AttentionBackward& op);
