#include "kernels/cpu/workspace.h"

namespace cpu {
namespace {

bool is_narrow(Tensor tensor, Type fp8) {
    return tensor && (tensor.type == Type::bf16 || (is_fp8(fp8) && tensor.type == fp8));
}

}  // namespace

void require_aligned(Tensor tensor) {
    if (!tensor || !is_fp8(tensor.type)) return;
    require((uintptr_t(tensor.data) | uintptr_t(tensor.twin_data)) % 16 == 0 &&
                (tensor.cols | tensor.stride | tensor.twin_stride) % 16 == 0 &&
                (!tensor.twin_data || tensor.twin_stride >= tensor.rows),
            "internal error: an FP8 tensor is not laid out in units of 16 bytes");
}

Matrix Workspace::scratch(int64_t rows, int64_t cols) {
    if (lent_ == buffers_.size()) buffers_.emplace_back();
    std::vector<float>& buffer = buffers_[lent_++];
    const size_t size = std::max<int64_t>(rows * cols, 1);
    if (buffer.size() < size) buffer = std::vector<float>(size);
    return {buffer.data(), rows, cols};
}

Matrix Workspace::read(Tensor tensor, Type fp8) {
    if (!is_narrow(tensor, fp8)) return {tensor.as<float>(), tensor.rows, tensor.cols, tensor.stride};
    const Matrix wide = scratch(tensor.rows, tensor.cols);
    convert({tensor, wide.tensor()});
    return wide;
}

Matrix Workspace::write(Tensor tensor, Type fp8) {
    if (!is_narrow(tensor, fp8)) return read(tensor);
    require_aligned(tensor);
    return roundings_.emplace_back(Delivery{scratch(tensor.rows, tensor.cols), tensor}).from;
}

Matrix Workspace::update(Tensor tensor) {
    const Matrix matrix = write(tensor);
    if (matrix.data != tensor.data) convert({tensor, matrix.tensor()});
    return matrix;
}

void Workspace::write_again(Matrix result, Tensor copy, Type fp8) {
    if (!copy) return;
    require(copy.type == fp8 && copy.rows == result.rows && copy.cols == result.cols,
            "internal error: an FP8 copy has the wrong type or shape");
    require_aligned(copy);
    roundings_.push_back({result, copy});
}

Matrix Workspace::partial_sums(Tensor total, int64_t parts) {
    if (!total) return {};
    const Matrix sums = scratch(parts, total.cols);
    run(Zero{sums.tensor()});
    return sums_.emplace_back(Delivery{sums, total}).from;
}

void Workspace::finish() {
    for (const Delivery& rounding : roundings_) convert({rounding.from.tensor(), rounding.to});
    for (const auto& [parts, to] : sums_) {
        float* total = to.as<float>();
        for (int64_t part = 0; part < parts.rows; ++part) {
            for (int64_t col = 0; col < parts.cols; ++col) total[col] += parts[part][col];
        }
    }
    roundings_.clear();
    sums_.clear();
    lent_ = 0;
}

}  // namespace cpu
