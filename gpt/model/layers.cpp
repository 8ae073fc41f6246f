#include "gpt/model/layers.h"

using namespace epilogue;

namespace {

// Calls `work(first, count)` on tiles of at most `limit` rows, evened out so that the last is not a sliver.
template <class Work>
void for_each_tile(int64_t rows, int64_t limit, const Work& work) {
    if (rows == 0) return;
    const int64_t step = std::min(limit, round_up(ceil_div(rows, ceil_div(rows, limit)), 128));
    for (int64_t first = 0; first < rows; first += step) work(first, std::min(step, rows - first));
}

Mlp::Kept row_range(const Mlp::Kept& all, int64_t first, int64_t count) {
    return {all.normed.row_range(first, count), all.hidden.row_range(first, count),
            all.slopes.row_range(first, count)};
}

// Calls `work(first, count, activations)` on each tile, with its part of what is kept or else with scratch.
template <class Work>
void for_each_mlp_tile(Device device, const Mlp& mlp, Tensor x, bool needs_slopes, const Work& work) {
    const Arena::Scope scope(device.arena);
    Mlp::Kept room = mlp.kept;
    if (!mlp.kept.hidden) {
        const Tensor tile = x.row_range(0, std::min(mlp.tile, x.rows));
        room = {device.take(tile, x.cols), device.take(tile, mlp.down.weight.cols),
                needs_slopes ? device.take(tile, mlp.up.weight.rows) : Tensor{}};
    }
    for_each_tile(x.rows, mlp.tile, [&](int64_t first, int64_t count) {
        work(first, count, row_range(room, mlp.kept.hidden ? first : 0, count));
    });
}

void project_up(Device device, const Mlp& mlp, Tensor x, const Mlp::Kept& tile) {
    device.run(mlp.normalizer.forward(mlp.norm, x, tile.normed));
    device.run(Matmul{tile.normed, transposed(mlp.up.weight), tile.hidden,
                      Activate{mlp.activation, mlp.up.bias, tile.slopes}});
}

}  // namespace

void mlp_forward(Device device, const Mlp& mlp, Tensor x, Tensor out) {
    for_each_mlp_tile(device, mlp, x, false, [&](int64_t first, int64_t count, const Mlp::Kept& tile) {
        const Tensor x_tile = x.row_range(first, count), out_tile = out.row_range(first, count);
        project_up(device, mlp, x_tile, tile);
        device.run(Matmul{tile.hidden, transposed(mlp.down.weight), out_tile, Store{mlp.down.bias, x_tile}});
    });
}

void mlp_backward(Device device, const Mlp& mlp, Tensor x, Tensor dx, const MlpGradients& gradients) {
    for_each_mlp_tile(device, mlp, x, true, [&](int64_t first, int64_t count, const Mlp::Kept& tile) {
        const Tensor x_tile = x.row_range(first, count), dx_tile = dx.row_range(first, count);
        const Tensor dup = tile.slopes, dnormed = tile.normed;  // each overwrites what it no longer needs
        if (!mlp.kept.hidden) project_up(device, mlp, x_tile, tile);
        device.run(Matmul{transposed(dx_tile), tile.hidden, gradients.down, Accumulate{}});
        device.run(Matmul{dx_tile, mlp.down.weight, dup, TimesSlopes{tile.slopes}});
        device.run(Matmul{transposed(dup), tile.normed, gradients.up.weight, Accumulate{gradients.up.bias}});
        device.run(Matmul{dup, mlp.up.weight, dnormed, Store{}});
        device.run(
            mlp.normalizer.backward(mlp.norm, x_tile, dnormed, dx_tile, gradients.norm, gradients.dx_sums));
    });
}

// A tile's logits are turned into their own gradient and used up at once: three matmuls, none repeated. The
// gradient lacks a factor for each row (see LogitsLoss), which goes onto the narrow tensors instead.
void head_loss(Device device, const Head& head) {
    const Arena::Scope scope(device.arena);
    const Tensor largest = head.x.row_range(0, std::min(head.tile, head.x.rows));
    const Tensor wide = device.take(largest, head.weight.rows);
    const Tensor narrow = device.take(largest, head.x.cols);
    const Tensor narrow_sums = head.dx ? device.arena.take(Type::f32, largest.rows, head.x.cols) : Tensor{};
    const Tensor row_scales = head.dx ? device.arena.take(Type::f32, 1, largest.rows) : Tensor{};

    if (head.dx && head.counted_rows) device.run(Zero{head.dx});
    for_each_tile(head.targets.cols, head.tile, [&](int64_t first, int64_t count) {
        const Tensor rows = head.counted_rows.col_range(first, count),
                     scales = row_scales.col_range(0, count);
        const Tensor dlogits = wide.row_range(0, count), x_copy = narrow.row_range(0, count);
        const Tensor x = rows ? x_copy : head.x.row_range(first, count);
        if (rows) device.run(CopyRows{.from = head.x, .to = x, .from_rows = rows});
        device.run(LogitsLoss{x, head.weight, head.targets.col_range(first, count), head.vocab, head.scale,
                              head.losses.col_range(first, count), dlogits, scales});
        if (!head.dx) return;

        const Tensor unscaled_dx = narrow_sums.row_range(0, count);
        const Tensor dx = rows ? head.dx : head.dx.row_range(first, count);
        device.run(CopyRows{.from = x, .to = x_copy, .scales = scales});
        device.run(Matmul{transposed(dlogits), x_copy, head.dweight, Accumulate{}});
        device.run(Matmul{dlogits, head.weight, unscaled_dx, Store{}});
        device.run(CopyRows{.from = unscaled_dx, .to = dx, .to_rows = rows, .scales = scales});
    });
}

// On a GPU, a tile must fill the card for many waves. On a CPU it need only outweigh a pass over the weights.
constexpr int64_t cpu_tile = 1024;

static int64_t rows_within(int64_t mebibytes, int64_t cols) {
    return std::max<int64_t>(1024, (mebibytes << 20) / (cols * size_of(Type::bf16)) / 128 * 128);
}

int64_t default_mlp_tile(const DeviceInfo& device, int64_t hidden) {
    return device.is_gpu ? rows_within(96, hidden) : cpu_tile;
}

int64_t default_head_tile(const DeviceInfo& device, int64_t padded_vocab, int64_t spare_bytes) {
    const int64_t most = spare_bytes >= 384 << 20 ? 4096 : 2048;
    return device.is_gpu ? std::min(most, rows_within(400, padded_vocab)) : cpu_tile / 2;
}
