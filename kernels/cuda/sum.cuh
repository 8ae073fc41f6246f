// Sums across blocks take two launches: each block leaves its part in the workspace, and these add them up.
#pragma once

#include "kernels/cuda/device.cuh"

// Up to three FP32 vectors of one width. Absent ones are skipped.
struct Totals {
    float* vectors[3];
};

// totals[t][c] += the sum over p of workspace[t][p][c], with p below `parts` and c below `width`.
void add_parts(const Queue& queue, int parts, int width, const Totals& totals);

// From a BF16 matrix into an FP32 vector. The first also takes E5M2.
void add_column_sums(const Queue& queue, const Tensor& x, const Tensor& total);
void add_row_sums(const Queue& queue, const Tensor& x, const Tensor& total);
