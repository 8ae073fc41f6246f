// The attention engine for Hopper. Blocks stay on their multiprocessors and draw work from a counter. One
// thread keeps TMA loads ahead of several warpgroups, whose wgmma and softmax phases fill each other's gaps.
#pragma once

#include "kernels/cuda/attention_passes.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/tma.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace attention {

struct Maps {
    CUtensorMap resident[2], streamed[2], outputs[2], prefetched;
};

template <class Pass, int HeadSize, int Warpgroups, int StepTokens>
class HopperEngine {
public:
    static constexpr int head_size = HeadSize, step_tokens = StepTokens;
    static constexpr int threads = (Warpgroups + 1) * warpgroup_threads,
                         block_rows = Warpgroups * warpgroup_rows;

private:
    static constexpr int resident_bytes = block_rows * HeadSize * 2,
                         streamed_bytes = StepTokens * HeadSize * 2;
    static constexpr int statistics_bytes = StepTokens * sizeof(float);

    // A warp releases what only its products read. Where each thread reads too, each releases.
    static constexpr bool reads_statistics = Pass::keys_resident;

    // The next block's resident tiles load while this one's are in use.
    static constexpr int slots = 2;
    static constexpr int stages =
        (hopper_shared_bytes - 256 - slots * Pass::resident_tiles * resident_bytes) /
        (2 * streamed_bytes + 2 * statistics_bytes * reads_statistics);
    static_assert(stages >= 2);

    struct Work {
        Place place;  // a negative sequence ends the kernel
        Span tokens;
    };

public:
    struct Shared {
        unsigned char resident[slots][Pass::resident_tiles][resident_bytes];
        unsigned char streamed[stages][2][streamed_bytes];
        float statistics[reads_statistics ? stages : 1][2][StepTokens];
        Ring<slots> resident_ring;
        Ring<stages> streamed_ring;
        Work work[slots];
    };
    static_assert(sizeof(Shared) <= hopper_shared_bytes);

    Largest largest;

    __device__ static void run(const Problem& p, const Maps& maps, unsigned* counter) {
        Shared& shared = shared_memory<Shared>();
        if (threadIdx.x == 0) {
            shared.resident_ring.init(Warpgroups * warpgroup_threads);
            shared.streamed_ring.init(Warpgroups * (reads_statistics ? warpgroup_threads : 4));
            fence_barrier_init();
        }
        __syncthreads();
        await_earlier_kernels();
        const int warp = warp_index();
        if (warp >= 4 * Warpgroups) {
            shrink_registers<Warpgroups == 2 ? 24 : 32>();
            if (warp == 4 * Warpgroups && elect_one()) produce(shared, p, maps, counter);
        } else {
            grow_registers<Warpgroups == 2 ? 240 : Warpgroups == 3 ? 160 : 112>();
            HopperEngine(shared, maps, warp).consume(p);
        }
    }

    template <class Body>
    __device__ void for_each_step(Body body) {
#pragma unroll 1
        for (int head = 0; head < streamed_heads_; ++head) {
#pragma unroll 1
            for (int first = block_tokens_.begin; first < block_tokens_.end; first += StepTokens) {
                shared_.streamed_ring.await_data(stage_);
                if (first >= own_tokens_.begin && first < own_tokens_.end) {
                    const auto& tiles = shared_.streamed[stage_.slot];
                    const auto& statistics = shared_.statistics[reads_statistics ? stage_.slot : 0];
                    body(Step{first,
                              {shared_address(tiles[0]), shared_address(tiles[1])},
                              statistics[0],
                              statistics[1]});
                }
                __syncwarp();
                if (reads_statistics || lane_index() == 0)
                    shared_.streamed_ring.drained[stage_.slot].arrive();
                stage_.step();
            }
        }
    }

    // Through the resident tile's own memory, which has served its purpose.
    __device__ void store(int output, const uint32_t (&pairs)[HeadSize / 4]) const {
        const uint32_t rows =
            shared_address(shared_.resident[slot_.slot][output]) + warp_ * warp_rows * panel_row_bytes;
        store_rows<block_rows>(rows, pairs);
        if (!elect_one()) return;
        for (int col = 0; col < HeadSize; col += panel_cols) {
            store_box(maps_.outputs[output], {place_.row, col, place_.head, place_.sequence},
                      rows + col * block_rows * 2);
        }
    }

    // The resident operand stays in shared memory. Were it kept in registers from step to step, ptxas 13.0
    // would hand those same registers to multiply_add's operand.
    __device__ void multiply_transposed(float (&out)[StepTokens / 2], int resident, uint32_t tile) const {
        const uint32_t own_rows = warp_ / 4 * warpgroup_rows * panel_row_bytes;
        const uint64_t a = describe(shared_address(shared_.resident[slot_.slot][resident]) + own_rows),
                       b = describe(tile);
        wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < HeadSize / 16; ++slice) {
            wgmma<Depth::across>(out, advance(a, slice_offset<Depth::across, block_rows>(slice)),
                                 advance(b, slice_offset<Depth::across, StepTokens>(slice)), slice > 0);
        }
        wgmma_commit();
    }

    __device__ void multiply_add(float (&out)[HeadSize / 2], uint32_t (&pairs)[StepTokens / 4],
                                 uint32_t tile) const {
        const uint64_t first = describe(tile, StepTokens * panel_row_bytes);
        pin(out), pin(pairs);
        wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < StepTokens / 16; ++slice) {
            wgmma<Depth::down>(out, pairs + 4 * slice,
                               advance(first, slice_offset<Depth::down, StepTokens>(slice)));
        }
        wgmma_commit();
    }

    template <int Pending, class... Results>
    __device__ void await(Results&... results) const {
        wgmma_wait<Pending>();
        (pin(results), ...);
    }

private:
    __device__ HopperEngine(Shared& shared, const Maps& maps, int warp)
        : shared_(shared), maps_(maps), warp_(warp) {}

    __device__ static void produce(Shared& shared, const Problem& p, const Maps& maps, unsigned* counter) {
        Cursor<slots> slot;
        Cursor<stages> stage;
        const int blocks = Pass::block_count(p, block_rows);
        for (int block = blockIdx.x; block < blocks;) {
            const Place place = Pass::place(p, block_rows, block);
            const Span tokens = Pass::visible(p, place, block_rows, StepTokens);
            // Every block draws once, so the last draw wraps the counter back to zero.
            block = gridDim.x + atomicInc(counter, blocks - 1);

            shared.resident_ring.await_room(slot);
            shared.work[slot.slot] = {place, tokens};
            Barrier& resident_filled = shared.resident_ring.filled[slot.slot];
            resident_filled.arrive_expecting(Pass::resident_tiles * resident_bytes);
            for (int tile = 0; tile < Pass::resident_tiles; ++tile) {
                load_tile<block_rows>(shared.resident[slot.slot][tile], maps.resident[tile], place,
                                      resident_filled);
            }
            slot.step();
            if constexpr (Pass::takes_deltas) {
                for (int col = 0; col < HeadSize; col += panel_cols) {
                    prefetch_box(maps.prefetched, {place.row, col, place.head, place.sequence});
                }
                const int first = max(place.row, 0);
                prefetch_bytes(p.log_sums + p.statistics_at({place.sequence, place.head, first}),
                               (place.row + block_rows - first) * sizeof(float));
            }

            const Span heads = Pass::streamed_heads(p, place.head);
#pragma unroll 1
            for (int head = heads.begin; head < heads.end; ++head) {
#pragma unroll 1
                for (int first = tokens.begin; first < tokens.end; first += StepTokens, stage.step()) {
                    shared.streamed_ring.await_room(stage);
                    load_step(shared, p, maps, {place.sequence, head, first}, stage.slot);
                }
            }
        }
        shared.resident_ring.await_room(slot);
        shared.work[slot.slot].place.sequence = -1;
        shared.resident_ring.filled[slot.slot].arrive();
    }

    __device__ static void load_step(Shared& shared, const Problem& p, const Maps& maps, Place from,
                                     int stage) {
        Barrier& filled = shared.streamed_ring.filled[stage];
        filled.arrive_expecting(2 * streamed_bytes + 2 * statistics_bytes * reads_statistics);
        for (int tile = 0; tile < 2; ++tile) {
            load_tile<StepTokens>(shared.streamed[stage][tile], maps.streamed[tile], from, filled);
            if constexpr (reads_statistics) {
                load_bytes(shared_address(shared.statistics[stage][tile]),
                           (tile ? p.deltas : p.log_sums) + p.statistics_at(from), statistics_bytes, filled);
            }
        }
    }

    template <int Rows>
    __device__ static void load_tile(void* to, const CUtensorMap& map, Place from, Barrier& filled) {
        for (int col = 0; col < HeadSize; col += panel_cols) {
            load_box(shared_address(to) + col * Rows * 2, map, {from.row, col, from.head, from.sequence},
                     filled);
        }
    }

    __device__ void consume(const Problem& p) {
        streamed_heads_ = Pass::keys_resident ? p.group : 1;
        while (true) {
            shared_.resident_ring.await_data(slot_);
            const Work work = shared_.work[slot_.slot];
            const auto uniform = [](int value) { return __shfl_sync(~0u, value, 0); };
            place_ = {uniform(work.place.sequence), uniform(work.place.head), uniform(work.place.row)};
            if (place_.sequence < 0) return largest.report(p);

            place_.row += warp_ / 4 * warpgroup_rows;
            const Span own = Pass::visible(p, place_, warpgroup_rows, StepTokens);
            block_tokens_ = {uniform(work.tokens.begin), uniform(work.tokens.end)};
            own_tokens_ = {uniform(own.begin), uniform(own.end)};
            place_.row += warp_ % 4 * warp_rows;
            if (own_tokens_.end > 0) {
                Pass::run(*this, p, place_);
            } else {
                for_each_step(
                    [](const Step&) {});  // over the edge of the sequence, but the ring counts on it
            }
            await_stores_read<0>();
            shared_.resident_ring.drained[slot_.slot].arrive();
            slot_.step();
        }
    }

    Shared& shared_;
    const Maps& maps_;
    const int warp_;
    Place place_;  // of this warp
    Cursor<slots> slot_;
    Cursor<stages> stage_;
    int streamed_heads_;
    Span block_tokens_, own_tokens_;
};

template <class Engine>
__global__ void __launch_bounds__(Engine::threads, 1)
    hopper_kernel(const __grid_constant__ Problem p, const __grid_constant__ Maps maps, unsigned* counter) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Engine::run(p, maps, counter);
#else
    __trap();
#endif
}

template <class Pass, int HeadSize, int Warpgroups, int StepTokens>
void launch_hopper(const Queue& queue, const Problem& p, const Matrices& matrices) {
    using Engine = HopperEngine<Pass, HeadSize, Warpgroups, StepTokens>;
    const auto map = [&](Tensor matrix, int rows) {
        return map_boxes(matrix, rows, matrix.cols / p.head_size, p.sequences);
    };
    Maps maps{};
    for (int i = 0; i < 2; ++i) {
        maps.resident[i] = map(matrices.resident[i], Engine::block_rows);
        maps.streamed[i] = map(matrices.streamed[i], StepTokens);
        maps.outputs[i] = map(matrices.outputs[i], warp_rows);
    }
    if (Pass::takes_deltas) maps.prefetched = map(p.out, Engine::block_rows);
    const int blocks = std::min(queue.multiprocessors, Pass::block_count(p, Engine::block_rows));
    launch_overlapped(hopper_kernel<Engine>, blocks, Engine::threads, sizeof(typename Engine::Shared), queue,
                      p, maps, queue.counters);
}

}  // namespace attention
