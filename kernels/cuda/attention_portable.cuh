// The attention engine for Ampere, Ada and cards after Hopper: one warpgroup to a block, cp.async into two
// stages, and mma.sync. Its shared memory fits the 99 KiB of the smallest of them.
#pragma once

#include "kernels/cuda/attention_passes.cuh"
#include "kernels/cuda/device.cuh"

namespace attention {

__device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// d[16 x 8] += a[16 x 16] b[16 x 8]
__device__ __forceinline__ void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <class Pass, int HeadSize, int StepTokens>
class PortableEngine {
public:
    static constexpr int head_size = HeadSize, step_tokens = StepTokens;
    static constexpr bool relays = false;

    struct Shared {
        BF16 resident[Pass::resident_tiles][warpgroup_rows * HeadSize];
        BF16 streamed[2][2][StepTokens * HeadSize];
        float statistics[2][2][StepTokens];
        Scalings scalings;
    };
    static_assert(sizeof(Shared) <= 99 << 10);

    __device__ PortableEngine(const Problem& p, const Matrices& matrices)
        : p_(p),
          matrices_(matrices),
          place_(Pass::place(p, warpgroup_rows, blockIdx.x)),
          tokens_(Pass::visible(p, place_, warpgroup_rows, StepTokens)) {}

    __device__ void run() {
#pragma unroll
        for (int tile = 0; tile < Pass::resident_tiles; ++tile) {
            load_tile<warpgroup_rows>(shared_.resident[tile], matrices_.resident[tile], place_);
        }
        load_step(Pass::streamed(p_, place_, tokens_.begin, 0), 0);
        shared_.scalings.load(p_);
        await_copies();
        Pass::run(*this, p_, {place_.sequence, place_.head, place_.row + own_row()});
        shared_.scalings.report(p_);
    }

    template <class Body>
    __device__ void for_each_step(Body body) {
        const int heads = Pass::streamed_heads(p_);
        for (int stage = 0, next = tokens_.begin, nth = 0; nth < heads; stage ^= 1) {
            const int first = next;
            if ((next += StepTokens) >= tokens_.end) next = tokens_.begin, ++nth;
            if (nth < heads) load_step(Pass::streamed(p_, place_, next, nth), stage ^ 1);

            const auto& tiles = shared_.streamed[stage];
            const auto& statistics = shared_.statistics[stage];
            body(Step{
                first, {shared_address(tiles[0]), shared_address(tiles[1])}, statistics[0], statistics[1]});
            await_copies();
        }
    }

    __device__ void multiply_transposed(float (&out)[StepTokens / 2], int resident, uint32_t tile) const {
#pragma unroll
        for (float& value : out) value = 0;
#pragma unroll
        for (int depth = 0; depth < HeadSize; depth += 16) {
            uint32_t a[4], b[4];
            load_blocks(a, square_address<warpgroup_rows>(shared_address(shared_.resident[resident]),
                                                          own_row(), depth));
#pragma unroll
            for (int token = 0; token < StepTokens; token += 16) {
                load_blocks(b, square_address<StepTokens>(tile, token, depth));
                mma(out + token / 2, a, b[0], b[2]);
                mma(out + token / 2 + 4, a, b[1], b[3]);
            }
        }
    }

    __device__ void multiply_add(float (&out)[HeadSize / 2], uint32_t (&pairs)[StepTokens / 4],
                                 uint32_t tile) const {
#pragma unroll
        for (int token = 0; token < StepTokens; token += 16) {
#pragma unroll
            for (int col = 0; col < HeadSize; col += 16) {
                uint32_t b[4];
                load_blocks<true>(b, square_address<StepTokens>(tile, token, col));
                mma(out + col / 2, pairs + token / 4, b[0], b[1]);
                mma(out + col / 2 + 4, pairs + token / 4, b[2], b[3]);
            }
        }
    }

    __device__ void store(int output, const uint32_t (&pairs)[HeadSize / 4]) const {
        store_pairs(p_, p_.outputs[output], {place_.sequence, place_.head, place_.row + own_row()}, pairs);
    }

    __device__ Scaling& scaling(int output) const { return shared_.scalings.of[output]; }

    // These products are synchronous.
    template <int Pending, class... Results>
    __device__ void await(Results&...) const {}

private:
    __device__ static int own_row() { return threadIdx.x / 32 * warp_rows; }

    template <int Rows>
    __device__ void load_tile(BF16* to, const Tensor& matrix, Place from) const {
        constexpr int pieces = HeadSize / 8;
        const int col = threadIdx.x % pieces * 8;
#pragma unroll
        for (int first = 0; first < Rows; first += warpgroup_threads / pieces) {
            const int row = first + threadIdx.x / pieces;
            const bool present = from.row + row < p_.length && col < p_.head_size;
            copy_async(
                piece_address<Rows>(shared_address(to), row, col),
                present ? p_.row_of(matrix, {from.sequence, from.head, from.row + row}) + col : matrix.data,
                present);
        }
    }

    __device__ void load_step(Place from, int stage) const {
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
            load_tile<StepTokens>(shared_.streamed[stage][tile], matrices_.streamed[tile], from);
            if (const int token = 4 * threadIdx.x; Pass::keys_resident && token < StepTokens) {
                copy_async(shared_address(shared_.statistics[stage][tile] + token),
                           (tile ? p_.deltas : p_.log_sums) + p_.statistics_at(from) + token);
            }
        }
    }

    Shared& shared_ = shared_memory<Shared>();
    const Problem& p_;
    const Matrices& matrices_;
    const Place place_;
    const Span tokens_;
};

template <class Engine>
__global__ void __launch_bounds__(warpgroup_threads)
    portable_kernel(const __grid_constant__ Problem p, const __grid_constant__ Matrices matrices) {
    Engine(p, matrices).run();
}

template <class Pass, int HeadSize, int StepTokens>
void launch_portable(const Queue& queue, const Problem& p, const Matrices& matrices) {
    using Engine = PortableEngine<Pass, HeadSize, StepTokens>;
    launch_kernel(portable_kernel<Engine>, Pass::block_count(p, warpgroup_rows), warpgroup_threads,
                  sizeof(typename Engine::Shared), queue, p, matrices);
}

}  // namespace attention
