// The projection to queries, keys and values, which on Hopper turns the first two before it stores them.
#include "kernels/cuda/epilogues_bf16.cuh"
#include "kernels/cuda/fused_choice.cuh"

using namespace fused;

namespace {

// A tile is whole heads, and a thread that holds an element holds its partner too.
template <int HeadSize>
struct Rotate : Activate<Activation::none, false, Epilogue::cols / HeadSize * HeadSize> {
    using Store = Rotate::Activate;
    const int32_t* positions;
    const float* angles;  // [context, HeadSize]
    int rows, turning_cols;

    struct Carried : Epilogue::Carried {
        int positions[2 * bands];
        using Epilogue::Carried::Carried;
    };

    __device__ void start(auto& sums, Tile tile, auto& worker) const {
        tile.load_by_row(worker.positions, positions, rows);
        Store::start(sums, tile, worker);
    }

    __device__ void finish(auto& sums, Tile tile, auto& worker) const {
#pragma unroll
        for (int line = 0; line < 2 * bands; ++line) {
            if (tile.col < turning_cols)
                turn_row(sums[line / 2] + 2 * (line % 2), worker.positions[line], turning_cols - tile.col);
        }
        Store::finish(sums, tile, worker);
    }

    // x[i] and x[i + 1] are the row's columns from 2 i + thread_col(), for each multiple i of 4.
    __device__ void turn_row(float* x, int position, int count) const {
        const float* const own = angles + int64_t(position) * HeadSize + thread_col();
#pragma unroll
        for (int i = 0; i < HeadSize / 4; i += 4) {
            const float2 cosines = __ldg(reinterpret_cast<const float2*>(own + 2 * i)),
                         sines = __ldg(reinterpret_cast<const float2*>(own + 2 * i + HeadSize / 2));
#pragma unroll
            for (int col = 0; col < Store::cols; col += HeadSize) {
                if (col >= count) break;
                float *const first = x + col / 2 + i, *const second = first + HeadSize / 4;
                turn(first[0], second[0], cosines.x, sines.x);
                turn(first[1], second[1], cosines.y, sines.y);
            }
        }
    }
};

template <int HeadSize>
bool try_fused(const Queue& queue, const Matmul& op, const Rotary& rotary) {
    if (rotary.angles.cols != HeadSize || !rotary.angles.contiguous()) return false;
    const Bias bias{std::get<epilogue::Store>(op.epilogue).bias.as<BF16>(), int(op.out.cols)};
    const Rotate<HeadSize> rotate{{{}, map_patches(op.out), {}, bias},
                                  rotary.positions.as<int32_t>(),
                                  rotary.angles.as<float>(),
                                  int(op.out.rows),
                                  int(rotary.x.cols)};
    if (is_fp8(op.a.values.type)) {
        launch_matmul<Fp8Forward>(queue, op.a.values, op.b.values, rotate);
    } else {
        launch_matmul<Bf16Inputs<Depth::across, Depth::across>>(queue, op.a.values, op.b.values, rotate);
    }
    return true;
}

}  // namespace

// With QK-norm, backward needs the projection as it was, so the rotation has its own pass.
void launch(const Queue& queue, const RotatedMatmul& both) {
    const auto& [op, rotary] = both;
    const bool fuses =
        queue.hopper && suits_fused_matmul(op) && !rotary.query_gain && rotary.out.data == op.out.data;
    if (fuses && (try_fused<64>(queue, op, rotary) || try_fused<128>(queue, op, rotary))) return;
    launch(queue, op);
    launch(queue, rotary);
}
