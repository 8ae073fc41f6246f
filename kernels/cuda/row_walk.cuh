// For kernels whose blocks stay on their multiprocessors and walk over many rows, holding each in registers.
// Whole warps along x share a row, and y counts rows. Each thread has `packs` packs of it.
#pragma once

#include "kernels/cuda/vectors.cuh"

// How many blocks the card holds at once.
template <class Kernel>
int resident_blocks(const Queue& queue, Kernel kernel, dim3 block, int shared_bytes) {
    int each = 0;
    allow_shared_bytes(kernel, shared_bytes);
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, block.x * block.y, shared_bytes),
          "sizing a grid");
    return each * queue.multiprocessors;
}

// Where this thread's p-th pack lies in a row.
template <int packs>
__device__ int column(int p) {
    return (threadIdx.x / warp_lanes * packs * warp_lanes + threadIdx.x % warp_lanes) * pack_size +
           p * warp_lanes * pack_size;
}

// The blocks take bands of rows in turn, from last to first. The matmul before has just left the last rows in
// the cache, and the one after begins with the first.
class RowWalk {
public:
    // `height` is a power of two that blockDim.y divides.
    __device__ RowWalk(int rows, int height)
        : first(((rows - 1) & -height) - blockIdx.x * height), rows_(rows), height_(height) {}

    int first, place = threadIdx.y;  // the band's first row, and this thread's within it

    __device__ int row() const { return first + place; }
    __device__ bool done() const { return first < 0; }

    // A thread still joins the barriers where its row lies past the end.
    __device__ bool has_row() const { return unsigned(row()) < rows_; }

    // Says whether that was the end of a band.
    __device__ bool advance() {
        place += blockDim.y;
        if (place < height_) return false;
        place -= height_;
        first -= gridDim.x * height_;
        return true;
    }

private:
    int rows_, height_;
};

template <int count>
struct Matrices {
    Rows<BF16> each[count];
};

// Copies a thread's packs of its next `depth` rows into shared memory while it works on this one. That keeps
// memory busy with few warps and no registers. A thread reads only what it fetched, so no barrier is needed.
// Whatever does not exist reads as zero: a matrix, a row or a column.
template <int packs, int count, int depth>
class RowQueue {
    static constexpr int slot_packs = count * packs * warp_lanes;

public:
    static constexpr int thread_bytes = depth * count * packs * sizeof(Packed);

    __device__ RowQueue(const Matrices<count>& from, int width, RowWalk walk, void* shared)
        : from_(from),
          width_(width),
          ahead_(walk),
          slots_(static_cast<uint4*>(shared) + lane_index() +
                 (threadIdx.y * blockDim.x + threadIdx.x) / warp_lanes * depth * slot_packs) {
#pragma unroll
        for (int slot = 0; slot < depth; ++slot) fetch(slots_ + slot * slot_packs);
    }

    __device__ void take(Packed (&rows)[count][packs]) {
        uint4* const slot = slots_ + oldest_ * slot_packs;
        asm volatile("cp.async.wait_group %0;" ::"n"(depth - 1) : "memory");
#pragma unroll
        for (int i = 0; i < count * packs; ++i)
            rows[i / packs][i % packs] = load(reinterpret_cast<const BF16*>(slot + i * warp_lanes));
        fetch(slot);
        oldest_ = (oldest_ + 1) % depth;
    }

private:
    __device__ void fetch(uint4* slot) {
#pragma unroll
        for (int matrix = 0; matrix < count; ++matrix) {
            const BF16* const first = from_.each[matrix][ahead_.row()] + column<packs>(0);
            const int width = from_.each[matrix] && ahead_.has_row() ? width_ : 0;
#pragma unroll
            for (int p = 0; p < packs; ++p) {
                copy_async(shared_address(slot + (matrix * packs + p) * warp_lanes),
                           first + p * warp_lanes * pack_size, column<packs>(p) < width);
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        ahead_.advance();
    }

    const Matrices<count>& from_;
    int width_;
    RowWalk ahead_;
    uint4* slots_;
    unsigned oldest_ = 0;
};

// As `sum_over_x`, for up to four values. Calls take turns between two buffers, so each needs one barrier.
class RowSums {
public:
    template <class... Values>
    __device__ void operator()(Values&... values) {
        ((values = warp_sum(values)), ...);
        if (blockDim.x == warp_lanes) return;

        __shared__ float4 by_warp[2][block_threads / warp_lanes];
        const int warps = blockDim.x / warp_lanes;
        float4* const parts = by_warp[turn_ ^= 1] + threadIdx.y * warps;
        if (lane_index() == 0) parts[threadIdx.x / warp_lanes] = {values...};
        __syncthreads();
        const auto add = [&](float4 part) {
            const float each[] = {part.x, part.y, part.z, part.w}, *next = each;
            ((values += *next++), ...);
        };
        ((values = -0.0f), ...);
        add(parts[0]), add(parts[1]);
#pragma unroll 1
        for (int warp = 2; warp < warps; ++warp) add(parts[warp]);
    }

private:
    int turn_ = 0;
};
