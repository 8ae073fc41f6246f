// Picks the kernel for a matmul. The general one is cuBLASLt, with a second pass for the epilogues it lacks.
#include <algorithm>

#include "kernels/cuda/cublas.cuh"
#include "kernels/cuda/fp8_rows.cuh"
#include "kernels/cuda/matvec.cuh"
#include "kernels/cuda/sum.cuh"

namespace {

// `cols` is out's width. A gated product and its slopes are twice as wide.
template <bool gated, class Out>
__global__ void activate_kernel(Activation activation, Rows<BF16> product, ScaledRows<Out> out,
                                ScaledRows<Out> slopes, int64_t rows, int64_t cols) {
    const auto [row, col] = this_threads_pack(cols);
    Writer write_value(out), write_slope(slopes);
    if (row < rows) {
        const Packed x = load(product[row] + col),
                     gated_x = gated ? load(product[row] + cols + col) : Packed{};
        Floats value, slope, gated_slope;
#pragma unroll
        for (int i = 0; i < pack_size; ++i) {
            const Activated activated = activate(activation, x[i], gated_x[i]);
            value[i] = activated.value, slope[i] = activated.slope, gated_slope[i] = activated.gated_slope;
        }
        write_value(out[row] + col, value);
        if (slopes) write_slope(slopes[row] + col, slope);
        if (slopes && gated) write_slope(slopes[row] + cols + col, gated_slope);
    }
    write_value.report();
    write_slope.report();
}

// `cols` is the product's width. Slopes and out are `halves` times as wide.
template <int halves, class Slope, class Out>
__global__ void times_slopes_kernel(Rows<BF16> product, ScaledRows<Slope> slopes, ScaledRows<Out> out,
                                    int64_t rows, int64_t cols) {
    const auto [row, col] = this_threads_pack(cols);
    Writer write(out);
    if (row < rows) {
        const Packed x = load(product[row] + col);
        const float unit = slopes.unit();
        decltype(load(slopes.data)) slope[halves];
#pragma unroll
        for (int half = 0; half < halves; ++half) slope[half] = load(slopes[row] + half * cols + col);
#pragma unroll
        for (int half = 0; half < halves; ++half) {
            Floats result;
#pragma unroll
            for (int i = 0; i < pack_size; ++i) result[i] = x[i] * unit * slope[half][i];
            write(out[row] + half * cols + col, result);
        }
    }
    write.report();
}

// The size of the fewest equal lots of at most `most` that hold `count`, in whole tiles of the library's
// kernels.
int64_t lot_size(int64_t count, int64_t most) {
    constexpr int64_t tile = 128;
    require(most >= tile, "a layer this wide does not fit the GPU's workspace");
    return round_up(ceil_div(count, ceil_div(count, most / tile * tile)), tile);
}

// Puts a b + bias in the workspace, some rows at a time, and calls finish(product, first row) on each lot.
template <class Finish>
void through_workspace(const Queue& queue, const Matmul& op, const Tensor& bias, const Finish& finish) {
    const int64_t rows = op.a.rows(), cols = op.b.cols();
    const int64_t lot_rows = lot_size(rows, Queue::workspace_bytes / size_of(Type::bf16) / cols);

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
    if (bias && bias.type != op.out.type && !is_fp8(op.a.values.type)) {
        bias = {queue.workspace, op.out.type, 1, bias.cols};
        launch(queue, CopyRows{.from = store.bias, .to = bias});
    }
    queue.cublas->multiply(queue.stream, op.a, op.b, op.out, bias, store.residual);
}

// Copies fewer than 16 columns of a twin into rows of 16. The matrix itself may be gone by now.
void pad_twin(const Queue& queue, const Tensor& twin, void* to) {
    launch(queue, Zero{{to, twin.type, twin.rows, 16}});
    check(cudaMemcpy2DAsync(to, 16, twin.data, twin.stride, twin.cols, twin.rows, cudaMemcpyDeviceToDevice,
                            queue.stream),
          "copying");
}

// out += a' b, in FP8. The library wants both as twins, in a depth that 16 divides. So the operand that has
// none gets one in the workspace, a lot at a time, and the last few rows of both get padded ones.
void accumulate_through_twins(const Queue& queue, const Tensor& a, const Tensor& b, const Tensor& out) {
    require(bool(a.twin()) != bool(b.twin()), "internal error: one FP8 operand must have a twin");
    // A lot this wide fills the card, and leaves room for a depth of twice as much.
    constexpr int64_t widest = 4096;
    const int64_t bare_cols = a.twin() ? b.cols : a.cols, lot_cols = lot_size(bare_cols, widest);
    const int64_t lot_rows = lot_size(a.rows, Queue::workspace_bytes / lot_cols),
                  whole_rows = a.rows / 16 * 16;

    for (int64_t row = 0, rows = 0; row < a.rows; row += rows) {
        rows = row < whole_rows ? std::min(lot_rows, whole_rows - row) : a.rows - row;
        for (int64_t col = 0; col < bare_cols; col += lot_cols) {
            const int64_t cols = std::min(lot_cols, bare_cols - col);
            auto* room = static_cast<std::byte*>(queue.workspace);
            const auto twin_of_lot = [&](const Tensor& matrix) {
                Tensor lot = (matrix.twin() ? matrix : matrix.col_range(col, cols)).row_range(row, rows);
                const Tensor twin = lot.twin();
                if (twin && rows % 16 == 0) return twin;
                lot.twin_data = room, lot.twin_stride = round_up(rows, 16);
                twin ? pad_twin(queue, twin, room) : write_twin(queue, lot, 16);
                lot.rows = lot.twin_stride;
                room += lot.bytes();
                return lot.twin();
            };
            const Tensor left = twin_of_lot(a), right = twin_of_lot(b);
            const Tensor sums = a.twin() ? out.col_range(col, cols) : out.row_range(col, cols);
            queue.cublas->multiply(queue.stream, left, transposed(right), sums, {}, sums);
        }
    }
}

void multiply(const Queue& queue, const Matmul& op, const epilogue::Accumulate& accumulate) {
    if (is_fp8(op.a.values.type) && op.a.transposed) {
        accumulate_through_twins(queue, op.a.values, op.b.values, op.out);
    } else {
        queue.cublas->multiply(queue.stream, op.a, op.b, op.out, {}, op.out);
    }
    if (!accumulate.bias_gradient) return;
    (op.a.transposed ? add_column_sums : add_row_sums)(queue, op.a.values, accumulate.bias_gradient);
}

template <class Out>
void multiply_and_activate(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    require_packs(op.out, activate.slopes);
    const auto kernel =
        is_gated(activate.activation) ? activate_kernel<true, Out> : activate_kernel<false, Out>;
    through_workspace(queue, op, activate.bias, [&](const Tensor& product, int64_t first) {
        const int64_t rows = product.rows, cols = op.out.cols;
        launch_kernel(kernel, blocks_for_packs(rows, cols), block_threads, 0, queue, activate.activation,
                      product, op.out.row_range(first, rows), activate.slopes.row_range(first, rows), rows,
                      cols);
    });
}

void multiply(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    (is_fp8(op.out.type) ? multiply_and_activate<E4M3> : multiply_and_activate<BF16>)(queue, op, activate);
}

template <class Slope, class Out>
void multiply_by_slopes(const Queue& queue, const Matmul& op, const epilogue::TimesSlopes& times) {
    require_packs(op.out.col_range(0, op.b.cols()), times.slopes);
    const auto kernel =
        op.out.cols == op.b.cols() ? times_slopes_kernel<1, Slope, Out> : times_slopes_kernel<2, Slope, Out>;
    through_workspace(queue, op, {}, [&](const Tensor& product, int64_t first) {
        const int64_t rows = product.rows, cols = product.cols;
        launch_kernel(kernel, blocks_for_packs(rows, cols), block_threads, 0, queue, product,
                      times.slopes.row_range(first, rows), op.out.row_range(first, rows), rows, cols);
    });
}

void multiply(const Queue& queue, const Matmul& op, const epilogue::TimesSlopes& times) {
    (is_fp8(op.out.type) ? multiply_by_slopes<E4M3, E5M2> : multiply_by_slopes<BF16, BF16>)(queue, op, times);
}

}  // namespace

void launch(const Queue& queue, const Matmul& op) {
    const bool adds_nothing = op.a.cols() == 0 && std::holds_alternative<epilogue::Accumulate>(op.epilogue);
    if (op.out.size() == 0 || adds_nothing) return;
    if (try_matvec(queue, op) || (queue.hopper && try_fused_matmul(queue, op))) return;
    std::visit([&](const auto& epilogue) { multiply(queue, op, epilogue); }, op.epilogue);
}
