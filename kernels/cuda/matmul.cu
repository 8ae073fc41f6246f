// Picks the kernel for a matmul. The general one is cuBLASLt, with a second pass for the epilogues it lacks.
#include <algorithm>

#include "kernels/cuda/cublas.cuh"
#include "kernels/cuda/matvec.cuh"
#include "kernels/cuda/sum.cuh"
#include "kernels/cuda/vectors.cuh"

namespace {

// `cols` is out's width. A gated product and its slopes are twice as wide.
template <bool gated>
__global__ void activate_kernel(Activation activation, Rows<BF16> product, Rows<BF16> out, Rows<BF16> slopes,
                                int64_t rows, int64_t cols) {
    const auto [row, col] = this_threads_pack(cols);
    if (row >= rows) return;
    const Packed x = load(product[row] + col), gated_x = gated ? load(product[row] + cols + col) : Packed{};
    Floats value, slope, gated_slope;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
        const Activated activated = activate(activation, x[i], gated_x[i]);
        value[i] = activated.value, slope[i] = activated.slope, gated_slope[i] = activated.gated_slope;
    }
    store(out[row] + col, value);
    if (slopes) store(slopes[row] + col, slope);
    if (slopes && gated) store(slopes[row] + cols + col, gated_slope);
}

// `cols` is the product's width. Slopes and out are `halves` times as wide.
template <int halves>
__global__ void times_slopes_kernel(Rows<BF16> product, Rows<BF16> slopes, Rows<BF16> out, int64_t rows,
                                    int64_t cols) {
    const auto [row, col] = this_threads_pack(cols);
    if (row >= rows) return;
    const Packed x = load(product[row] + col);
    Packed slope[halves];
#pragma unroll
    for (int half = 0; half < halves; ++half) slope[half] = load(slopes[row] + half * cols + col);
#pragma unroll
    for (int half = 0; half < halves; ++half) {
        Floats result;
#pragma unroll
        for (int i = 0; i < pack_size; ++i) result[i] = x[i] * slope[half][i];
        store(out[row] + half * cols + col, result);
    }
}

// Puts a b + bias in the workspace, some rows at a time, and calls finish(product, first row) on each lot.
template <class Finish>
void through_workspace(const Queue& queue, const Matmul& op, const Tensor& bias, const Finish& finish) {
    constexpr int64_t tile_rows = 128;  // lots are equal, and whole tiles of the library's kernels
    const int64_t rows = op.a.rows(), cols = op.b.cols();
    const int64_t most_rows = Queue::workspace_bytes / size_of(Type::bf16) / cols / tile_rows * tile_rows;
    require(most_rows > 0, "an MLP of ", cols, " hidden units is too wide for the GPU");
    const int64_t lot_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), tile_rows);

    for (int64_t first = 0; first < rows; first += lot_rows) {
        const Tensor product{queue.workspace, Type::bf16, std::min(lot_rows, rows - first), cols};
        const Operand a = op.a.transposed ? transposed(op.a.values.col_range(first, product.rows))
                                          : op.a.values.row_range(first, product.rows);
        queue.cublas->multiply(queue.stream, a, op.b, product, bias);
        finish(product, first);
    }
}

void multiply(const Queue& queue, const Matmul& op, const epilogue::Store& store) {
    Tensor bias = store.bias;
    if (bias && bias.type != op.out.type) {
        bias = {queue.workspace, op.out.type, 1, bias.cols};
        launch(queue, CopyRows{.from = store.bias, .to = bias});
    }
    queue.cublas->multiply(queue.stream, op.a, op.b, op.out, bias, store.residual);
}

void multiply(const Queue& queue, const Matmul& op, const epilogue::Accumulate& accumulate) {
    queue.cublas->multiply(queue.stream, op.a, op.b, op.out, {}, op.out);
    if (!accumulate.bias_gradient) return;
    (op.a.transposed ? add_column_sums : add_row_sums)(queue, op.a.values, accumulate.bias_gradient);
}

void multiply(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    require_packs(op.out, activate.slopes);
    const auto kernel = is_gated(activate.activation) ? activate_kernel<true> : activate_kernel<false>;
    through_workspace(queue, op, activate.bias, [&](const Tensor& product, int64_t first) {
        const int64_t rows = product.rows, cols = op.out.cols;
        launch_kernel(kernel, blocks_for_packs(rows, cols), block_threads, 0, queue, activate.activation,
                      product, op.out.row_range(first, rows), activate.slopes.row_range(first, rows), rows,
                      cols);
    });
}

void multiply(const Queue& queue, const Matmul& op, const epilogue::TimesSlopes& times) {
    require_packs(op.out.col_range(0, op.b.cols()), times.slopes);
    const auto kernel = op.out.cols == op.b.cols() ? times_slopes_kernel<1> : times_slopes_kernel<2>;
    through_workspace(queue, op, {}, [&](const Tensor& product, int64_t first) {
        const int64_t rows = product.rows, cols = product.cols;
        launch_kernel(kernel, blocks_for_packs(rows, cols), block_threads, 0, queue, product,
                      times.slopes.row_range(first, rows), op.out.row_range(first, rows), rows, cols);
    });
}

}  // namespace

void launch(const Queue& queue, const Matmul& op) {
    const bool adds_nothing = op.a.cols() == 0 && std::holds_alternative<epilogue::Accumulate>(op.epilogue);
    if (op.out.size() == 0 || adds_nothing) return;
    if (try_matvec(queue, op) || (queue.hopper && try_fused_matmul(queue, op))) return;
    std::visit([&](const auto& epilogue) { multiply(queue, op, epilogue); }, op.epilogue);
}
