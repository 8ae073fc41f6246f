// The attention engine for Hopper. Blocks stay on their multiprocessors and draw work from a counter. One
// thread keeps TMA loads ahead of several warpgroups, whose wgmma and softmax phases fill each other's gaps.
#pragma once

#include "kernels/cuda/attention_passes.cuh"
#include "kernels/cuda/attention_relay.cuh"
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
    static constexpr bool relays = Pass::relays;
    static constexpr int threads = (Warpgroups + relays + 1) * warpgroup_threads,
                         block_rows = Warpgroups * warpgroup_rows;
    static_assert(!relays ||
                  (block_rows == relay_keys && StepTokens == piece_rows && HeadSize == piece_cols));

private:
    static constexpr int resident_bytes = block_rows * HeadSize * 2,
                         streamed_bytes = StepTokens * HeadSize * 2;
    static constexpr int statistics_bytes = StepTokens * sizeof(float);

    // A warp releases what only its products read. Where each thread reads too, each releases.
    static constexpr bool reads_statistics = Pass::keys_resident;

    // Rows at one end of a block see more steps than those at the other, so warpgroups swap ends at each
    // block. Where keys are resident, that gains nothing.
    static constexpr bool changes_ends = !Pass::keys_resident;

    struct NoRelay {};
    using AnyRelay = std::conditional_t<relays, Relay, NoRelay>;

    // The next block's resident tiles load while this one's are in use.
    static constexpr int slots = 2;
    static constexpr int stages =
        (hopper_shared_bytes - 512 - slots * Pass::resident_tiles * resident_bytes - sizeof(AnyRelay)) /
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
        AnyRelay relay;
        alignas(16) float statistics[reads_statistics ? stages : 1][2][StepTokens];
        Ring<slots> resident_ring;
        Ring<stages> streamed_ring;
        Work work[slots];
        Scalings scalings;
    };
    static_assert(sizeof(Shared) <= hopper_shared_bytes);

    __device__ static void run(const Problem& p, const Maps& maps, unsigned* counter) {
        Shared& shared = shared_memory<Shared>();
        if (threadIdx.x == 0) {
            shared.resident_ring.init((Warpgroups + relays) * warpgroup_threads + relays * relay_couriers);
            if constexpr (relays) shared.relay.init();
            shared.streamed_ring.init(Warpgroups * (reads_statistics ? warpgroup_threads : 4));
            fence_barrier_init();
        }
        await_earlier_kernels();
        shared.scalings.load(p);
        __syncthreads();
        const int warp = warp_index();
        if (const int helper = warp - 4 * (Warpgroups + relays); helper >= 0) {
            shrink_registers<Warpgroups == 2 ? 24 : 32>();
            if (helper == 0) {
                if (elect_one()) produce(shared, p, maps, counter);
            } else if constexpr (relays) {
                if (helper <= relay_couriers && elect_one()) carry_pieces(shared, p, helper - 1);
            }
        } else if (relays && warp >= 4 * Warpgroups) {
            if constexpr (relays) shrink_registers<72>(), make_pieces(shared, p);
        } else {
            grow_registers<relays ? 208 : Warpgroups == 2 ? 240 : Warpgroups == 3 ? 160 : 112>();
            HopperEngine(shared, p, maps, warp).consume();
        }
    }

    template <class Body>
    __device__ void for_each_step(Body body) {
        for_each_tile(p_, block_tokens_, [&](int first, int) {
            shared_.streamed_ring.await_data(stage_);
            if (first >= own_tokens_.begin && first < own_tokens_.end) {
                const auto& tiles = shared_.streamed[stage_.slot];
                const auto& statistics = shared_.statistics[reads_statistics ? stage_.slot : 0];
                body(Step{first,
                          {shared_address(tiles[0]), shared_address(tiles[1])},
                          statistics[0],
                          statistics[1]});
            } else if constexpr (relays) {
                begin_softmax(), end_softmax(), offer({});
            }
            __syncwarp();
            if (reads_statistics || lane_index() == 0) shared_.streamed_ring.drained[stage_.slot].arrive();
            stage_.step();
        });
        if (relays) release_resident();
    }

    __device__ Scaling& scaling(int output) const { return shared_.scalings.of[output]; }

    __device__ void offer(const uint32_t (&dscores)[StepTokens / 4]) {
        shared_.relay.offer(offered_, warp_, dscores);
        offered_.step();
    }

    // A relay's two warpgroups take turns at the softmax, which keeps their products apart too. Other passes
    // gain nothing by it.
    template <class... Inputs>
    __device__ void begin_softmax(Inputs&... inputs) const {
        await_turn(warp_ / 4);
        (pin(inputs), ...);
    }
    template <class... Results>
    __device__ void end_softmax(Results&... results) const {
        (pin(results), ...);
        grant_turn(1 - warp_ / 4);
    }

    // Through the resident tile's own memory, which has served its purpose unless the relay needs it.
    __device__ void store(int output, const uint32_t (&pairs)[HeadSize / 4]) const {
        if constexpr (relays) return store_pairs(p_, p_.outputs[output], place_, pairs);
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
    __device__ HopperEngine(Shared& shared, const Problem& p, const Maps& maps, int warp)
        : shared_(shared), p_(p), maps_(maps), warp_(warp) {}

    // body(first token, which of the streamed heads) for each of a block's steps. A relay's blocks all start
    // from the last queries, so that each follows the one before it at a steady distance.
    template <class Body>
    __device__ static void for_each_tile(const Problem& p, Span tokens, Body body) {
        constexpr int stride = relays ? -StepTokens : StepTokens;
        const int last = (tokens.end - 1) & -StepTokens, stop = (relays ? tokens.begin : last) + stride;
#pragma unroll 1
        for (int first = relays ? last : tokens.begin; first != stop; first += stride) {
            int nth = 0;
#pragma unroll 1
            do body(first, nth);
            while (++nth < Pass::streamed_heads(p));
        }
    }

    __device__ static void produce(Shared& shared, const Problem& p, const Maps& maps, unsigned* counter) {
        Cursor<slots> slot;
        Cursor<stages> stage;
        // A relay draws its first block too, so that it never waits for one that has no multiprocessor yet.
        // The last draw wraps the counter back to zero.
        const int blocks = Pass::block_count(p, block_rows), dealt = relays ? 0 : gridDim.x;
        const auto draw = [&]() -> int { return dealt + atomicInc(counter, blocks + gridDim.x - dealt - 1); };
        for (int block = relays ? draw() : blockIdx.x; block < blocks; block = draw()) {
            const Place place = Pass::place(p, block_rows, block);
            const Work work{place, Pass::visible(p, place, block_rows, StepTokens)};
            load_resident(shared, maps, work, slot);
            slot.step();
            if constexpr (Pass::takes_deltas) prefetch_for_deltas(p, maps, place);
            for_each_tile(p, work.tokens, [&](int first, int nth) {
                shared.streamed_ring.await_room(stage);
                load_step(shared, p, maps, Pass::streamed(p, place, first, nth), stage.slot);
                stage.step();
            });
        }
        shared.resident_ring.await_room(slot);
        shared.work[slot.slot].place.sequence = -1;
        shared.resident_ring.filled[slot.slot].arrive();
    }

    __device__ static void prefetch_for_deltas(const Problem& p, const Maps& maps, Place place) {
        for (int col = 0; col < HeadSize; col += panel_cols)
            prefetch_box(maps.prefetched, {place.row, col, place.head, place.sequence});
        const int first = max(place.row, 0);
        prefetch_bytes(p.log_sums + p.statistics_at({place.sequence, place.head, first}),
                       (place.row + block_rows - first) * sizeof(float));
    }

    __device__ static void load_resident(Shared& shared, const Maps& maps, const Work& work,
                                         Cursor<slots> slot) {
        shared.resident_ring.await_room(slot);
        shared.work[slot.slot] = work;
        Barrier& filled = shared.resident_ring.filled[slot.slot];
        filled.arrive_expecting(Pass::resident_tiles * resident_bytes);
        for (int tile = 0; tile < Pass::resident_tiles; ++tile)
            load_tile<block_rows>(shared.resident[slot.slot][tile], maps.resident[tile], work.place, filled);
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

    // Tells the compiler that a warp's threads agree.
    __device__ static int uniform(int value) { return __shfl_sync(~0u, value, 0); }

    __device__ static Work await_work(Shared& shared, Cursor<slots> slot) {
        shared.resident_ring.await_data(slot);
        const Work work = shared.work[slot.slot];
        return {{uniform(work.place.sequence), uniform(work.place.head), uniform(work.place.row)},
                {uniform(work.tokens.begin), uniform(work.tokens.end)}};
    }

    __device__ static void make_pieces(Shared& shared, const Problem& p) {
        PieceMaker maker(shared.relay);
        for (Cursor<slots> slot;; slot.step()) {
            const Work work = await_work(shared, slot);
            if (work.place.sequence < 0) return shared.scalings.report(p);
            for_each_tile(p, work.tokens, [&](int first, int nth) {
                maker.step({p, work.place.row, Pass::streamed(p, work.place, first, nth)},
                           shared_address(shared.resident[slot.slot][0]), shared.scalings.of[2]);
            });
            shared.resident_ring.drained[slot.slot].arrive();
        }
    }

    __device__ static void carry_pieces(Shared& shared, const Problem& p, int tray) {
        Relay::Position at;
        for (Cursor<slots> slot;; slot.step()) {
            shared.resident_ring.await_data(slot);
            const Work work = shared.work[slot.slot];
            if (work.place.sequence < 0) return;
            shared.resident_ring.drained[slot.slot].arrive();
            const Courier courier(p, work.place);
            for_each_tile(p, work.tokens, [&](int first, int nth) {
                if (at.slot == tray)
                    courier.carry(shared.relay.trays[tray], Pass::streamed(p, work.place, first, nth),
                                  at.parity);
                at.step();
            });
        }
    }

    __device__ void release_resident() { shared_.resident_ring.drained[slot_.slot].arrive(); }

    __device__ void consume() {
        if (relays && warp_ / 4 == 1) end_softmax();
        while (true) {
            const Work work = await_work(shared_, slot_);
            place_ = work.place, block_tokens_ = work.tokens;
            if (place_.sequence < 0) return shared_.scalings.report(p_);

            if (changes_ends) warp_ = (Warpgroups - 1 - warp_ / 4) * 4 + warp_ % 4;
            place_.row += warp_ / 4 * warpgroup_rows;
            const Span own = Pass::visible(p_, place_, warpgroup_rows, StepTokens);
            own_tokens_ = {uniform(own.begin), uniform(own.end)};
            place_.row += warp_ % 4 * warp_rows;
            if (relays || own_tokens_.end > 0) {
                Pass::run(*this, p_, place_);
            } else {
                // Over the edge of the sequence, but the ring counts on it.
                for_each_step([](const Step&) {});
            }
            if (!relays) await_stores_read<0>(), release_resident();
            slot_.step();
        }
    }

    Shared& shared_;
    const Problem& p_;
    const Maps& maps_;
    int warp_;  // whose rows this warp has
    Place place_;
    Cursor<slots> slot_;
    Cursor<stages> stage_;
    Relay::Position offered_;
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
        maps.outputs[i] = map(p.outputs[i], warp_rows);
    }
    if (Pass::takes_deltas) maps.prefetched = map(p.out, Engine::block_rows);
    const int blocks = std::min(queue.multiprocessors, Pass::block_count(p, Engine::block_rows));
    launch_overlapped(hopper_kernel<Engine>, blocks, Engine::threads, sizeof(typename Engine::Shared), queue,
                      p, maps, queue.counters);
}

}  // namespace attention
