// Where a layer runs its ops and takes its scratch memory, and the types that its matmuls' operands get.
//
// This is all that a layer knows of FP8. Without `scalings`, every operand is in the compute type.
#pragma once

#include "kernels/arena.h"

// The matmul operands of a layer, each with its own scale. Attention and the MLP both multiply a normed
// `input` by one weight, turn the product into `inner`, and multiply that by another.
enum class Role : uint8_t { input, in_weight, inner, slopes, out_weight, scaled_input, dout, dproduct };
constexpr int role_count = 8;

constexpr Type fp8_type(Role role) { return role >= Role::dout ? Type::e5m2 : Type::e4m3; }

enum class Twinned : bool { no, yes };

inline Tensor either(Tensor preferred, Tensor otherwise) { return preferred ? preferred : otherwise; }

struct Device {
    Backend& backend;
    Arena& arena;
    Scaling* scalings = nullptr;  // the layer's own, by Role

    Device with(Scaling* layer_scalings) const { return {backend, arena, layer_scalings}; }
    bool fp8() const { return scalings != nullptr; }
    void run(const Op& op) const { backend.run(op); }

    // Room for one row of `cols` elements for each row of x, in x's type.
    Tensor take(Tensor x, int64_t cols) const { return arena.take(x.type, x.rows, cols); }

    // The same, for a matmul's operand.
    Tensor take(Tensor x, int64_t cols, Role role, Twinned twin = Twinned::no) const {
        return fp8() ? take_fp8(x, cols, role, twin) : take(x, cols);
    }

    // Room for as much of a layer's input as its weight's gradient reads. In FP8 that is the twin alone, and
    // forward takes scratch for the rest with `with_rows`.
    Tensor keep_input(Tensor x) const {
        if (!fp8()) return take(x, x.cols);
        const Tensor twin = take_twin(x.rows, x.cols, Role::input);
        return {twin.data, twin.type, x.rows, x.cols, x.cols, twin.scaling, twin.data, twin.stride};
    }

    Tensor with_rows(Tensor input) const {
        if (input.twin_data) input.data = take_fp8(input, input.cols, Role::input).data;
        return input;
    }

    // The next three are absent outside FP8.
    Tensor take_fp8(Tensor x, int64_t cols, Role role, Twinned twin = Twinned::no) const {
        if (!fp8()) return {};
        Tensor room = arena.take(fp8_type(role), x.rows, cols);
        if (twin == Twinned::yes) {
            const Tensor other = take_twin(x.rows, cols, role);
            room.twin_data = other.data, room.twin_stride = other.stride;
        }
        return reuse_fp8(room, role);
    }

    // An FP8 tensor's memory in another role.
    Tensor reuse_fp8(Tensor room, Role role) const {
        if (!fp8()) return {};
        room.type = fp8_type(role), room.scaling = scalings + int(role);
        return room;
    }

    // A contiguous BF16 matrix's memory, as an FP8 matrix of its shape and a twin.
    Tensor split_fp8(Tensor room, Role role) const {
        room.twin_data = static_cast<std::byte*>(room.data) + room.size(), room.twin_stride = room.rows;
        return reuse_fp8(room, role);
    }

    // A weight as a matmul reads it: rounded now, into scratch, unless it already is. Backward needs the
    // twin.
    Tensor operand(Tensor weight, Role role, Twinned twin) const {
        if (!fp8() || is_fp8(weight.type)) return weight;
        const Tensor rounded = take_fp8(weight, weight.cols, role, twin);
        run(CopyRows{weight, rounded});
        return rounded;
    }

private:
    Tensor take_twin(int64_t rows, int64_t cols, Role role) const {
        return reuse_fp8(arena.take(fp8_type(role), cols, round_up(rows, 128)), role);
    }
};
