// Rotary positions, with the optional RMSNorm of each head before them.
//
// A few lanes along x share a head. Each holds a pack from its first half and the partners from its second.
// They take a few heads of one row at once, which keeps more loads in flight and shares the row's angles.
#include <algorithm>
#include <bit>

#include "kernels/cuda/fp8_rows.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/sum.cuh"

namespace {

template <class Pack>
struct HalvesOf {
    Pack first, second;

    __device__ HalvesOf<Floats> widened() const { return {first, second}; }
};
using Halves = HalvesOf<Floats>;

constexpr int most_lanes = 8;

struct RotaryShape {
    int rows, heads, query_heads, head_size;
    const int32_t* positions;
    Rows<float> angles;
    const BF16 *query_gain, *key_gain;
    float epsilon, per_element;

    RotaryShape(const Rotary& op, const Tensor& like_x)
        : rows(like_x.rows),
          heads(like_x.cols / op.angles.cols),
          query_heads(op.query_heads),
          head_size(op.angles.cols),
          positions(op.positions.as<int32_t>()),
          angles(op.angles),
          query_gain(op.query_gain.as<BF16>()),
          key_gain(op.key_gain.as<BF16>()),
          epsilon(op.epsilon),
          per_element(1.0f / head_size) {
        require(block().x <= most_lanes, "the GPU takes heads up to ", 2 * most_lanes * pack_size,
                " wide, not ", head_size, "; use --device cpu");
    }

    bool ragged() const { return head_size / 2 % pack_size != 0; }
    dim3 block() const {
        const unsigned lanes = std::bit_ceil(unsigned(ceil_div(head_size / 2, pack_size)));
        return {lanes, block_threads / lanes};
    }
    int64_t blocks(int group_size) const { return ceil_div(rows * ceil_div(heads, group_size), block().y); }
};

// One thread's part of the index-th group of the heads in [begin, end), counting along the rows from the
// last, which the cache still holds. Its part of a head that does not exist is empty. Unless `ragged`, half a
// head is whole packs.
template <int size, bool ragged>
class HeadGroup {
public:
    __device__ HeadGroup(const RotaryShape& shape, unsigned index, int begin, int end)
        : row_(shape.rows - 1 - index / ceil_div(end - begin, size)),
          first_(begin + index % ceil_div(end - begin, size) * size),
          end_(row_ < 0 ? 0 : end),
          half_(shape.head_size / 2) {}

    __device__ int head(int i) const { return first_ + i; }
    __device__ int count(int i) const { return head(i) < end_ ? half_ - offset() : 0; }

    template <class Element>
    __device__ Element* in(Rows<Element> matrix, int i) const {
        return matrix[row_] + head(i) * 2 * half_;
    }
    template <class Element>
    __device__ auto read(const Element* from, int i) const {
        using Both = HalvesOf<decltype(load(from))>;
        const Element *const first = from + offset(), *const second = first + half_;
        if (ragged) return Both{load(first, count(i)), load(second, count(i))};
        return count(i) > 0 ? Both{load(first), load(second)} : Both{};
    }
    __device__ void read_all(HalvesOf<Packed> (&to)[size], Rows<BF16> matrix) const {
#pragma unroll
        for (int i = 0; i < size; ++i) to[i] = read(in(matrix, i), i);
    }
    template <class Element>
    __device__ void write(Writer<Element>& writer, Element* to, const Halves& x, int i) const {
        Element *const first = to + offset(), *const second = first + half_;
        if (ragged) {
            writer(first, x.first, count(i)), writer(second, x.second, count(i));
        } else if (count(i) > 0) {
            writer(first, x.first), writer(second, x.second);
        }
    }
    __device__ int position(const RotaryShape& shape) const { return row_ < 0 ? 0 : shape.positions[row_]; }

private:
    __device__ static int offset() { return threadIdx.x * pack_size; }

    int row_, first_, end_, half_;
};

__device__ Halves operator*(Halves x, const Halves& y) {
#pragma unroll
    for (int i = 0; i < pack_size; ++i) x.first[i] *= y.first[i], x.second[i] *= y.second[i];
    return x;
}

__device__ Halves operator*(Halves x, float factor) {
#pragma unroll
    for (int i = 0; i < pack_size; ++i) x.first[i] *= factor, x.second[i] *= factor;
    return x;
}

__device__ Halves operator+(Halves x, const Halves& y) {
    x.first += y.first, x.second += y.second;
    return x;
}

// The mean of x * y over the whole head.
__device__ float head_mean(const RotaryShape& shape, const Halves& x, const Halves& y) {
    float first = 0, second = 0;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) first += x.first[i] * y.first[i], second += x.second[i] * y.second[i];
    float sum = first + second;
#pragma unroll
    for (int distance = most_lanes / 2; distance > 0; distance /= 2) {  // warp_sum would branch at each step
        const float other = __shfl_xor_sync(~0u, sum, distance);
        sum += distance < blockDim.x ? other : 0;
    }
    return sum * shape.per_element;
}

// `direction` is 1, or -1 to turn back.
__device__ Halves turned(Halves x, const Halves& angles, float direction) {
#pragma unroll
    for (int i = 0; i < pack_size; ++i)
        turn(x.first[i], x.second[i], angles.first[i], direction * angles.second[i]);
    return x;
}

// Turns the heads, or turns their gradients back.
constexpr int turned_heads = 2;
template <class Out, bool normed, bool ragged>
__global__ void __launch_bounds__(block_threads)
    turn_kernel(RotaryShape shape, Rows<BF16> input, float direction, ScaledRows<Out> out) {
    const HeadGroup<turned_heads, ragged> group(shape, blockIdx.x * blockDim.y + threadIdx.y, 0, shape.heads);
    await_earlier_kernels();
    Writer writer(out);
    const int position = group.position(shape);
    HalvesOf<Packed> heads[turned_heads];
    group.read_all(heads, input);
    const Halves angles = group.read(shape.angles[position], 0);
#pragma unroll
    for (int i = 0; i < turned_heads; ++i) {
        Halves x = heads[i].widened();
        if (normed) {
            const auto gain =
                group.read(group.head(i) < shape.query_heads ? shape.query_gain : shape.key_gain, 0);
            x = x * rsqrtf(head_mean(shape, x, x) + shape.epsilon) * gain.widened();
        }
        group.write(writer, group.in(out, i), turned(x, angles, direction), i);
    }
    writer.report();
}

// Turns back, then goes back through the norm. A block walks over many query heads and then over many key
// heads, and leaves its part of each gain's gradient.
constexpr int normed_heads = 2;
constexpr int normed_blocks = 2;  // on each multiprocessor
template <class Out, bool ragged>
__global__ void __launch_bounds__(block_threads, normed_blocks)
    normed_backward_kernel(RotaryShape shape, Rows<BF16> input, Rows<BF16> gradients, ScaledRows<Out> out,
                           ScaledRows<float> parts) {
    using Group = HeadGroup<normed_heads, ragged>;
    await_earlier_kernels();
    Writer writer(out);
#pragma unroll 1
    for (int keys = 0; keys < 2; ++keys) {
        const int begin = keys ? shape.query_heads : 0, end = keys ? shape.heads : shape.query_heads;
        const Group any_group(shape, 0, begin, end);
        const auto gain = any_group.read(keys ? shape.key_gain : shape.query_gain, 0);
        Halves dgain{};
        const unsigned step = gridDim.x * blockDim.y,
                       groups = shape.rows * ceil_div(end - begin, normed_heads);
        for (unsigned first = blockIdx.x * blockDim.y; first < groups; first += step) {
            const Group group(shape, first + threadIdx.y, begin, end);
            const int position = group.position(shape);
            HalvesOf<Packed> inputs[normed_heads], douts[normed_heads];
            group.read_all(inputs, input);
            group.read_all(douts, gradients);
            const Halves angles = group.read(shape.angles[position], 0);
#pragma unroll
            for (int h = 0; h < normed_heads; ++h) {
                const Halves x = inputs[h].widened(), dnormed = turned(douts[h].widened(), angles, -1);
                const Halves g = dnormed * gain.widened();
                const float scale = rsqrtf(head_mean(shape, x, x) + shape.epsilon);
                const float along_x = head_mean(shape, g, x) * scale * scale;
                if (group.count(h) <= 0) continue;
                const Halves normalised = x * scale;
                dgain = dgain + dnormed * normalised;
                group.write(writer, group.in(out, h), g * scale + normalised * -along_x, h);
            }
        }
        dgain = {sum_over_y(dgain.first), sum_over_y(dgain.second)};
        Writer part_writer(parts);
        if (threadIdx.y == 0) any_group.write(part_writer, parts[keys * gridDim.x + blockIdx.x], dgain, 0);
    }
    writer.report();
}

template <class Out, bool normed>
void turn_heads(const Queue& queue, const RotaryShape& shape, Tensor x, float direction, Tensor out) {
    launch_overlapped(shape.ragged() ? turn_kernel<Out, normed, true> : turn_kernel<Out, normed, false>,
                      shape.blocks(turned_heads), shape.block(), 0, queue, shape, x, direction, out);
}

template <class Out>
void backward(const Queue& queue, const RotaryBackward& op, const Tensor& out) {
    const RotaryShape shape(op.forward, op.dx);
    if (!shape.query_gain) return turn_heads<Out, false>(queue, shape, op.dx, -1, out);
    const int blocks = std::min<int64_t>(shape.blocks(normed_heads), normed_blocks * queue.multiprocessors);
    const Tensor parts{queue.workspace, Type::f32, 2 * blocks, shape.head_size};
    launch_overlapped(shape.ragged() ? normed_backward_kernel<Out, true> : normed_backward_kernel<Out, false>,
                      blocks, shape.block(), 0, queue, shape, op.forward.x, op.dx, out, parts);
    add_parts(queue, blocks, shape.head_size, {op.dquery_gain.as<float>(), op.dkey_gain.as<float>()});
}

}  // namespace

void launch(const Queue& queue, const Rotary& op) {
    if (op.out.rows == 0) return;
    (op.query_gain ? turn_heads<BF16, true> : turn_heads<BF16, false>)(queue, {op, op.out}, op.x, 1, op.out);
}

void launch(const Queue& queue, const RotaryBackward& op) {
    if (op.dx.rows == 0) return;
    op.dx_fp8 ? backward<E5M2>(queue, op, op.dx_fp8) : backward<BF16>(queue, op, op.dx);
}
