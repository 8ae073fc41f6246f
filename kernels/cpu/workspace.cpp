#include "kernels/cpu/workspace.h"

namespace cpu {

Matrix Workspace::scratch(int64_t rows, int64_t cols) {
    if (lent_ == buffers_.size()) buffers_.emplace_back();
    std::vector<float>& buffer = buffers_[lent_++];
    const size_t size = std::max<int64_t>(rows * cols, 1);
    if (buffer.size() < size) buffer = std::vector<float>(size);
    return {buffer.data(), rows, cols};
}

Matrix Workspace::read(Tensor tensor) {
    if (!tensor || tensor.type != Type::bf16)
        return {tensor.as<float>(), tensor.rows, tensor.cols, tensor.stride};
    const Matrix wide = scratch(tensor.rows, tensor.cols);
    run(CopyRows{tensor, wide.tensor()});
    return wide;
}

Matrix Workspace::write(Tensor tensor) {
    if (!tensor || tensor.type != Type::bf16) return read(tensor);
    return roundings_.emplace_back(Delivery{scratch(tensor.rows, tensor.cols), tensor}).from;
}

Matrix Workspace::update(Tensor tensor) {
    const Matrix matrix = write(tensor);
    if (matrix.data != tensor.data) run(CopyRows{tensor, matrix.tensor()});
    return matrix;
}

Matrix Workspace::partial_sums(Tensor total, int64_t parts) {
    if (!total) return {};
    const Matrix sums = scratch(parts, total.cols);
    run(Zero{sums.tensor()});
    return sums_.emplace_back(Delivery{sums, total}).from;
}

void Workspace::finish() {
    for (const Delivery& rounding : roundings_) run(CopyRows{rounding.from.tensor(), rounding.to});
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
