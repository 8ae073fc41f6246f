#include "gpt/model/layers.h"

using namespace epilogue;

namespace {

// The kernels' own tiles divide this many rows.
int64_t whole_rows(bool fp8) { return fp8 ? 256 : 128; }

// Tiles of at most `limit` rows, evened out so that the last is not a sliver.
struct Tiles {
    int64_t limit, whole;

    // A tile's rows are its twin's columns, which must start on a 16-byte boundary.
    Tiles(Device device, int64_t limit)
        : limit(round_up(limit, device.fp8() ? 16 : 1)), whole(whole_rows(device.fp8())) {}

    Tensor largest(Tensor x) const { return x.row_range(0, std::min(limit, x.rows)); }

    // Calls `work(first, count)`.
    template <class Work>
    void for_each(int64_t rows, const Work& work) const {
        if (rows == 0) return;
        const int64_t step = std::min(limit, round_up(ceil_div(rows, ceil_div(rows, limit)), whole));
        for (int64_t first = 0; first < rows; first += step) work(first, std::min(step, rows - first));
    }
};

Mlp::Kept take_activations(Device device, const Mlp& mlp, Tensor normed, bool for_backward) {
    return {normed, device.take(normed, mlp.down.weight.cols, Role::inner),
            for_backward ? device.take(normed, mlp.up.weight.rows, Role::slopes) : Tensor{}};
}

// Calls `work(first, count, activations)` on all that is kept, or else on each tile with scratch.
template <class Work>
void for_each_mlp_tile(Device device, const Mlp& mlp, Tensor x, bool backward, const Work& work) {
    if (const auto [normed, hidden, slopes] = mlp.kept; hidden)
        return work(0, x.rows, {backward ? normed : device.with_rows(normed), hidden, slopes});
    const Tiles tiles(device, mlp.tile);
    const Tensor normed = device.take(tiles.largest(x), x.cols, Role::input, Twinned(backward));
    const Mlp::Kept room = take_activations(device, mlp, normed, backward);
    tiles.for_each(x.rows, [&](int64_t first, int64_t count) {
        work(first, count,
             {room.normed.row_range(0, count), room.hidden.row_range(0, count),
              room.slopes.row_range(0, count)});
    });
}

void project_up(Device device, const Mlp& mlp, Tensor up, Tensor x, const Mlp::Kept& tile) {
    device.run(mlp.normalizer.forward(mlp.norm, x, tile.normed));
    device.run(
        Matmul{tile.normed, transposed(up), tile.hidden, Activate{mlp.activation, mlp.up.bias, tile.slopes}});
}

}  // namespace

Mlp::Kept mlp_keep(Device device, const Mlp& mlp, Tensor x) {
    return take_activations(device, mlp, device.keep_input(x), true);
}

void mlp_forward(Device device, const Mlp& mlp, Tensor x, Tensor out) {
    const Arena::Scope scope(device.arena);
    const Tensor up = device.operand(mlp.up.weight, Role::in_weight, Twinned::no);
    const Tensor down = device.operand(mlp.down.weight, Role::out_weight, Twinned::no);
    for_each_mlp_tile(device, mlp, x, false, [&](int64_t first, int64_t count, const Mlp::Kept& tile) {
        const Tensor x_tile = x.row_range(first, count), out_tile = out.row_range(first, count);
        project_up(device, mlp, up, x_tile, tile);
        device.run(Matmul{tile.hidden, transposed(down), out_tile, Store{mlp.down.bias, x_tile}});
    });
}

void mlp_backward(Device device, const Mlp& mlp, Tensor x, const ResidualGradient& residual,
                  const MlpGradients& gradients) {
    const Arena::Scope scope(device.arena);
    const Tensor up = device.operand(mlp.up.weight, Role::in_weight, Twinned::yes);
    const Tensor down = device.operand(mlp.down.weight, Role::out_weight, Twinned::yes);
    for_each_mlp_tile(device, mlp, x, true, [&](int64_t first, int64_t count, const Mlp::Kept& tile) {
        const Arena::Scope tile_scope(device.arena);
        const Tensor x_tile = x.row_range(first, count);
        const ResidualGradient part = residual.row_range(first, count);
        // Each overwrites what it no longer needs, where that is large enough.
        const Tensor dup = either(device.reuse_fp8(tile.slopes, Role::dproduct), tile.slopes);
        const Tensor dnormed = device.fp8() ? device.take(x_tile, x.cols) : tile.normed;

        if (!mlp.kept.hidden) project_up(device, mlp, up, x_tile, tile);
        device.run(Matmul{transposed(part.dout()), tile.hidden, gradients.down, Accumulate{}});
        device.run(Matmul{part.dout(), down, dup, TimesSlopes{tile.slopes}});
        device.run(Matmul{transposed(dup), tile.normed, gradients.up.weight, Accumulate{gradients.up.bias}});
        device.run(Matmul{dup, up, dnormed, Store{}});
        device.run(mlp.normalizer.backward(mlp.norm, x_tile, dnormed, part.dx, gradients.norm,
                                           gradients.dx_sums, part.dx_fp8));
    });
}

// A tile's logits are turned into their own gradient and used up at once: three matmuls, none repeated. The
// gradient lacks a factor for each row (see LogitsLoss), which goes onto the narrow tensors instead.
void head_loss(Device device, const Head& head) {
    const Arena::Scope scope(device.arena);
    const Tiles tiles(device, head.tile);
    const Tensor largest = tiles.largest(head.x);
    const int64_t width = head.x.cols;
    const Tensor weight = device.operand(head.weight, Role::in_weight, Twinned(bool(head.dx)));
    const Tensor wide = device.arena.take(device.fp8() ? Type::e5m2 : head.x.type, largest.rows, weight.rows);
    const Tensor row_scales =
        head.dx || device.fp8() ? device.arena.take(Type::f32, 1, largest.rows) : Tensor{};

    if (head.dx && head.counted_rows) device.run(Zero{head.dx});
    tiles.for_each(head.targets.cols, [&](int64_t first, int64_t count) {
        const Tensor rows = head.counted_rows.col_range(first, count),
                     scales = row_scales.col_range(0, count);
        const Tensor dlogits = wide.row_range(0, count);
        {
            const Arena::Scope operand_scope(device.arena);
            const Tensor gathered = device.take(largest, width, Role::input).row_range(0, count);
            const Tensor x = rows ? gathered : head.x.row_range(first, count);
            if (rows) device.run(CopyRows{.from = head.x, .to = x, .from_rows = rows});
            device.run(LogitsLoss{x, weight, head.targets.col_range(first, count), head.vocab, head.scale,
                                  head.losses.col_range(first, count), dlogits, scales});
            if (!head.dx) return;

            const Tensor scaled_x =
                device.take(largest, width, Role::scaled_input, Twinned::yes).row_range(0, count);
            device.run(CopyRows{.from = x, .to = scaled_x, .scales = scales});
            device.run(Matmul{transposed(dlogits), scaled_x, head.dweight, Accumulate{}});
        }
        const Arena::Scope sums_scope(device.arena);
        const Tensor unscaled_dx = device.arena.take(Type::f32, largest.rows, width).row_range(0, count);
        const Tensor dx = rows ? head.dx : head.dx.row_range(first, count);
        device.run(Matmul{dlogits, weight, unscaled_dx, Store{}});
        device.run(CopyRows{.from = unscaled_dx, .to = dx, .to_rows = rows, .scales = scales});
    });
}

// On a GPU, a tile must fill the card for many waves. On a CPU it need only outweigh a pass over the weights.
constexpr int64_t cpu_tile = 1024;

static int64_t rows_within(int64_t mebibytes, int64_t cols, Type type) {
    const int64_t whole = whole_rows(is_fp8(type));
    return std::max<int64_t>(1024, (mebibytes << 20) / (cols * size_of(type)) / whole * whole);
}

int64_t default_mlp_tile(const DeviceInfo& device, int64_t hidden, Type type) {
    return device.is_gpu ? rows_within(96, hidden, type) : cpu_tile;
}

int64_t default_head_tile(const DeviceInfo& device, int64_t padded_vocab, int64_t spare_bytes, Type type) {
    const int64_t most = (spare_bytes >= 384 << 20 ? 8192 : 4096) / size_of(type);
    const int64_t mebibytes = std::max<int64_t>(400, spare_bytes >> 20);
    return device.is_gpu ? std::min(most, rows_within(mebibytes, padded_vocab, type)) : cpu_tile / 2;
}
