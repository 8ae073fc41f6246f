// Gathers, scatters, scales and casts rows of any length and alignment.
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/vectors.cuh"

namespace {

template <class From, class To>
__global__ void copy_rows_kernel(Rows<From> from, Rows<To> to, const int32_t* from_rows,
                                 const int32_t* to_rows, const float* scales, int64_t count, int64_t cols) {
    await_earlier_kernels();
    const auto [row, col] = this_threads_pack(cols);
    if (row >= count) return;
    const float scale = scales ? scales[row] : 1;
    To* target = to[to_rows ? to_rows[row] : row] + col;
    Floats pack = load(from[from_rows ? from_rows[row] : row] + col, cols - col);
#pragma unroll
    for (int i = 0; i < pack_size; ++i) pack[i] *= scale;
    store(target, pack, cols - col);
}

template <class From, class To>
void copy_rows(const Queue& queue, const CopyRows& op) {
    const int64_t count = op.from_rows ? op.from_rows.size() : op.to_rows ? op.to_rows.size() : op.from.rows;
    if (count * op.from.cols == 0) return;
    launch_overlapped(copy_rows_kernel<From, To>, blocks_for_packs(count, op.from.cols), block_threads, 0,
                      queue, op.from, op.to, op.from_rows.as<int32_t>(), op.to_rows.as<int32_t>(),
                      op.scales.as<float>(), count, op.from.cols);
}

template <class From>
void copy_rows_from(const Queue& queue, const CopyRows& op) {
    op.to.type == Type::f32 ? copy_rows<From, float>(queue, op) : copy_rows<From, BF16>(queue, op);
}

}  // namespace

void launch(const Queue& queue, const CopyRows& op) {
    op.from.type == Type::f32 ? copy_rows_from<float>(queue, op) : copy_rows_from<BF16>(queue, op);
}
