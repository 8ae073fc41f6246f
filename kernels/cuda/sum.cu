// Sums over many blocks, in an order that never changes.
#include "kernels/cuda/sum.cuh"

#include <algorithm>

#include "kernels/cuda/fp8_rows.cuh"
#include "kernels/cuda/overlap.cuh"

namespace {

// Threads along x take columns, and along y parts. Then each warp finishes one column.
__global__ void add_parts_kernel(const float* all_parts, int parts, int width,
                                 const __grid_constant__ Totals totals) {
    await_earlier_kernels();
    float* total = totals.vectors[blockIdx.y];
    if (!total) return;
    const float* own_parts = all_parts + int64_t(blockIdx.y) * parts * width;
    const int first = blockIdx.x * warp_lanes;

    float sum = 0;
    if (first + threadIdx.x < width) {
#pragma unroll 8
        for (int part = threadIdx.y; part < parts; part += warp_lanes) {
            sum += own_parts[part * width + first + threadIdx.x];
        }
    }
    __shared__ float sums[warp_lanes][warp_lanes + 1];
    sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    sum = warp_sum(sums[threadIdx.x][threadIdx.y]);
    if (threadIdx.x == 0 && first + threadIdx.y < width) total[first + threadIdx.y] += sum;
}

template <class Element>
__global__ void column_sums_kernel(ScaledRows<Element> x, int64_t rows, int cols, float* parts) {
    constexpr int in_flight = 8;
    const int col = (blockIdx.x * blockDim.x + threadIdx.x) * pack_size, step = gridDim.y * blockDim.y;
    Floats sums{};
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < rows && col < cols;
         row += in_flight * step) {
        decltype(load(x.data)) packs[in_flight] = {};
#pragma unroll
        for (int i = 0; i < in_flight; ++i) {
            if (row + i * step < rows) packs[i] = load(x[row + i * step] + col);
        }
#pragma unroll
        for (const auto& pack : packs) sums += pack;
    }
#pragma unroll
    for (float& sum : sums.values) sum *= x.unit();
    sums = sum_over_y(sums);
    if (threadIdx.y == 0 && col < cols) store(parts + blockIdx.y * cols + col, sums);
}

// The block's sum of the packs at `first`, `first + step`, and so on.
template <class Element>
__device__ float block_total(const Element* x, int64_t size, int64_t first, int64_t step, bool squares) {
    Floats sums{};
    for (int64_t at = first * pack_size; at < size; at += step * pack_size) {
        const Floats pack = load(x + at, size - at);
#pragma unroll
        for (int i = 0; i < pack_size; ++i) sums[i] += squares ? pack[i] * pack[i] : pack[i];
    }
    float sum = 0;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) sum += sums[i];
    sum_over_x(sum);
    return sum;
}

__global__ void row_sums_kernel(Rows<BF16> x, int64_t cols, float* totals) {
    const float sum = block_total(x[blockIdx.x], cols, threadIdx.x, block_threads, false);
    if (threadIdx.x == 0) totals[blockIdx.x] += sum;
}

__global__ void sum_kernel(const float* x, int64_t size, bool squares, float* parts) {
    const float sum =
        block_total(x, size, blockIdx.x * block_threads + threadIdx.x, gridDim.x * block_threads, squares);
    if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

}  // namespace

void add_parts(const Queue& queue, int parts, int width, const Totals& totals) {
    const dim3 grid(ceil_div(width, warp_lanes), std::size(totals.vectors));
    launch_overlapped(add_parts_kernel, grid, dim3(warp_lanes, warp_lanes), 0, queue,
                      static_cast<const float*>(queue.workspace), parts, width, totals);
}

void add_column_sums(const Queue& queue, const Tensor& x, const Tensor& total) {
    require_packs(x);
    const dim3 block(warp_lanes, block_threads / warp_lanes);
    const int strips = ceil_div(x.cols, warp_lanes * pack_size);
    const int parts = std::clamp<int64_t>(4 * queue.multiprocessors / strips, 1, ceil_div(x.rows, block.y));
    const auto run = [&](auto kernel) {
        launch_kernel(kernel, dim3(strips, parts), block, 0, queue, x, x.rows, x.cols,
                      static_cast<float*>(queue.workspace));
    };
    is_fp8(x.type) ? run(column_sums_kernel<E5M2>) : run(column_sums_kernel<BF16>);
    add_parts(queue, parts, x.cols, {total.as<float>()});
}

void add_row_sums(const Queue& queue, const Tensor& x, const Tensor& total) {
    launch_kernel(row_sums_kernel, x.rows, block_threads, 0, queue, x, x.cols, total.as<float>());
}

void launch(const Queue& queue, const Sum& op) {
    if (op.x.size() == 0) return;
    const int parts = std::min<int>(blocks_for_packs(1, op.x.size()), 6 * queue.multiprocessors);
    launch_kernel(sum_kernel, parts, block_threads, 0, queue, op.x.as<float>(), op.x.size(), op.squares,
                  static_cast<float*>(queue.workspace));
    add_parts(queue, parts, 1, {op.total.as<float>()});
}

void launch(const Queue& queue, const Zero& op) {
    check(cudaMemsetAsync(op.out.data, 0, op.out.bytes(), queue.stream), "clearing memory");
}
