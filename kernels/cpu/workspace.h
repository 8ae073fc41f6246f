// The CPU's ops compute on FP32 matrices. The workspace is where they get them: it lends scratch, and it is
// the one place that widens BF16 and FP8 inputs and rounds such outputs.
#pragma once

#include <vector>

#include "kernels/cpu/parallel.h"
#include "kernels/ops.h"

namespace cpu {

struct Matrix {
    float* data = nullptr;  // null: absent
    int64_t rows = 0, cols = 0, stride = cols;

    explicit operator bool() const { return data != nullptr; }
    float* operator[](int64_t row) const { return data + row * stride; }

    Matrix window(int64_t row, int64_t row_count, int64_t col, int64_t col_count) const {
        return {(*this)[row] + col, row_count, col_count, stride};
    }
    Matrix row_range(int64_t first, int64_t count) const { return window(first, count, 0, cols); }
    Tensor tensor() const { return {data, Type::f32, rows, cols, stride}; }
};

// An FP32 tensor is used where it lies. All that is lent lasts until `finish`, and is reused by the next op.
class Workspace {
public:
    Matrix scratch(int64_t rows, int64_t cols);

    // An FP8 tensor is refused unless the op names its type.
    Matrix read(Tensor tensor, Type fp8 = {});
    Matrix write(Tensor tensor, Type fp8 = {});  // the op must set every element
    Matrix update(Tensor tensor);
    void write_again(Matrix result, Tensor copy, Type fp8);  // an output's optional copy in FP8

    // `parts` rows of zeros, which `finish` adds to the FP32 vector `total` in order. Threads that each keep
    // to a part get the same bits however they are scheduled.
    Matrix partial_sums(Tensor total, int64_t parts);

    // Delivers the outputs.
    void finish();

private:
    struct Delivery {
        Matrix from;
        Tensor to;
    };
    std::vector<std::vector<float>> buffers_;
    size_t lent_ = 0;
    std::vector<Delivery> roundings_, sums_;
};

// A matrix as `gemm` reads it.
struct Factor {
    Matrix values;
    bool transposed = false;

    Factor(Matrix values, bool transposed = false) : values(values), transposed(transposed) {}
};

inline Factor transposed(Matrix matrix) { return {matrix, true}; }

// out = scale * a b + keep * out, on all cores, or on one when called from a parallel loop.
void gemm(Factor a, Factor b, Matrix out, float keep = 0, float scale = 1);

void run(Workspace& workspace, const Matmul& op);
void run(Workspace& workspace, const LogitsLoss& op);
void run(Workspace& workspace, const Embed& op);
void run(Workspace& workspace, const EmbedBackward& op);
void run(Workspace& workspace, const Norm& op);
void run(Workspace& workspace, const NormBackward& op);
void run(Workspace& workspace, const Rotary& op);
void run(Workspace& workspace, const RotaryBackward& op);
void run(Workspace& workspace, const Attention& op);
void run(Workspace& workspace, const AttentionBackward& op);
void run(Workspace& workspace, const CachedAttention& op);
void run(Workspace& workspace, const Sum& op);
void run(Workspace& workspace, const Momentum& op);
void run(Workspace& workspace, const StackedMatmul& op);
void run(Workspace& workspace, const Descend& op);
void run(Workspace& workspace, const Rescale& op);

// CopyRows between any types.
void convert(const CopyRows& op);

// Refuses an FP8 tensor that a GPU could not address.
void require_aligned(Tensor tensor);

// Of all the outputs, only those of norms and CopyRows may have twins.
template <class... Tensors>
void require_no_twins(Tensors... tensors) {
    require((!tensors.twin_data && ...), "internal error: this op writes no twin");
}

// These need no workspace, so any stream may run them.
void run(const CopyRows& op);
void run(const Zero& op);
void run(const AdamW& op);

}  // namespace cpu
