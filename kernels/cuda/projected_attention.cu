// The way back through attention's output projection. On Hopper its epilogue takes each head's dout . out,
// which the single backward pass would otherwise need a kernel of its own for.
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/epilogues_bf16.cuh"
#include "kernels/cuda/fused_choice.cuh"

using namespace fused;

namespace {

// A patch is 16 rows of one head of one sequence.
template <int Bands>
struct Deltas : Epilogue {
    static constexpr int load_slots = cols / panel_cols;
    CUtensorMap dout, out;
    float* deltas;  // [sequences, heads, length]
    unsigned sequences, heads, length;

    __device__ static Box box(Tile tile, int nth) { return tile.patch(nth / load_slots, nth % load_slots); }

    __device__ void start(auto& sums, Tile tile, auto& patches) const {
        patches.template request_first<Bands * load_slots>(out, [&](int nth) { return box(tile, nth); });
        clear(sums);
    }

    __device__ void finish(auto& sums, Tile tile, auto& patches) const {
        constexpr int total = Bands * load_slots;
#pragma unroll
        for (int nth = 0; nth < total; ++nth) {
            uint32_t out_pairs[patch_pairs], dout_pairs[patch_pairs];
            load_rows<warp_rows>(out_pairs, patches.receive(nth), 0);
            pack_pairs(dout_pairs, sums[nth / load_slots] + nth % load_slots * patch_values);
            float dots[2] = {};
#pragma unroll
            for (int i = 0; i < patch_pairs; ++i) {
                // Attention subtracts the delta from products of dout as it is stored, so it is rounded here.
                const float2 x = unpack_pair(dout_pairs[i]), y = unpack_pair(out_pairs[i]);
                dots[i % 2] = dots[i % 2] + x.x * y.x + x.y * y.y;
            }
            patches.store(dout, box(tile, nth), dout_pairs);
            if (const int next = nth + load_slots; next < total) patches.request(next, out, box(tile, next));
            store_deltas(box(tile, nth), dots);
        }
    }

    __device__ void store_deltas(Box patch, const float (&dots)[2]) const {
        const unsigned sequence = patch.row / length, head = patch.col / panel_cols;
        float* const first = deltas + int64_t(sequence * heads + head) * length + patch.row % length;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float delta = row_sum(dots[half]);
            if (thread_col() == 0 && sequence < sequences && head < heads) first[fragment_row(half)] = delta;
        }
    }
};

template <class In>
void launch_with_deltas(const Queue& queue, Tensor a, Tensor b, const AttentionBackward& op) {
    const Attention& forward = op.forward;
    const Deltas<In::own_bands> deltas{{},
                                       map_patches(op.dout),
                                       map_patches(forward.out),
                                       op.deltas.as<float>(),
                                       unsigned(op.dout.rows / forward.length),
                                       unsigned(op.dout.cols / forward.head_size),
                                       unsigned(forward.length)};
    launch_matmul<In>(queue, a, b, deltas);
}

}  // namespace

void launch(const Queue& queue, const ProjectedAttentionBackward& both) {
    const auto& [op, backward] = both;
    const bool unpadded =
        backward.forward.head_size == panel_cols && backward.forward.length == backward.deltas.cols;
    if (!unpadded || !suits_single_pass(queue, backward) || !suits_fused_matmul(op) ||
        library_is_faster(queue, op)) {
        launch(queue, op);
        return launch(queue, backward);
    }
    if (is_fp8(op.a.values.type)) {
        launch_with_deltas<Fp8Backward<>>(queue, op.a.values, op.b.values.twin(), backward);
    } else {
        launch_with_deltas<Bf16Inputs<Depth::across, Depth::down>>(queue, op.a.values, op.b.values, backward);
    }
    launch_single_pass(queue, backward);
}
