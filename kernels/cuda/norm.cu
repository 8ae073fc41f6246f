// LayerNorm and RMSNorm. A row stays in its threads' registers, so it is read once.
//
// At the clock that the matmuls leave, these are short of instructions as well as of bandwidth. So a thread
// keeps its columns' gains, widened, for all of its rows.
#include <algorithm>
#include <array>

#include "kernels/cuda/fp8_rows.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/row_walk.cuh"
#include "kernels/cuda/sum.cuh"

namespace {

struct NormShape {
    int rows, width;
    bool centred;  // LayerNorm subtracts the mean
    float epsilon, per_column;

    template <class NormOp>
    NormShape(const NormOp& op)
        : rows(op.x.rows),
          width(op.x.cols),
          centred(op.kind == NormKind::layer),
          epsilon(op.epsilon),
          per_column(1.0f / width) {
        require(width <= RowLayout::widest, "the GPU takes models up to ", RowLayout::widest, " wide, not ",
                width);
    }
};

// Columns that do not exist read as zero.
template <int packs>
__device__ void load_vector(Floats (&to)[packs], const BF16* vector, int width) {
#pragma unroll
    for (int p = 0; p < packs; ++p)
        to[p] = vector && column<packs>(p) < width ? load(vector + column<packs>(p)) : Packed{};
}

// Widens a row, less its mean if `centres`. Returns this thread's part of the sum of its squares.
template <int packs>
__device__ float centre(Floats (&to)[packs], const Packed (&x)[packs], bool centres, const NormShape& shape,
                        RowSums& sum_over_row) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int p = 0; p < packs; ++p) to[p] = x[p];
    if (centres) {
#pragma unroll
        for (const Floats& y : to) sum += ((y[0] + y[1]) + (y[2] + y[3])) + ((y[4] + y[5]) + (y[6] + y[7]));
        sum_over_row(sum);
    }
#pragma unroll
    for (int p = 0; p < packs; ++p) {
        const float mean = column<packs>(p) < shape.width ? sum * shape.per_column : 0;
        float own = 0;
#pragma unroll
        for (float& y : to[p].values) {
            if (centres) y -= mean;
            own += y * y;
        }
        squares += own;
    }
    return squares;
}

template <int packs>
using ForwardQueue = RowQueue<packs, 1, 2>;

template <int packs, class Out>
__global__ void __maxnreg__(128)
    norm_kernel(NormShape shape, Band band, const __grid_constant__ Matrices<1> input, const BF16* gains,
                const BF16* biases, ScaledRows<Out> out) {
    // Only a lone block gains by this. Many would queue for the same lines of the cache.
    for (int p = 0; gridDim.x == 1 && p < packs && column<packs>(p) < shape.width; ++p) {
        prefetch(gains + column<packs>(p));
        if (biases) prefetch(biases + column<packs>(p));
    }
    await_earlier_kernels();
    RowWalk walk(shape.rows, band.height);
    ForwardQueue<packs> queue(input, shape.width, walk, band.end());
    RowSums sum_over_row;
    Writer write(out);
    Floats gain[packs], bias[packs];
    load_vector(gain, gains, shape.width);
    load_vector(bias, biases, shape.width);

    while (!walk.done()) {
        Packed row[1][packs];
        queue.take(row);
        Floats x[packs];
        float squares = centre(x, row[0], shape.centred, shape, sum_over_row);
        sum_over_row(squares);
        const float scale = rsqrtf(squares * shape.per_column + shape.epsilon);

        Out* const to = out[walk.row()];
#pragma unroll
        for (int p = 0; p < packs; ++p) {
            if (!walk.has_row() || column<packs>(p) >= shape.width) break;
            Floats y;
#pragma unroll
            for (int i = 0; i < pack_size; ++i) y[i] = x[p][i] * scale * gain[p][i] + bias[p][i];
            if constexpr (is_fp8(type_of<Out>)) {
                band.keep(walk.place, column<packs>(p), write(to + column<packs>(p), y));
            } else {
                write(to + column<packs>(p), y);
            }
        }
        const int first = walk.first;
        if (walk.advance() && is_fp8(type_of<Out>)) band.write_twin(first, 0, shape.width);
    }
    write.report();
}

template <int packs>
using BackwardQueue = RowQueue<packs, 3, 1>;

// A thread keeps its columns' sums in registers, and the block leaves them in `parts`. `plain` is for an
// RMSNorm that has only the gain's.
template <int packs, bool plain>
__global__ void __maxnreg__(plain&& packs < 4 ? 168 : 255)
    norm_backward_kernel(NormShape shape, Band band, const __grid_constant__ Matrices<3> inputs,
                         const BF16* gains, Rows<BF16> dinput, ScaledRows<E5M2> dinput_fp8, float* parts) {
    await_earlier_kernels();
    RowWalk walk(shape.rows, band.height);
    BackwardQueue<packs> queue(inputs, shape.width, walk, band.end());
    RowSums sum_over_row;
    Writer write_fp8(dinput_fp8);
    Packed gain[packs];
#pragma unroll
    for (int p = 0; p < packs; ++p)
        gain[p] = column<packs>(p) < shape.width ? load(gains + column<packs>(p)) : Packed{};
    Floats dgain[packs] = {}, dbias[packs] = {}, dx_sums[packs] = {};

    while (!walk.done()) {
        Packed rows[3][packs];
        queue.take(rows);
        const auto& [input, dout, dresidual] = rows;

        // With g = dout * gain and x centred: dx = scale * (g - mean(g) - x * scale^2 * mean(g * x)).
        Floats x[packs];
        float squares = centre(x, input, !plain && shape.centred, shape, sum_over_row), sum_g = 0, sum_gx = 0;
#pragma unroll
        for (int p = 0; p < packs; ++p) {
#pragma unroll
            for (int i = 0; i < pack_size; ++i) {
                sum_g += dout[p][i] * gain[p][i];
                sum_gx += dout[p][i] * gain[p][i] * x[p][i];
            }
        }
        plain ? sum_over_row(squares, sum_gx) : sum_over_row(squares, sum_gx, sum_g);
        const float scale = rsqrtf(squares * shape.per_column + shape.epsilon);
        const float mean_g = !plain && shape.centred ? sum_g * shape.per_column : 0,
                    along_x = sum_gx * shape.per_column * scale * scale;

        BF16* const to = dinput[walk.row()];
        E5M2* const to_fp8 = dinput_fp8[walk.row()];
#pragma unroll
        for (int p = 0; p < packs; ++p) {
            if (!walk.has_row() || column<packs>(p) >= shape.width) break;
            Floats dx;
#pragma unroll
            for (int i = 0; i < pack_size; ++i) {
                dx[i] = scale * (dout[p][i] * gain[p][i] - mean_g - x[p][i] * along_x) + dresidual[p][i];
                dgain[p][i] += dout[p][i] * scale * x[p][i];
            }
            if (!plain) dbias[p] += dout[p], dx_sums[p] += dx;
            store(to + column<packs>(p), dx);
            if (dinput_fp8) band.keep(walk.place, column<packs>(p), write_fp8(to_fp8 + column<packs>(p), dx));
        }
        const int first = walk.first;
        if (walk.advance()) band.write_twin(first, 0, shape.width);
    }
    write_fp8.report();

    const auto leave_part = [&](int total, const Floats(&sums)[packs]) {
        float* part = parts + (total * gridDim.x + blockIdx.x) * shape.width;
#pragma unroll
        for (int p = 0; p < packs; ++p) {
            const Floats sum = sum_over_y(sums[p]);
            if (threadIdx.y == 0 && column<packs>(p) < shape.width) store(part + column<packs>(p), sum);
        }
    };
    leave_part(0, dgain);
    if (!plain) leave_part(1, dbias), leave_part(2, dx_sums);
}

// Blocks are small, so that some compute while others wait at a barrier or write their band of a twin.
constexpr int usual_threads = 128;

// Starts as many blocks as the card holds at once, and returns their number.
template <class Kernel, class... Arguments>
int launch_walk(const Queue& queue, Kernel kernel, int threads, int queue_bytes, const NormShape& shape,
                Tensor out, const Arguments&... arguments) {
    constexpr int tallest_band = 32;
    constexpr int widest_band = 2048;  // a wider one outgrows Ada's shared memory
    dim3 block = RowLayout(shape.width).block;
    block.y = std::max(1u, threads / block.x);

    const Tensor banded = out.twin() && out.cols <= widest_band ? out : Tensor{};
    int height = banded ? tallest_band : block.y;
    while (height > Band::least_height && shape.rows < height * queue.multiprocessors) height /= 2;
    const Band band(banded, height, shape.width);

    const int shared_bytes = band.shared_bytes() + block.x * block.y * queue_bytes;
    const int blocks =
        std::min(resident_blocks(queue, kernel, block, shared_bytes), ceil_div(shape.rows, height));
    launch_overlapped(kernel, blocks, block, shared_bytes, queue, shape, band, arguments...);
    if (out.twin() && !banded) write_twin(queue, out);
    return blocks;
}

// Calls `work` with the packs that a thread has of a row this wide, as a template argument.
template <int packs = RowLayout::most_packs, class Work>
void with_packs(int64_t width, const Work& work) {
    if (RowLayout(width).packs == packs) return work.template operator()<packs>();
    if constexpr (packs > 1) with_packs<packs - 1>(width, work);
}

}  // namespace

void launch(const Queue& queue, const Norm& op) {
    if (op.x.rows == 0) return;
    require_packs(op.x, op.gain, op.bias, op.out);
    // Shared memory holds few wide bands, so those need larger blocks to keep a multiprocessor busy.
    const bool wide_bands = op.out.twin() && RowLayout(op.x.cols).block.x > warp_lanes;
    const int threads = wide_bands ? block_threads : usual_threads;
    with_packs(op.x.cols, [&]<int packs>() {
        const auto run = [&](auto kernel) {
            launch_walk(queue, kernel, threads, ForwardQueue<packs>::thread_bytes, op, op.out,
                        Matrices<1>{op.x}, op.gain.as<BF16>(), op.bias.as<BF16>(), op.out);
        };
        is_fp8(op.out.type) ? run(norm_kernel<packs, E4M3>) : run(norm_kernel<packs, BF16>);
    });
}

void launch(const Queue& queue, const NormBackward& op) {
    if (op.x.rows == 0) return;
    require_packs(op.x, op.gain, op.dout, op.dresidual, op.dx, op.dx_fp8);
    const bool plain = op.kind == NormKind::rms && !op.dbias && !op.dx_sums;
    with_packs(op.x.cols, [&]<int packs>() {
        const int blocks =
            launch_walk(queue, plain ? norm_backward_kernel<packs, true> : norm_backward_kernel<packs, false>,
                        usual_threads, BackwardQueue<packs>::thread_bytes, op, op.dx_fp8,
                        Matrices<3>{op.x, op.dout, op.dresidual}, op.gain.as<BF16>(), op.dx, op.dx_fp8,
                        static_cast<float*>(queue.workspace));
        add_parts(queue, blocks, op.x.cols,
                  {op.dgain.as<float>(), op.dbias.as<float>(), op.dx_sums.as<float>()});
    });
}
