// Embedding look-up and its gradient.
//
// The gradient sorts the rows by table entry, so that each entry's rows form one run, and cuts the sorted
// order into equal chunks. A frequent token is then shared among many blocks, with no atomic additions.
#include <algorithm>

#include "kernels/cuda/vectors.cuh"

namespace {

__global__ void embed_kernel(const int32_t* tokens, const int32_t* positions, Rows<BF16> table,
                             Rows<BF16> position_table, Rows<BF16> out, int64_t rows, int width) {
    const auto [row, col] = this_threads_pack(width);
    if (row >= rows) return;
    const Packed position = position_table ? load(position_table[positions[row]] + col) : Packed{};
    Floats sum = load(table[tokens[row]] + col);
    sum += position;
    store(out[row] + col, sum);
}

// A table entry above a row number. No two are equal, so a key's sorted place is the count of smaller ones.
using Key = uint64_t;
__device__ uint32_t entry_of(Key key) { return key >> 32; }
__device__ uint32_t row_of(Key key) { return uint32_t(key); }

constexpr int tile_keys = 1024, chunk_keys = 32;
constexpr int most_keys = 64 * tile_keys;  // in one sort, whose merge grows with the square of its tiles

// Keys past the last row sort after all others.
__global__ void __launch_bounds__(tile_keys) sort_tiles_kernel(const int32_t* indices, int rows, Key* tiles) {
    __shared__ Key keys[tile_keys];
    const int row = blockIdx.x * tile_keys + threadIdx.x;
    const Key key = keys[threadIdx.x] = Key(row < rows ? indices[row] : -1) << 32 | row;
    __syncthreads();
    int smaller = 0;
#pragma unroll 16
    for (const Key other : keys) smaller += other < key;
    tiles[blockIdx.x * tile_keys + smaller] = key;
}

__global__ void merge_tiles_kernel(const Key* tiles, int tile_count, Key* sorted) {
    const Key key = tiles[blockIdx.x * block_threads + threadIdx.x];
    int smaller = 0;
#pragma unroll 4
    for (int tile = 0; tile < tile_count; ++tile) {
        const Key* keys = tiles + tile * tile_keys;
        int place = 0;
#pragma unroll
        for (int step = tile_keys / 2; step > 0; step /= 2) place += keys[place + step - 1] < key ? step : 0;
        smaller += place + (keys[place] < key);
    }
    sorted[smaller] = key;
}

__device__ void add_to(float* total, Floats sum) {
    sum += load(total);
    store(total, sum);
}

// Whether the chunk begins in the middle of a run.
__device__ bool continues_run(const Key* sorted, int chunk) {
    return chunk > 0 && entry_of(sorted[chunk * chunk_keys - 1]) == entry_of(sorted[chunk * chunk_keys]);
}

// The chunk where a run begins adds its share to the table. Later chunks leave theirs in `carries`.
__global__ void add_runs_kernel(const Key* sorted, int rows, Rows<BF16> dout, int width, Rows<float> dtable,
                                Rows<float> carries) {
    constexpr int in_flight = 8;
    const auto [chunk, col] = this_threads_pack(width);
    if (chunk * chunk_keys >= rows) return;
    const int begin = chunk * chunk_keys, end = min(begin + chunk_keys, rows);

    bool carrying = continues_run(sorted, chunk);
    Floats sum{};
    for (int first = begin; first < end; first += in_flight) {
        Packed packs[in_flight];
#pragma unroll
        for (int i = 0; i < in_flight; ++i)
            packs[i] = load(dout[row_of(sorted[min(first + i, end - 1)])] + col);
#pragma unroll
        for (int i = 0; i < in_flight; ++i) {
            const int at = first + i;
            if (at >= end) break;
            sum += packs[i];
            const uint32_t entry = entry_of(sorted[at]);
            if (at + 1 < end && entry_of(sorted[at + 1]) == entry) continue;
            if (carrying) {
                store(carries[chunk] + col, sum);
            } else {
                add_to(dtable[entry] + col, sum);
            }
            carrying = false;
            sum = {};
        }
    }
}

// The first chunk that carried for a run adds all of that run's carries.
__global__ void add_carries_kernel(const Key* sorted, int chunks, int width, Rows<float> dtable,
                                   Rows<float> carries) {
    const auto [chunk, col] = this_threads_pack(width);
    if (chunk >= chunks || !continues_run(sorted, chunk)) return;
    const auto first_entry = [&](int of_chunk) { return entry_of(sorted[of_chunk * chunk_keys]); };
    const uint32_t entry = first_entry(chunk);
    if (first_entry(chunk - 1) == entry && continues_run(sorted, chunk - 1)) return;

    int last = chunk;
    for (int step = most_keys / chunk_keys / 2; step > 0; step /= 2) {
        if (last + step < chunks && first_entry(last + step) == entry) last += step;
    }
    Floats sum{};
#pragma unroll 8
    for (int carrier = chunk; carrier <= last; ++carrier) sum += load(carries[carrier] + col);
    add_to(dtable[entry] + col, sum);
}

}  // namespace

void launch(const Queue& queue, const Embed& op) {
    if (op.out.rows == 0) return;
    require_packs(op.table, op.position_table, op.out);
    launch_kernel(embed_kernel, blocks_for_packs(op.out.rows, op.out.cols), block_threads, 0, queue,
                  op.tokens.as<int32_t>(), op.positions.as<int32_t>(), op.table, op.position_table, op.out,
                  op.out.rows, op.out.cols);
}

void launch(const Queue& queue, const EmbedBackward& op) {
    require_packs(op.dout, op.dtable);
    const int64_t width = op.dout.cols;
    Key *tiles = static_cast<Key*>(queue.workspace), *sorted = tiles + most_keys;
    const int64_t carry_bytes = Queue::workspace_bytes - 2 * most_keys * sizeof(Key);
    const Tensor carries{sorted + most_keys, Type::f32, carry_bytes / size_of(Type::f32) / width, width};

    const int64_t most_rows = std::min<int64_t>(most_keys, carries.rows * chunk_keys);
    for (int64_t first = 0; first < op.dout.rows; first += most_rows) {
        const int rows = std::min(most_rows, op.dout.rows - first);
        const int tile_count = ceil_div(rows, tile_keys), chunks = ceil_div(rows, chunk_keys);
        launch_kernel(sort_tiles_kernel, tile_count, tile_keys, 0, queue, op.indices.as<int32_t>() + first,
                      rows, tiles);
        launch_kernel(merge_tiles_kernel, tile_count * tile_keys / block_threads, block_threads, 0, queue,
                      tiles, tile_count, sorted);
        const unsigned blocks = blocks_for_packs(chunks, width);
        launch_kernel(add_runs_kernel, blocks, block_threads, 0, queue, sorted, rows,
                      op.dout.row_range(first, rows), width, op.dtable, carries);
        launch_kernel(add_carries_kernel, blocks, block_threads, 0, queue, sorted, chunks, width, op.dtable,
                      carries);
    }
}
