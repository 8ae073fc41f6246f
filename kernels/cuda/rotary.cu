// Rotary positions, with the optional RMSNorm of each head before them.
//
// A few lanes along x share a head. Each holds a pack from its first half and the partners from its second.
#include <algorithm>
#include <bit>

#include "kernels/cuda/fp8_rows.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/sum.cuh"

namespace {

struct Halves {
    Floats first, second;
};

struct RotaryShape {
    int64_t rows;
    int heads, head_size;
    const int32_t* positions;
    Rows<float> angles;
    float epsilon;

    RotaryShape(const Rotary& op, int64_t rows, int heads)
        : rows(rows),
          heads(heads),
          head_size(op.angles.cols),
          positions(op.positions.as<int32_t>()),
          angles(op.angles),
          epsilon(op.epsilon) {}

    dim3 block() const {
        const unsigned lanes = std::bit_ceil(unsigned(ceil_div(head_size / 2, pack_size)));
        return {lanes, block_threads / lanes};
    }
    int64_t blocks() const { return ceil_div(rows * heads, block().y); }
};

// One thread's part of the index-th head, counting along the rows. Past the last head it is empty.
struct HeadPart {
    int64_t row;
    int head, half, offset, count;

    __device__ HeadPart(const RotaryShape& shape, uint64_t index)
        : row(index / shape.heads),
          head(index % shape.heads),
          half(shape.head_size / 2),
          offset(threadIdx.x * pack_size),
          count(row < shape.rows ? half - offset : 0) {}

    template <class Element>
    __device__ Element* in(Rows<Element> matrix) const {
        return matrix[row] + head * 2 * half;
    }

    template <class Element>
    __device__ Halves read(const Element* from) const {
        const auto first = load(from + offset, count), second = load(from + half + offset, count);
        return {first, second};
    }
    template <class Element>
    __device__ void write(Element* to, const Halves& x) const {
        store(to + offset, x.first, count);
        store(to + half + offset, x.second, count);
    }
    template <class Element>
    __device__ void write(Element* to, const Halves& x, Writer<Element>& writer) const {
        writer(to + offset, x.first, count);
        writer(to + half + offset, x.second, count);
    }
    __device__ const float* angles(const RotaryShape& shape) const {
        return shape.angles[count > 0 ? shape.positions[row] : 0];
    }
};

// a * x * y, element by element.
__device__ Halves product(float a, const Halves& x, const Halves& y) {
    Halves out;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
        out.first[i] = a * x.first[i] * y.first[i];
        out.second[i] = a * x.second[i] * y.second[i];
    }
    return out;
}

// The mean of x * y over the whole head.
__device__ float head_mean(const RotaryShape& shape, const Halves& x, const Halves& y) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) sum += x.first[i] * y.first[i] + x.second[i] * y.second[i];
    return warp_sum(sum, blockDim.x) / shape.head_size;
}

// `direction` is 1, or -1 to turn back.
__device__ Halves turned(const Halves& x, const Halves& angles, float direction) {
    Halves out;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
        const float cosine = angles.first[i], sine = direction * angles.second[i];
        out.first[i] = x.first[i] * cosine - x.second[i] * sine;
        out.second[i] = x.second[i] * cosine + x.first[i] * sine;
    }
    return out;
}

__global__ void __launch_bounds__(block_threads)
    rotary_kernel(RotaryShape shape, Rows<BF16> input, int query_heads, const BF16* query_gain,
                  const BF16* key_gain, Rows<BF16> out) {
    const HeadPart part(shape, uint64_t(blockIdx.x) * blockDim.y + threadIdx.y);
    await_earlier_kernels();
    const float* angles = part.angles(shape);
    Halves x = part.read(part.in(input));
    if (query_gain) {
        const Halves gain = part.read(part.head < query_heads ? query_gain : key_gain);
        x = product(rsqrtf(head_mean(shape, x, x) + shape.epsilon), x, gain);
    }
    part.write(part.in(out), turned(x, part.read(angles), 1));
}

template <class Out>
__global__ void __launch_bounds__(block_threads)
    turn_back_kernel(RotaryShape shape, Rows<BF16> gradients, ScaledRows<Out> out) {
    const HeadPart part(shape, uint64_t(blockIdx.x) * blockDim.y + threadIdx.y);
    await_earlier_kernels();
    Writer writer(out);
    const float* angles = part.angles(shape);
    const Halves dout = part.read(part.in(gradients));
    part.write(part.in(out), turned(dout, part.read(angles), -1), writer);
    writer.report();
}

// Turns back, then goes back through the norm, for heads that share one gain.
constexpr int normed_blocks = 2;  // on each multiprocessor
template <class Out>
__global__ void __launch_bounds__(block_threads, normed_blocks)
    normed_backward_kernel(RotaryShape shape, Rows<BF16> input, const BF16* gains, Rows<BF16> gradients,
                           ScaledRows<Out> out, float* parts) {
    await_earlier_kernels();
    Writer writer(out);
    const HeadPart any_head(shape, 0);
    const Halves gain = any_head.read(gains);
    Halves dgain{};
    const int step = gridDim.x * blockDim.y;
    for (int64_t first = blockIdx.x * blockDim.y; first < shape.rows * shape.heads; first += step) {
        const HeadPart part(shape, first + threadIdx.y), next(shape, first + threadIdx.y + step);
        if (next.count > 0) {
            prefetch(next.in(input) + 2 * next.offset);
            prefetch(next.in(gradients) + 2 * next.offset);
        }
        const float* angles = part.angles(shape);
        const Halves x = part.read(part.in(input)), dout = part.read(part.in(gradients));
        const Halves dnormed = turned(dout, part.read(angles), -1);

        const float scale = rsqrtf(head_mean(shape, x, x) + shape.epsilon);
        Halves dx = product(scale, dnormed, gain);
        const float along_x = head_mean(shape, dx, x) * scale * scale;
        if (part.count <= 0) continue;
#pragma unroll
        for (int i = 0; i < pack_size; ++i) {
            dx.first[i] -= along_x * x.first[i];
            dx.second[i] -= along_x * x.second[i];
        }
        part.write(part.in(out), dx, writer);
        const Halves term = product(scale, dnormed, x);
        dgain.first += term.first;
        dgain.second += term.second;
    }
    writer.report();
    dgain = {sum_over_y(dgain.first), sum_over_y(dgain.second)};
    if (threadIdx.y == 0) any_head.write(parts + blockIdx.x * shape.head_size, dgain);
}

template <class Out>
void backward(const Queue& queue, const RotaryBackward& op, const Tensor& out) {
    const Rotary& forward = op.forward;
    const int64_t head_size = forward.angles.cols, query_cols = forward.query_heads * head_size;
    if (!forward.query_gain) {
        const RotaryShape shape(forward, op.dx.rows, op.dx.cols / head_size);
        return launch_overlapped(turn_back_kernel<Out>, shape.blocks(), shape.block(), 0, queue, shape, op.dx,
                                 out);
    }
    const auto through_norm = [&](int64_t first, int64_t cols, const Tensor& gain, const Tensor& dgain) {
        const RotaryShape shape(forward, op.dx.rows, cols / head_size);
        const int blocks = std::min<int64_t>(shape.blocks(), normed_blocks * queue.multiprocessors);
        launch_overlapped(normed_backward_kernel<Out>, blocks, shape.block(), 0, queue, shape,
                          forward.x.col_range(first, cols), gain.as<BF16>(), op.dx.col_range(first, cols),
                          out.col_range(first, cols), static_cast<float*>(queue.workspace));
        add_parts(queue, blocks, head_size, {dgain.as<float>()});
    };
    through_norm(0, query_cols, forward.query_gain, op.dquery_gain);
    through_norm(query_cols, op.dx.cols - query_cols, forward.key_gain, op.dkey_gain);
}

}  // namespace

void launch(const Queue& queue, const Rotary& op) {
    if (op.out.rows == 0) return;
    const RotaryShape shape(op, op.out.rows, op.out.cols / op.angles.cols);
    launch_overlapped(rotary_kernel, shape.blocks(), shape.block(), 0, queue, shape, op.x, op.query_heads,
                      op.query_gain.as<BF16>(), op.key_gain.as<BF16>(), op.out);
}

void launch(const Queue& queue, const RotaryBackward& op) {
    if (op.dx.rows == 0) return;
    op.dx_fp8 ? backward<E5M2>(queue, op, op.dx_fp8) : backward<BF16>(queue, op, op.dx);
}
