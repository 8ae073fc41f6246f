// Muon's passes over memory. One launch covers many matrices, with a warp for each row.
#include "kernels/cuda/cublas.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/vectors.cuh"

namespace {

constexpr int block_rows = block_threads / warp_lanes;

// The matrices lie anywhere. Their directions are one stack.
struct Matrices {
    struct One {
        const float* gradients;
        float *master, *mean;
        BF16* weights;
        float rate;
    } each[most_muon_matrices];
    BF16* directions;
    int rows, cols;

    Matrices(const std::vector<MuonMatrix>& matrices, const Tensor& stack)
        : directions(stack.as<BF16>()), rows(matrices[0].master.rows), cols(stack.cols) {
        One* next = each;
        for (const auto& [gradients, master, mean, weights, rate] : matrices) {
            require_packs(gradients, master, mean, weights);
            *next++ = {gradients.as<float>(), master.as<float>(), mean.as<float>(), weights.as<BF16>(), rate};
        }
    }

    dim3 grid(size_t count) const { return dim3(ceil_div(rows, block_rows), count); }
    __device__ BF16* direction() const { return directions + int64_t(blockIdx.y) * rows * cols; }

    // Calls body(offset) on each of this thread's packs.
    template <class Body>
    __device__ void for_packs(Body body) const {
        const int row = blockIdx.x * block_rows + threadIdx.x / warp_lanes;
        if (row >= rows) return;
        for (int col = threadIdx.x % warp_lanes * pack_size; col < cols; col += warp_lanes * pack_size)
            body(int64_t(row) * cols + col);
    }
};

// Leaves each block's sum of squares in `squares`.
__global__ void momentum_kernel(const __grid_constant__ Matrices matrices, float momentum,
                                const float* squared_norm, float clip, float* squares) {
    await_earlier_kernels();
    const float norm = sqrtf(*squared_norm);
    if (!isfinite(norm)) return;
    const float scale = clip_scale(norm, clip);
    const auto own = matrices.each[blockIdx.y];
    float sum = 0;
    matrices.for_packs([&](int64_t at) {
        Floats direction = load(own.gradients + at), mean = load(own.mean + at);
#pragma unroll
        for (int i = 0; i < pack_size; ++i) {
            direction[i] = nesterov_update(momentum, scale * direction[i], mean[i]);
            sum += direction[i] * direction[i];
        }
        store(own.mean + at, mean);
        store(matrices.direction() + at, direction);
    });
    sum_over_x(sum);
    if (threadIdx.x == 0) squares[blockIdx.y * gridDim.x + blockIdx.x] = sum;
}

__global__ void normalize_kernel(const __grid_constant__ Matrices matrices, const float* squares) {
    await_earlier_kernels();
    float sum = 0;
    for (int block = threadIdx.x; block < gridDim.x; block += block_threads)
        sum += squares[blockIdx.y * gridDim.x + block];
    sum_over_x(sum);
    const float factor = inverse_length(sum);
    matrices.for_packs([&](int64_t at) {
        Floats direction = load(matrices.direction() + at);
#pragma unroll
        for (int i = 0; i < pack_size; ++i) direction[i] *= factor;
        store(matrices.direction() + at, direction);
    });
}

__global__ void descend_kernel(const __grid_constant__ Matrices matrices, float rate, float kept,
                               const float* squared_norm) {
    await_earlier_kernels();
    if (!isfinite(*squared_norm)) return;
    const auto own = matrices.each[blockIdx.y];
    rate *= own.rate;
    matrices.for_packs([&](int64_t at) {
        const Floats direction = load(matrices.direction() + at);
        Floats master = load(own.master + at);
#pragma unroll
        for (int i = 0; i < pack_size; ++i) master[i] = kept * master[i] - rate * direction[i];
        store(own.master + at, master);
        store(own.weights + at, master);
    });
}

__global__ void diagonal_kernel(BF16* stack, int rows, int cols, float addend) {
    await_earlier_kernels();
    const int row = blockIdx.x * block_threads + threadIdx.x;
    if (row >= rows) return;
    BF16& element = stack[int64_t(row) * cols + row % cols];
    element = BF16(float(element) + addend);
}

}  // namespace

void launch(const Queue& queue, const Momentum& op) {
    const Matrices matrices(op.matrices, op.directions);
    const dim3 grid = matrices.grid(op.matrices.size());
    auto* squares = static_cast<float*>(queue.workspace);
    launch_overlapped(momentum_kernel, grid, block_threads, 0, queue, matrices, op.momentum,
                      op.squared_norm.as<float>(), op.clip, squares);
    launch_overlapped(normalize_kernel, grid, block_threads, 0, queue, matrices, squares);
}

void launch(const Queue& queue, const StackedMatmul& op) {
    queue.cublas->multiply(queue.stream, op);
    if (op.diagonal == 0) return;
    launch_overlapped(diagonal_kernel, ceil_div(op.out.rows, block_threads), block_threads, 0, queue,
                      op.out.as<BF16>(), int(op.out.rows), int(op.out.cols), op.diagonal);
}

void launch(const Queue& queue, const Descend& op) {
    const Matrices matrices(op.matrices, op.directions);
    launch_overlapped(descend_kernel, matrices.grid(op.matrices.size()), block_threads, 0, queue, matrices,
                      op.rate, op.kept, op.squared_norm.as<float>());
}
