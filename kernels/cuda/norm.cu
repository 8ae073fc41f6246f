// LayerNorm and RMSNorm. A row stays in its threads' registers, so it is read once.
//
// The rows are taken from last to first. The matmul before has just left the last ones in the cache, and the
// one after begins with the first.
#include <algorithm>
#include <array>

#include "kernels/cuda/fp8_rows.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/sum.cuh"

namespace {

struct NormShape {
    int64_t rows;
    int width;
    bool centred;  // LayerNorm subtracts the mean
    float epsilon;
    bool upwards = !getenv("NORM_DOWN") || !atoi(getenv("NORM_DOWN"));  // temporary

    template <class NormOp>
    NormShape(const NormOp& op)
        : rows(op.x.rows), width(op.x.cols), centred(op.kind == NormKind::layer), epsilon(op.epsilon) {
        require(width <= RowLayout::widest, "the GPU takes models up to ", RowLayout::widest, " wide, not ",
                width);
    }
};

// Where this thread's p-th pack lies in a row.
__device__ int column(int p) { return (p * blockDim.x + threadIdx.x) * pack_size; }

// Columns from `width` on read as zero.
template <int packs>
__device__ void load_row(Packed (&to)[packs], const BF16* row, int width) {
#pragma unroll
    for (int p = 0; p < packs; ++p) to[p] = column(p) < width ? load(row + column(p)) : Packed{};
}

template <int packs>
__device__ float row_mean(const Packed (&x)[packs], const NormShape& shape) {
    if (!shape.centred) return 0;
    float sum = 0;
#pragma unroll
    for (int p = 0; p < packs; ++p) {
#pragma unroll
        for (int i = 0; i < pack_size; ++i) sum += x[p][i];
    }
    sum_over_x(sum);
    return sum * (1.0f / shape.width);
}

template <int packs>
__device__ void prefetch_row(const BF16* row, int width) {
#pragma unroll
    for (int p = 0; p < packs; ++p) {
        if (column(p) < width) prefetch(row + column(p));
    }
}

// The blocks take bands of rows in turn. Calls `work(row, its place in the band, a row to prefetch)`. Either
// row may lie past the end, because its threads still join the barriers.
template <class Work>
__device__ void for_each_row(const NormShape& shape, const Band& band, const Work& work) {
    const int64_t step = (shape.upwards ? -1 : 1) * int64_t(gridDim.x) * band.height;
    const int64_t last = (shape.rows - 1) & -int64_t(band.height), own = int64_t(blockIdx.x) * band.height;
    for (int64_t first = shape.upwards ? last - own : own; first >= 0 && first < shape.rows; first += step) {
        for (int place = threadIdx.y; place < band.height; place += blockDim.y) {
            const int ahead = place + blockDim.y;
            const int64_t later = ahead < band.height ? first + ahead : first + step + threadIdx.y;
            work(first + place, place, later < 0 ? shape.rows : later);
        }
        band.write_twin(first, 0, shape.width);
    }
}

// Calls `put(column, pack)` with each pack of the result.
template <int packs, class Put>
__device__ void normalise(const NormShape& shape, const Packed (&x)[packs], int width, const BF16* gains,
                          const BF16* biases, const Put& put) {
    const float mean = row_mean(x, shape);
    float squares = 0;
#pragma unroll
    for (int p = 0; p < packs; ++p) {
        if (column(p) >= width) continue;
#pragma unroll
        for (int i = 0; i < pack_size; ++i) squares += (x[p][i] - mean) * (x[p][i] - mean);
    }
    sum_over_x(squares);
    const float scale = rsqrtf(squares * (1.0f / shape.width) + shape.epsilon);

#pragma unroll
    for (int p = 0; p < packs; ++p) {
        if (column(p) >= width) continue;
        const Packed gain = load(gains + column(p)), bias = biases ? load(biases + column(p)) : Packed{};
        Floats y;
#pragma unroll
        for (int i = 0; i < pack_size; ++i) y[i] = (x[p][i] - mean) * scale * gain[i] + bias[i];
        put(column(p), y);
    }
}

template <int packs>
__global__ void __launch_bounds__(block_threads)
    norm_kernel(NormShape shape, Rows<BF16> input, const BF16* gains, const BF16* biases, Rows<BF16> out) {
    const int64_t row =
        int64_t(shape.upwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * blockDim.y + threadIdx.y;
    const int width = row < shape.rows ? shape.width : 0;  // a row past the end still joins the barriers
    if (gridDim.x == 1) {                                  // with more blocks, these are in the cache
        prefetch_row<packs>(gains, width);
        prefetch_row<packs>(biases, biases ? width : 0);
    }
    await_earlier_kernels();
    Packed x[packs];
    load_row(x, input[row], width);
    normalise(shape, x, width, gains, biases, [&](int col, const Floats& y) { store(out[row] + col, y); });
}

constexpr int fp8_blocks = 4;  // on each multiprocessor
template <int packs>
__global__ void __launch_bounds__(block_threads, fp8_blocks)
    norm_fp8_kernel(NormShape shape, Band band, Rows<BF16> input, const BF16* gains, const BF16* biases,
                    ScaledRows<E4M3> out) {
    await_earlier_kernels();
    Writer write(out);
    for_each_row(shape, band, [&](int64_t row, int place, int64_t later) {
        const int width = row < shape.rows ? shape.width : 0;
        Packed x[packs];
        load_row(x, input[row], width);
        prefetch_row<packs>(input[later], later < shape.rows ? width : 0);
        normalise(shape, x, width, gains, biases,
                  [&](int col, const Floats& y) { band.keep(place, col, write(out[row] + col, y)); });
    });
    write.report();
}

// How many blocks of the backward kernel a multiprocessor has the registers for.
constexpr int backward_blocks(int packs) { return packs == 1 ? 2 : 1; }

// Each block walks over many rows and keeps its columns' three sums in registers. That leaves room for few
// warps, so they fetch their next rows into the cache while they work on these.
template <int packs, bool fp8>
__global__ void __launch_bounds__(block_threads, backward_blocks(packs))
    norm_backward_kernel(NormShape shape, Band band, Rows<BF16> input, const BF16* gains, Rows<BF16> doutput,
                         Rows<BF16> dresiduals, Rows<BF16> dinput, ScaledRows<E5M2> dinput_fp8,
                         float* parts) {
    await_earlier_kernels();
    Writer write_fp8(dinput_fp8);
    Packed gain[packs];
    load_row(gain, gains, shape.width);
    Floats dgain[packs] = {}, dbias[packs] = {}, dx_sums[packs] = {};
    const float per_column = 1.0f / shape.width;

    for_each_row(shape, band, [&](int64_t row, int place, int64_t later) {
        const int width = row < shape.rows ? shape.width : 0;
        Packed x[packs], dout[packs], dresidual[packs];
        load_row(x, input[row], width);
        load_row(dout, doutput[row], width);
        load_row(dresidual, dresiduals[row], dresiduals ? width : 0);
        if (later < shape.rows) {
            prefetch_row<packs>(input[later], width);
            prefetch_row<packs>(doutput[later], width);
            prefetch_row<packs>(dresiduals[later], dresiduals ? width : 0);
        }

        // With g = dout * gain and n the normalised x: dx = scale * (g - mean(g) - n * mean(g * n)).
        const float mean = row_mean(x, shape);
        float squares = 0, sum_g = 0, sum_gx = 0;
#pragma unroll
        for (int p = 0; p < packs; ++p) {
            if (column(p) >= width) continue;
#pragma unroll
            for (int i = 0; i < pack_size; ++i) {
                const float centred = x[p][i] - mean, g = dout[p][i] * gain[p][i];
                squares += centred * centred;
                sum_g += g;
                sum_gx += g * centred;
            }
        }
        sum_over_x(squares, sum_g, sum_gx);
        const float scale = rsqrtf(squares * per_column + shape.epsilon);
        const float mean_g = shape.centred ? sum_g * per_column : 0, mean_gn = sum_gx * scale * per_column;

#pragma unroll
        for (int p = 0; p < packs; ++p) {
            if (column(p) >= width) continue;
            Floats dx;
#pragma unroll
            for (int i = 0; i < pack_size; ++i) {
                const float normalised = (x[p][i] - mean) * scale;
                dx[i] = scale * (dout[p][i] * gain[p][i] - mean_g - normalised * mean_gn) + dresidual[p][i];
                dgain[p][i] += dout[p][i] * normalised;
            }
            dbias[p] += dout[p];
            dx_sums[p] += dx;
            store(dinput[row] + column(p), dx);
            if (fp8) band.keep(place, column(p), write_fp8(dinput_fp8[row] + column(p), dx));
        }
    });
    if (fp8) write_fp8.report();

    const auto leave_part = [&](int total, const Floats(&sums)[packs]) {
        float* part = parts + (total * gridDim.x + blockIdx.x) * shape.width;
#pragma unroll
        for (int p = 0; p < packs; ++p) {
            const Floats sum = sum_over_y(sums[p]);
            if (threadIdx.y == 0 && column(p) < shape.width) store(part + column(p), sum);
        }
    };
    leave_part(0, dgain);
    leave_part(1, dbias);
    leave_part(2, dx_sums);
}

// As tall as shared memory allows and still leaves `blocks` bands, but no taller than pays.
Band band_for(const Tensor& out, int blocks) {
    constexpr int tallest = 32, most_bytes = 64 << 10;
    int height = tallest;
    while (height > Band::least_height && (height * out.cols > most_bytes || out.rows < height * blocks))
        height /= 2;
    return {out, height, int(out.cols)};
}

template <bool fp8>
constexpr std::array backward_kernels{norm_backward_kernel<1, fp8>, norm_backward_kernel<2, fp8>,
                                      norm_backward_kernel<3, fp8>, norm_backward_kernel<4, fp8>};

}  // namespace

void launch(const Queue& queue, const Norm& op) {
    if (op.x.rows == 0) return;
    require_packs(op.x, op.gain, op.bias, op.out);
    const RowLayout layout(op.x.cols);
    if (is_fp8(op.out.type)) {
        const std::array kernels{norm_fp8_kernel<1>, norm_fp8_kernel<2>, norm_fp8_kernel<3>,
                                 norm_fp8_kernel<4>};
        const Band band = band_for(op.out, queue.multiprocessors * fp8_blocks);
        return launch_overlapped(kernels[layout.packs - 1], ceil_div(op.x.rows, band.height), layout.block,
                                 band.shared_bytes(), queue, op, band, op.x, op.gain.as<BF16>(),
                                 op.bias.as<BF16>(), op.out);
    }
    const std::array kernels{norm_kernel<1>, norm_kernel<2>, norm_kernel<3>, norm_kernel<4>};
    launch_overlapped(kernels[layout.packs - 1], ceil_div(op.x.rows, layout.block.y), layout.block, 0, queue,
                      op, op.x, op.gain.as<BF16>(), op.bias.as<BF16>(), op.out);
}

void launch(const Queue& queue, const NormBackward& op) {
    if (op.x.rows == 0) return;
    require_packs(op.x, op.gain, op.dout, op.dresidual, op.dx, op.dx_fp8);
    const RowLayout layout(op.x.cols);
    const auto kernel = (op.dx_fp8 ? backward_kernels<true> : backward_kernels<false>)[layout.packs - 1];
    const int resident = queue.multiprocessors * backward_blocks(layout.packs);
    const Band band = op.dx_fp8.twin() ? band_for(op.dx_fp8, 4 * resident) : Band({}, layout.block.y, 0);
    const int blocks = std::min<int64_t>(resident, ceil_div(op.x.rows, band.height));
    launch_overlapped(kernel, blocks, layout.block, band.shared_bytes(), queue, op, band, op.x,
                      op.gain.as<BF16>(), op.dout, op.dresidual, op.dx, op.dx_fp8,
                      static_cast<float*>(queue.workspace));
    add_parts(queue, blocks, op.x.cols, {op.dgain.as<float>(), op.dbias.as<float>(), op.dx_sums.as<float>()});
}
