// Gathers, scatters, scales and casts rows of any length and alignment.
#include "kernels/cuda/fp8_rows.cuh"
#include "kernels/cuda/overlap.cuh"

namespace {

template <class From, class To>
struct Copy {
    ScaledRows<From> from;
    ScaledRows<To> to;
    const int32_t *from_rows, *to_rows;
    const float* scales;
    int64_t count, cols;

    explicit Copy(const CopyRows& op)
        : from(op.from),
          to(op.to),
          from_rows(op.from_rows.as<int32_t>()),
          to_rows(op.to_rows.as<int32_t>()),
          scales(op.scales.as<float>()),
          count(from_rows ? op.from_rows.size()
                : to_rows ? op.to_rows.size()
                          : op.from.rows),
          cols(op.from.cols) {}

    __device__ const From* source(int64_t row) const { return from[from_rows ? from_rows[row] : row]; }
    __device__ To* target(int64_t row) const { return to[to_rows ? to_rows[row] : row]; }

    __device__ Floats scaled(Floats pack, int64_t row) const {
        const float scale = (scales ? scales[row] : 1) * from.unit();
#pragma unroll
        for (int i = 0; i < pack_size; ++i) pack[i] *= scale;
        return pack;
    }
};

template <class From, class To>
__global__ void copy_rows_kernel(const Copy<From, To> copy) {
    await_earlier_kernels();
    const auto [row, col] = this_threads_pack(copy.cols);
    if (row >= copy.count) return;
    const int64_t left = copy.cols - col;
    store(copy.target(row) + col, copy.scaled(load(copy.source(row) + col, left), row), left);
}

// The kernels that write a twin give a block a tile, and a thread one pack from each of a few of its rows.
struct Tile {
    static constexpr int rows = 64, cols = 128;
    static constexpr int across = cols / pack_size, down = block_threads / across, packs = rows / down;
    int64_t first_row = int64_t(blockIdx.x) * rows, first_col = int64_t(blockIdx.y) * cols;

    __device__ int row(int pack) const { return pack * down + threadIdx.y; }
    __device__ int col() const { return threadIdx.x * pack_size; }
    __device__ int width(int64_t matrix_cols) const {
        return std::min<int64_t>(+cols, matrix_cols - first_col);
    }

    template <class Kernel, class... Arguments>
    static void launch(const Queue& queue, Kernel kernel, const Tensor& out, const Arguments&... arguments) {
        const Band band(out, rows, cols);
        launch_overlapped(kernel, dim3(ceil_div(out.rows, rows), ceil_div(out.cols, cols)),
                          dim3(across, down), band.shared_bytes(), queue, band, arguments...);
    }
};

template <class From>
__global__ void __launch_bounds__(block_threads)
    round_rows_kernel(const Band band, const Copy<From, E4M3> copy) {
    const Tile tile;
    const int64_t col = tile.first_col + tile.col();
    await_earlier_kernels();
    decltype(load(copy.from.data)) packs[Tile::packs];
#pragma unroll
    for (int p = 0; p < Tile::packs; ++p) {
        const int64_t row = tile.first_row + tile.row(p);
        if (row < copy.count && col < copy.cols) packs[p] = load(copy.source(row) + col);
    }
    Writer write(copy.to);
#pragma unroll
    for (int p = 0; p < Tile::packs; ++p) {
        const int64_t row = tile.first_row + tile.row(p);
        if (row >= copy.count || col >= copy.cols) continue;
        band.keep(tile.row(p), tile.col(), write(copy.target(row) + col, copy.scaled(packs[p], row)));
    }
    band.write_twin(tile.first_row, tile.first_col, tile.width(copy.cols));
    write.report();
}

__global__ void __launch_bounds__(block_threads)
    transpose_kernel(const Band band, const uint8_t* bytes, int64_t stride, int64_t rows, int64_t cols) {
    const Tile tile;
    const int64_t col = tile.first_col + tile.col();
    await_earlier_kernels();
    uint2 packs[Tile::packs] = {};
#pragma unroll
    for (int p = 0; p < Tile::packs; ++p) {
        const int64_t row = tile.first_row + tile.row(p);
        if (row < rows && col < cols) packs[p] = *reinterpret_cast<const uint2*>(bytes + row * stride + col);
    }
#pragma unroll
    for (int p = 0; p < Tile::packs; ++p) band.keep(tile.row(p), tile.col(), packs[p]);
    band.write_twin(tile.first_row, tile.first_col, tile.width(cols));
}

template <class From, class To>
void copy_rows(const Queue& queue, const CopyRows& op) {
    const Copy<From, To> copy(op);
    if (copy.count * copy.cols == 0) return;
    if constexpr (is_fp8(type_of<To>)) {
        require_packs(op.from, op.to);
        Tile::launch(queue, round_rows_kernel<From>, op.to.row_range(0, copy.count), copy);
    } else {
        launch_overlapped(copy_rows_kernel<From, To>, blocks_for_packs(copy.count, copy.cols), block_threads,
                          0, queue, copy);
    }
}

template <class From>
void copy_rows_from(const Queue& queue, const CopyRows& op) {
    if (is_fp8(op.to.type)) return copy_rows<From, E4M3>(queue, op);
    op.to.type == Type::f32 ? copy_rows<From, float>(queue, op) : copy_rows<From, BF16>(queue, op);
}

}  // namespace

void launch(const Queue& queue, const CopyRows& op) {
    if (is_fp8(op.from.type)) return copy_rows_from<E4M3>(queue, op);
    op.from.type == Type::f32 ? copy_rows_from<float>(queue, op) : copy_rows_from<BF16>(queue, op);
}

void write_twin(const Queue& queue, const Tensor& matrix, int padding) {
    Tensor padded = matrix;
    padded.rows = round_up(matrix.rows, padding);
    Tile::launch(queue, transpose_kernel, padded, static_cast<const uint8_t*>(matrix.data), matrix.stride,
                 matrix.rows, matrix.cols);
}
