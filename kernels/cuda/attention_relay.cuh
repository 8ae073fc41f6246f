// The query gradient, taken beside the key and value gradients, which gives heads of 64 a backward of one
// pass.
//
// The two warpgroups that keep a block's keys leave each step's gradients of the scores in shared memory. A
// third multiplies them by the keys, which gives this block's share of a 64 x 64 piece of dq. The blocks of a
// head add their shares to an FP32 sum in the order of their keys, so the result never varies, and the last
// takes the sum back and stores dq. A block waits only for blocks that were drawn before it, so none waits
// for ever.
//
// The waiting is left to couriers, each a thread that moves pieces between the sums and its own tray in
// shared memory. A trip takes longer than a step, so they go in rotation.
#pragma once

#include "kernels/cuda/attention_problem.cuh"
#include "kernels/cuda/tma.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace attention {

constexpr int relay_keys = 2 * warpgroup_rows, relay_couriers = 3;
constexpr int piece_rows = warpgroup_rows, piece_cols = panel_cols;
constexpr int piece_floats = piece_rows * piece_cols, piece_bytes = piece_floats * sizeof(float);

// Stores a piece, or adds it to what is there. Returns once its shared memory is free again.
__device__ __forceinline__ void send_piece(float* to, uint32_t from, bool add) {
    if (add) {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
                     "r"(from), "n"(piece_bytes)
                     : "memory");
    } else {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
                     "n"(piece_bytes)
                     : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    await_stores_read<0>();
}

// A block's place in the line of those whose keys a step's queries see.
struct Turn {
    const Problem& p;
    int first_key;
    Place queries;

    __device__ bool first() const { return p.document_of(queries.sequence, queries.row).begin >= first_key; }
    __device__ bool last() const { return queries.row < first_key + relay_keys; }
};

struct Tray {
    float4 piece[piece_floats / 4];  // in the order of its fragments, as are the sums
    Barrier fetched, used, cleared;
};

// What a block's warps share. A step's place in the ring is also that of its tray.
struct Relay {
    using Position = Cursor<relay_couriers>;

    BF16 dscores[relay_couriers][relay_keys * piece_rows];
    Tray trays[relay_couriers];
    Ring<relay_couriers> ring;

    __device__ void init() {
        for (Barrier& filled : ring.filled) filled.init(relay_keys / warp_rows);
        for (Barrier& drained : ring.drained) drained.init(piece_rows / warp_rows);
        for (Tray& tray : trays)
            tray.fetched.init(1), tray.used.init(warpgroup_threads), tray.cleared.init(1);
    }

    // Each warp that keeps keys calls this once a step.
    __device__ void offer(Position at, int warp, const uint32_t (&pairs)[piece_rows / 4]) {
        ring.await_room(at);
        store_rows<relay_keys>(shared_address(dscores[at.slot]) + warp * warp_rows * panel_row_bytes, pairs);
        if (lane_index() == 0) ring.filled[at.slot].arrive();
    }
};

// The third warpgroup's work.
class PieceMaker {
public:
    __device__ explicit PieceMaker(Relay& relay) : relay_(relay) {}

    __device__ void step(const Turn& turn, uint32_t keys, Scaling& scaling) {
        float dq[count];
        multiply(dq, keys);
        exchange(dq, turn);
        at_.step();
        if (!turn.last()) return;

        const Problem& p = turn.p;
        Place place = turn.queries;
        place.row += threadIdx.x % warpgroup_threads / warp_lanes * warp_rows;
#pragma unroll
        for (float& value : dq) value *= p.scale;
        if (p.fp8_outputs[2].data) return store_fp8<Type::e5m2>(p, p.fp8_outputs[2], place, dq, scaling);
        uint32_t pairs[count / 2];
        pack_pairs(pairs, dq);
        store_pairs(p, p.outputs[2], place, pairs);
    }

private:
    static constexpr int count = piece_floats / warpgroup_threads;

    __device__ void multiply(float (&dq)[count], uint32_t keys) const {
        const uint64_t a = describe(shared_address(relay_.dscores[at_.slot])), b = describe(keys);
        relay_.ring.await_data(at_);
        wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < relay_keys / 16; ++slice) {
            const uint32_t offset = slice_offset<Depth::down, relay_keys>(slice);
            wgmma<Depth::down, Depth::down>(dq, advance(a, offset), advance(b, offset), slice > 0);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(dq);
        if (lane_index() == 0) relay_.ring.drained[at_.slot].arrive();
    }

    // Leaves this block's share on the tray or, in the last turn, adds to it those of the others.
    __device__ void exchange(float (&dq)[count], const Turn& turn) {
        Tray& tray = relay_.trays[at_.slot];
        float4* const own = tray.piece + threadIdx.x % warpgroup_threads;
        tray.cleared.wait(at_.parity ^ 1);
        if (!turn.last()) {
#pragma unroll
            for (int i = 0; i < count; i += 4)
                own[i / 4 * warpgroup_threads] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
            fence_for_accelerator();
        } else if (!turn.first()) {
            tray.fetched.wait(fetch_parities_ >> at_.slot & 1);
            fetch_parities_ ^= 1 << at_.slot;
#pragma unroll
            for (int i = 0; i < count; i += 4) {
                const float4 sum = own[i / 4 * warpgroup_threads];
                dq[i] += sum.x, dq[i + 1] += sum.y, dq[i + 2] += sum.z, dq[i + 3] += sum.w;
            }
        }
        tray.used.arrive();
    }

    Relay& relay_;
    Relay::Position at_;
    unsigned fetch_parities_ = 0;  // a bit for each tray
};

// A courier's work for one block.
//
// Heads use the slots of sums in rotation. Beside each piece there, a word counts the blocks that have had
// their turn, or needed none, since the kernel began. The slot's last head returns it to zero.
class Courier {
public:
    __device__ Courier(const Problem& p, Place keys) : p_(p), keys_(keys) {
        const unsigned key_heads = p.heads / p.group, head = keys.sequence * key_heads + keys.head;
        const unsigned blocks = p.padded_length / relay_keys;
        slot_ = head % p.sums.slots;
        opening_ = head / p.sums.slots * blocks;
        closing_ = head + p.sums.slots < p.sequences * key_heads ? opening_ + blocks : 0;
    }

    // `parity` alternates from one of a tray's steps to the next.
    __device__ void carry(Tray& tray, Place queries, int parity) const {
        const unsigned head = slot_ * p_.group + queries.head - keys_.head * p_.group;
        const unsigned piece = (head * p_.padded_length + queries.row) / piece_rows;
        float* const sum = p_.sums.values + piece * piece_floats;
        const Turn turn{p_, keys_.row, queries};
        const bool first = turn.first(), last = turn.last();
        const unsigned own = opening_ + unsigned(keys_.row) / relay_keys;

        await_value(p_.sums.turns + piece, first ? opening_ : own);
        if (last && !first) {
            tray.fetched.arrive_expecting(piece_bytes);
            load_bytes(shared_address(tray.piece), sum, piece_bytes, tray.fetched);
        }
        tray.used.wait(parity);
        if (!last) send_piece(sum, shared_address(tray.piece), !first);
        tray.cleared.arrive();
        publish_value(p_.sums.turns + piece, last ? closing_ : own + 1);
    }

private:
    const Problem& p_;
    const Place keys_;
    unsigned slot_, opening_, closing_;
};

}  // namespace attention
