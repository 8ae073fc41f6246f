// Hopper's matmul with a pluggable epilogue.
//
// Blocks stay on their multiprocessors, in pairs that work on neighbouring rows and share the loads of b. One
// thread keeps TMA loads ahead of two warpgroups. These own a tile each and take turns on the tensor cores,
// so that one's epilogue runs behind the other's products.
//
// FP8 products are summed in about 14 bits, which is too few for gradients. There the warpgroups share a
// tile, which leaves each the registers to move its sums into FP32 as it goes.
#pragma once

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/overlap.cuh"

namespace fused {

// What the operands are, and which way their depth runs in memory.
template <Type A, Depth ADepth, Type B, Depth BDepth>
struct Inputs {
    static constexpr Type a_type = A, b_type = B;
    static constexpr Depth a_depth = ADepth, b_depth = BDepth;
    static constexpr bool fp8 = is_fp8(A), promotes = A == Type::e5m2 || B == Type::e5m2;
    static constexpr int own_bands = promotes ? 1 : bands;  // of a tile, that one warpgroup has
    static_assert(!fp8 || (BDepth == Depth::across && (ADepth == Depth::across || promotes)));
};

template <Depth A, Depth B>
using Bf16Inputs = Inputs<Type::bf16, A, Type::bf16, B>;
using Fp8Forward = Inputs<Type::e4m3, Depth::across, Type::e4m3, Depth::across>;
template <Depth A = Depth::across>
using Fp8Backward = Inputs<Type::e5m2, A, Type::e4m3, Depth::across>;

constexpr int stage_depth(Type type) { return panel_row_bytes / size_of(type); }
constexpr int square_bytes = panel_cols * panel_row_bytes, multiplying_warps = 8;
constexpr int longest_period = 4;

// The first `whole` pairs of tiles take all of the depth. Each of the others is cut into `splits` along it.
struct Division {
    int whole = 0, splits = 1;
};

struct Problem {
    CUtensorMap a, b[2];  // b has a second half where it is gated
    const Scaling *a_scaling, *b_scaling;
    int cols, pairs_down, tiles_across;
    Division division;
    int whole_steps, split_steps;
    int period;  // the steps between promotions

    // A job is a pair of tiles, or one split of them.
    __host__ __device__ int split_pairs() const { return pairs_down * tiles_across - division.whole; }
    __host__ __device__ int jobs() const { return division.whole + split_pairs() * division.splits; }
};

template <class In, class Epilogue>
class Kernel {
    static constexpr int own_bands = In::own_bands, depth = stage_depth(In::a_type);
    static constexpr int b_cols = Epilogue::cols / panel_cols * panel_cols;
    static constexpr int a_bytes = bands * square_bytes, loaded_bytes = a_bytes + b_cols * panel_row_bytes;
    static constexpr int stage_bytes = round_up(a_bytes + Epilogue::cols * panel_row_bytes,
                                                In::b_depth == Depth::down ? square_bytes : panel_alignment);
    using PatchSlots = typename Patches<Epilogue>::Slots;
    static constexpr int stages =
        (hopper_shared_bytes - 512 - multiplying_warps * sizeof(PatchSlots)) / stage_bytes;
    using Sums = float[own_bands][Epilogue::cols / 2];

public:
    static constexpr int threads = 3 * warpgroup_threads;
    static constexpr int tile_cols = Epilogue::gated ? b_cols / 2 : b_cols;
    static constexpr int a_box_rows = In::a_depth == Depth::across ? tile_rows : depth;
    static constexpr int b_box_rows = (In::b_depth == Depth::across ? b_cols : depth) / 2;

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
    __device__ static const CUtensorMap& own_b(const Problem& p) { return p.b[Epilogue::gated * side()]; }

    __device__ static void set_up(Shared& shared, const Problem& p) {
        if (threadIdx.x == 0) {
            prefetch_map(p.a), prefetch_map(own_b(p));
            shared.ring.init(2 * multiplying_warps / own_bands);  // its readers in both blocks free a stage
            for (auto& barriers : shared.patch_loaded) {
                for (Barrier& barrier : barriers) barrier.init(1);
            }
            fence_barrier_init();
        }
        if constexpr (stage_bytes > loaded_bytes) {
            const uint32_t ones = In::fp8 ? pack_fp8<In::b_type>(1, 1, 1, 1) : pack_pair(1, 1);
            for (auto& stage : shared.stage) {
                for (int byte = loaded_bytes + 4 * threadIdx.x; byte < stage_bytes; byte += 4 * threads)
                    *reinterpret_cast<uint32_t*>(stage + byte) = ones;
            }
            fence_for_accelerator();
        }
        sync_cluster();
    }

    // Tiles go down a strip of rows before they go across, so those in progress share most of their operands.
    __device__ static Tile locate(const Problem& p, unsigned job) {
        constexpr unsigned strip = 8;
        const unsigned across = p.tiles_across, whole = p.division.whole;
        const unsigned split = is_split(p, job) ? (job - whole) / p.split_pairs() : 0,
                       pair = job - split * p.split_pairs();
        const unsigned top = pair / (strip * across) * strip, height = min(strip, p.pairs_down - top);
        const unsigned within = pair - top * across;
        return {int(2 * (top + within % height) + side()) * tile_rows, int(within / height) * tile_cols,
                is_split(p, job) ? int(2 * (pair - whole) + side()) : -1, int(split)};
    }

    __device__ static bool is_split(const Problem& p, int job) {
        return Epilogue::may_split && job >= p.division.whole;
    }
    __device__ static int steps_of(const Problem& p, int job) {
        return is_split(p, job) ? p.split_steps : p.whole_steps;
    }

    __device__ static void produce(Shared& shared, const Problem& p) {
        Cursor<stages> at;
        for (int job = blockIdx.x / 2; job < p.jobs(); job += gridDim.x / 2) {
            const Tile tile = locate(p, job);
            const int first = tile.split * p.split_steps, end = first + steps_of(p, job);
#pragma unroll 1
            for (int step = first; step < end; ++step, at.step()) {
                shared.ring.await_room(at);
                load_stage(p, tile, step * depth, shared_address(shared.stage[at.slot]),
                           shared.ring.filled[at.slot]);
            }
        }
        // The other block's warps arrive at this one's barriers, so it must outlive their last reads.
        for (int stage = 0; stage < stages; ++stage, at.step()) shared.ring.await_room(at);
    }

    __device__ static void load_stage(const Problem& p, Tile tile, int first, uint32_t a, Barrier& filled) {
        filled.arrive_expecting(loaded_bytes);
        if constexpr (In::a_depth == Depth::across) {
            load_box(a, p.a, {tile.row, first}, filled);
        } else {
            for (int row = 0; row < tile_rows; row += depth)
                load_box(a + row * panel_row_bytes, p.a, {first, tile.row + row}, filled);
        }
        // Each block of the pair loads half of b's rows for both.
        const int own_row = side() * b_box_rows, own_col = tile.col + (Epilogue::gated ? 0 : own_row);
        const uint32_t b = a + a_bytes + own_row * panel_row_bytes;
        if constexpr (Epilogue::run > 2) {
            for (int row = 0; row < b_box_rows; row += dealt_rows) {
                load_dealt_for_pair<Epilogue::run>(b + row * panel_row_bytes, own_b(p),
                                                   unsigned(own_col + row) / dealt_rows, first, filled);
            }
        } else if constexpr (In::b_depth == Depth::across) {
            load_box_for_pair(b, own_b(p), {own_col, first}, filled);
        } else {
            for (int panel = 0; panel < b_cols / panel_cols; ++panel) {
                load_box_for_pair(b + panel * square_bytes, own_b(p),
                                  {first + own_row, tile.col + panel * panel_cols}, filled);
            }
        }
    }

    __device__ static void consume(Shared& shared, const Problem& p, const Epilogue& epilogue, int warp) {
        const int warpgroup = warp / 4, stride = gridDim.x / 2, first_turn = In::promotes ? 0 : warpgroup;
        const float scale = In::fp8 ? scale_of(p.a_scaling) * scale_of(p.b_scaling) : 1, unscale = 1 / scale;
        Worker<Epilogue> worker{{shared.patches[warp], shared.patch_loaded[warp]}, {epilogue}};
        Cursor<stages> at;
        at.skip(first_turn * steps_of(p, blockIdx.x / 2));
        float factor = unscale;
        if constexpr (In::promotes) factor *= worker.factor();

        for (int job = blockIdx.x / 2 + first_turn * stride; job < p.jobs(); job += own_bands * stride) {
            Tile tile = locate(p, job);
            tile.row += (In::promotes ? warp : warp % 4) * warp_rows;
            if (!In::promotes) tile.scale = scale, tile.unscale = unscale;
            Sums sums;
            epilogue.start(sums, tile, worker);
            with_width(p, tile, [&]<int Width>() {
                if constexpr (In::promotes) {
                    multiply_promoting<Width>(shared, at, steps_of(p, job), p.period, sums, factor, warp,
                                              [&] { epilogue.anticipate(tile, worker); });
                } else {
                    multiply_in_turn<Width>(shared, at, steps_of(p, job), sums, warpgroup, job >= stride,
                                            job + stride < p.jobs());
                    at.skip(steps_of(p, job + stride));
                }
            });
            epilogue.finish(sums, tile, worker);
        }
        worker.end();
        await_stores_read<0>();
    }

    // A tile that hangs over the matrix's edge by whole panels leaves them out of its products.
    __device__ static void with_width(const Problem& p, Tile tile, const auto& multiply) {
        const int inside = Epilogue::gated || tile.col == 0 ? Epilogue::cols : p.cols - tile.col;
        if (inside <= panel_cols) return multiply.template operator()<panel_cols>();
        if (b_cols > 2 * panel_cols && inside <= 2 * panel_cols)
            return multiply.template operator()<2 * panel_cols>();
        multiply.template operator()<Epilogue::cols>();
    }

    template <int Width>
    __device__ static void multiply_in_turn(Shared& shared, Cursor<stages>& at, int steps, Sums& sums,
                                            int warpgroup, bool follows, bool is_followed) {
        pin(sums);
        int previous = 0;
#pragma unroll 1
        for (int step = 0; step < steps; ++step, at.step()) {
            // Outside the loop, ptxas would wait first and only then give the sums their first values.
            if (step == 0 && follows) await_turn(warpgroup);
            shared.ring.await_data(at);
            multiply_stage<Width>(sums, shared_address(shared.stage[at.slot]));
            wgmma_wait<1>();
            if (step > 0) release(shared, previous);
            previous = at.slot;
        }
        if (is_followed) grant_turn(1 - warpgroup);
        wgmma_wait<0>();
        pin(sums);
        release(shared, previous);
    }

    template <int Width>
    __device__ static void multiply_promoting(Shared& shared, Cursor<stages>& at, int steps, int period,
                                              Sums& sums, float factor, int warp, const auto& anticipate) {
#pragma unroll 1
        for (int to_go = steps; to_go > 0; to_go -= period) {
            float recent[1][Width / 2];
            shared.ring.await_data(at);
            multiply_stage<Width>(recent, shared_address(shared.stage[at.slot]), warp, false);
#pragma unroll 1
            for (int left = min(period, to_go); left > 1; --left) {
                const int previous = at.slot;
                at.step();
                shared.ring.await_data(at);
                multiply_stage<Width>(recent, shared_address(shared.stage[at.slot]), warp);
                wgmma_wait<1>();
                release(shared, previous);
            }
            if (to_go == steps) anticipate();
            wgmma_wait<0>();
            pin(recent);
            release(shared, at.slot);
            at.step();
#pragma unroll
            for (int i = 0; i < Width / 2; ++i) sums[0][i] += recent[0][i] * factor;
        }
    }

    // `warp` counts only where the warpgroups share the tile. A transposed operand passes through registers,
    // half of which load while products read the others.
    template <int Width>
    __device__ static void multiply_stage(auto& sums, uint32_t stage, int warp = 0, bool add = true) {
        constexpr bool transposes = In::fp8 && In::a_depth == Depth::down;
        constexpr int slices = 4, group = transposes ? 2 : slices;
        const uint64_t a = describe(stage + warp / 4 * square_bytes),
                       b = describe(stage + a_bytes, square_bytes);
#pragma unroll
        for (int first = 0; first < slices; first += group) {
            uint32_t a_words[group][4];
            if constexpr (transposes) {
                wgmma_wait<1>();
#pragma unroll
                for (int i = 0; i < group; ++i) load_transposed(a_words[i], stage, 32 * (first + i), warp);
                pin(a_words);
            }
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < group * own_bands; ++i) {
                const int slice = first + i / own_bands, band = i % own_bands;
                const uint64_t left = advance(
                                   a, band * square_bytes + slice_offset<In::a_depth, tile_rows>(slice)),
                               right = advance(b, slice_offset<In::b_depth, b_cols>(slice));
                auto& own = reinterpret_cast<float (&)[Width / 2]>(sums[band]);
                if constexpr (transposes) {
                    wgmma<In::a_type, In::b_type>(own, a_words[i], right, add || slice > 0);
                } else if constexpr (In::fp8) {
                    wgmma<In::a_type, In::b_type>(own, left, right, add || slice > 0);
                } else {
                    wgmma<In::b_depth, In::a_depth>(own, left, right);
                }
            }
            wgmma_commit();
        }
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
template <class In, class Epilogue>
void launch_matmul(const Queue& queue, Tensor a, Tensor b, const Epilogue& epilogue, Division division = {}) {
    using Shape = Kernel<In, Epilogue>;
    constexpr int halves = Epilogue::gated ? 2 : 1;
    const Operand left(a, In::a_depth == Depth::down), right(b, In::b_depth == Depth::across);
    const int steps = ceil_div(left.cols(), stage_depth(a.type));
    Problem p{.a = map_boxes(a, Shape::a_box_rows),
              .a_scaling = a.scaling,
              .b_scaling = b.scaling,
              .cols = int(right.cols()),
              .pairs_down = int(ceil_div(left.rows(), 2 * tile_rows)),
              .tiles_across = int(ceil_div(right.cols() / halves, Shape::tile_cols)),
              .division = division,
              .whole_steps = steps,
              .split_steps = int(ceil_div(steps, division.splits)),
              .period = int(ceil_div(steps, ceil_div(steps, longest_period)))};
    for (int half = 0; half < halves; ++half) {
        const Tensor part = b.row_range(half * b.rows / halves, b.rows / halves);
        p.b[half] =
            Epilogue::run > 2 ? map_dealt_rows(part, Epilogue::run) : map_boxes(part, Shape::b_box_rows);
    }
    launch_overlapped(matmul_kernel<Shape, Epilogue>, 2 * std::min(queue.multiprocessors / 2, p.jobs()),
                      Shape::threads, sizeof(typename Shape::Shared), queue, p, epilogue);
}

}  // namespace fused
