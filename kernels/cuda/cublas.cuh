// cuBLASLt, for row-major views.
#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <memory>

#include "kernels/cuda/device.cuh"

class Cublas {
public:
    static constexpr int64_t workspace_bytes = 32 << 20;
    explicit Cublas(void* workspace);

    // out = a b + bias + addend, from BF16 operands with FP32 sums. `bias` [1, n] and `addend` [m, n] are
    // optional and in out's type, BF16 or FP32; `addend` may be `out`.
    //
    // FP8 operands are read along their depth: a is not transposed, and b is or has a twin. The bias is BF16.
    void multiply(cudaStream_t stream, const Operand& a, const Operand& b, const Tensor& out,
                  const Tensor& bias = {}, const Tensor& addend = {});
    void multiply(cudaStream_t stream, const StackedMatmul& op);  // all but its diagonal

private:
    struct Problem;
    struct Plan;
    std::shared_ptr<Plan> make_plan(const Problem& problem) const;
    void run(cudaStream_t stream, const Problem& problem, float alpha, float beta);

    std::shared_ptr<cublasLtContext> handle_;
    void* workspace_;
    std::map<std::array<int64_t, 19>, std::shared_ptr<Plan>> plans_;
};
