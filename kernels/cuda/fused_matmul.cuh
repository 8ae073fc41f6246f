// Hopper's matmul with a pluggable epilogue.
//
// Blocks stay on their multiprocessors, in pairs that work on neighbouring rows and share the loads of b. One
// thread keeps TMA loads ahead of two warpgroups. These own a tile each and take turns on the tensor cores,
// so that one's epilogue runs behind the other's products.
#pragma once

#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/patches.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace fused {

constexpr int bands = 2, tile_rows = bands * warpgroup_rows;
constexpr int stage_depth = panel_cols, square_bytes = panel_cols * panel_row_bytes, multiplying_warps = 8;

// A warpgroup's accumulators.
template <int Cols>
using Sums = float[bands][Cols / 2];

// A warp's part of a tile: 16 rows from `row` in each band of 64, and the columns from `col`.
struct Tile {
    int row, col;
    int number, split;  // where the depth is split, the tiles of one number sum to one result

    __device__ int thread_row(int band, int half) const {
        return row + band * warpgroup_rows + fragment_row(half);
    }
    __device__ Box patch(int band, int nth, int half = 0) const {
        return {row + band * warpgroup_rows, col + nth * panel_cols, half};
    }
};

// An epilogue overrides what it needs of these, and adds two functions of (sums, tile, patches): `start`
// gives the accumulators their first values, and `finish` disposes of their last.
struct Epilogue {
    static constexpr int cols = 192;  // of the accumulators; any past the last whole panel multiply ones
    static constexpr bool gated =
        false;  // b is [gates; gated values], and a tile has half its columns of each
    static constexpr int load_slots = 0, store_slots = 4;
};

struct Problem {
    CUtensorMap a, b;
    int pairs_down, tiles_across, splits, steps;

    __host__ __device__ int pairs() const { return pairs_down * tiles_across * splits; }
};

template <class Epilogue, Depth A, Depth B>
class Kernel {
    static constexpr int b_cols = Epilogue::cols / panel_cols * panel_cols;
    static constexpr int a_bytes = bands * square_bytes, loaded_bytes = a_bytes + b_cols * panel_row_bytes;
    static constexpr int stage_bytes = round_up(a_bytes + Epilogue::cols * panel_row_bytes, square_bytes);
    using PatchSlots = typename Patches<Epilogue>::Slots;
    static constexpr int stages =
        (hopper_shared_bytes - 512 - multiplying_warps * sizeof(PatchSlots)) / stage_bytes;

public:
    static constexpr int threads = 3 * warpgroup_threads;
    static constexpr int tile_cols = Epilogue::gated ? b_cols / 2 : b_cols;
    static constexpr int b_box_rows = (B == Depth::across ? b_cols : stage_depth) / 2;

    struct Shared {
        unsigned char stage[stages][stage_bytes];
        PatchSlots patches[multiplying_warps];
        Ring<stages> ring;
        Barrier patch_loaded[multiplying_warps][std::max(Epilogue::load_slots, 1)];
    };

    __device__ static void run(const Problem& p, const Epilogue& epilogue) {
        Shared& shared = shared_memory<Shared>();
        set_up(shared, p);
        await_earlier_kernels();
        const int warp = warp_index();
        if (warp >= multiplying_warps) {
            shrink_registers<24>();
            if (warp == multiplying_warps && elect_one()) produce(shared, p);
        } else {
            grow_registers<240>();
            consume(shared, p, epilogue, warp);
        }
    }

private:
    __device__ static int side() { return blockIdx.x % 2; }

    __device__ static void set_up(Shared& shared, const Problem& p) {
        if (threadIdx.x == 0) {
            prefetch_map(p.a), prefetch_map(p.b);
            shared.ring.init(2 * 4);  // a stage is free once a warpgroup of each block has read it
            for (auto& barriers : shared.patch_loaded) {
                for (Barrier& barrier : barriers) barrier.init(1);
            }
            fence_barrier_init();
        }
        if constexpr (stage_bytes > loaded_bytes) {
            for (auto& stage : shared.stage) {
                for (int byte = loaded_bytes + 4 * threadIdx.x; byte < stage_bytes; byte += 4 * threads) {
                    *reinterpret_cast<uint32_t*>(stage + byte) = pack_pair(1, 1);
                }
            }
            fence_for_accelerator();
        }
        sync_cluster();
    }

    // Tiles go down a strip of rows before they go across, so those in progress share most of their operands.
    __device__ static Tile locate(const Problem& p, unsigned index) {
        constexpr unsigned strip = 8;
        const unsigned across = p.tiles_across, count = p.pairs_down * across, pair = index % count;
        const unsigned top = pair / (strip * across) * strip, height = min(strip, p.pairs_down - top);
        const unsigned within = pair - top * across;
        return {int(2 * (top + within % height) + side()) * tile_rows, int(within / height) * tile_cols,
                int(2 * pair + side()), int(index / count)};
    }

    __device__ static void produce(Shared& shared, const Problem& p) {
        Cursor<stages> at;
        for (int index = blockIdx.x / 2; index < p.pairs(); index += gridDim.x / 2) {
            const Tile tile = locate(p, index);
#pragma unroll 1
            for (int step = 0; step < p.steps; ++step, at.step()) {
                shared.ring.await_room(at);
                load_stage(p, tile, (tile.split * p.steps + step) * stage_depth,
                           shared_address(shared.stage[at.slot]), shared.ring.filled[at.slot]);
            }
        }
        // The other block's warps arrive at this one's barriers, so it must outlive their last reads.
        for (int stage = 0; stage < stages; ++stage, at.step()) shared.ring.await_room(at);
    }

    __device__ static void load_stage(const Problem& p, Tile tile, int depth, uint32_t a, Barrier& filled) {
        filled.arrive_expecting(loaded_bytes);
        if constexpr (A == Depth::across) {
            load_box(a, p.a, {tile.row, depth}, filled);
        } else {
            for (int band = 0; band < bands; ++band) {
                load_box(a + band * square_bytes, p.a, {depth, tile.row + band * warpgroup_rows}, filled);
            }
        }
        // Each block of the pair loads half of b's rows for both.
        const int own_row = side() * b_box_rows;
        const uint32_t b = a + a_bytes + own_row * panel_row_bytes;
        if constexpr (B == Depth::across) {
            load_box_for_pair(
                b, p.b, Epilogue::gated ? Box{tile.col, depth, 0, side()} : Box{tile.col + own_row, depth},
                filled);
        } else {
            for (int panel = 0; panel < b_cols / panel_cols; ++panel) {
                load_box_for_pair(b + panel * square_bytes, p.b,
                                  {depth + own_row, tile.col + panel * panel_cols}, filled);
            }
        }
    }

    __device__ static void consume(Shared& shared, const Problem& p, const Epilogue& epilogue, int warp) {
        const int warpgroup = warp / 4, stride = gridDim.x / 2;
        Patches<Epilogue> patches(shared.patches[warp], shared.patch_loaded[warp]);
        Cursor<stages> at;
        at.skip(warpgroup * p.steps);

        for (int index = blockIdx.x / 2 + warpgroup * stride; index < p.pairs(); index += 2 * stride) {
            Tile tile = locate(p, index);
            tile.row += warp % 4 * warp_rows;
            Sums<Epilogue::cols> sums;
            epilogue.start(sums, tile, patches);
            pin(sums);
            if (index >= stride) await_turn(warpgroup);

            int previous = 0;
#pragma unroll 1
            for (int step = 0; step < p.steps; ++step, at.step()) {
                shared.ring.await_data(at);
                multiply_stage(sums, shared_address(shared.stage[at.slot]));
                wgmma_wait<1>();
                if (step > 0) release(shared, previous);
                previous = at.slot;
            }
            if (index + stride < p.pairs()) grant_turn(1 - warpgroup);
            wgmma_wait<0>();
            pin(sums);
            release(shared, previous);
            at.skip(p.steps);

            epilogue.finish(sums, tile, patches);
        }
        await_stores_read<0>();
    }

    __device__ static void multiply_stage(Sums<Epilogue::cols>& sums, uint32_t stage) {
        const uint64_t a = describe(stage), b = describe(stage + a_bytes, square_bytes);
        wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < stage_depth / 16; ++slice) {
#pragma unroll
            for (int band = 0; band < bands; ++band) {
                wgmma<B, A>(sums[band], advance(a, band * square_bytes + slice_offset<A, tile_rows>(slice)),
                            advance(b, slice_offset<B, b_cols>(slice)));
            }
        }
        wgmma_commit();
    }

    __device__ static void release(Shared& shared, int stage) {
        if (lane_index() < 2) shared.ring.drained[stage].arrive_in(lane_index());
    }
};

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define IN_PAIRS __cluster_dims__(2)
#else
#define IN_PAIRS
#endif

template <class Shape, class Epilogue>
__global__ void __launch_bounds__(Shape::threads, 1) IN_PAIRS
    matmul_kernel(const __grid_constant__ Problem p, const __grid_constant__ Epilogue epilogue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Shape::run(p, epilogue);
#else
    __trap();
#endif
}

// a and b are as stored: a is [m, k] and b [n, k] if their depth runs across, and else [k, m] and [k, n].
template <Depth A, Depth B, class Epilogue>
void launch_matmul(const Queue& queue, Tensor a, Tensor b, const Epilogue& epilogue, int splits = 1) {
    using Shape = Kernel<Epilogue, A, B>;
    constexpr int halves = Epilogue::gated ? 2 : 1;
    const Operand left(a, A == Depth::down), right(b, B == Depth::across);
    const Problem p{.a = map_boxes(a, A == Depth::across ? tile_rows : stage_depth),
                    .b = map_boxes(b, Shape::b_box_rows, 1, halves),
                    .pairs_down = int(ceil_div(left.rows(), 2 * tile_rows)),
                    .tiles_across = int(ceil_div(right.cols() / halves, Shape::tile_cols)),
                    .splits = splits,
                    .steps = int(ceil_div(left.cols(), stage_depth * splits))};
    launch_overlapped(matmul_kernel<Shape, Epilogue>, 2 * std::min(queue.multiprocessors / 2, p.pairs()),
                      Shape::threads, sizeof(typename Shape::Shared), queue, p, epilogue);
}

}  // namespace fused
