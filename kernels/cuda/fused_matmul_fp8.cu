// Picks the layouts and the epilogue for an FP8 matmul on Hopper.
#include "kernels/cuda/epilogues_bf16.cuh"
#include "kernels/cuda/epilogues_fp8.cuh"
#include "kernels/cuda/fused_choice.cuh"

namespace fused {
namespace {

// The rows of b that give the product's columns.
Tensor b_rows(const Matmul& op) { return op.b.transposed ? op.b.values : op.b.values.twin(); }

bool is_forward(const Matmul& op) { return op.a.values.type == Type::e4m3; }

template <class In, class Kind>
bool run(const Queue& queue, const Matmul& op, const Kind& epilogue) {
    const bool whole_runs = b_rows(op).rows % ((Kind::gated ? 8 : 4) * Kind::run) == 0;
    if (op.a.transposed || op.a.values.type != In::a_type || !whole_runs) return false;
    launch_matmul<In>(queue, op.a.values, b_rows(op), epilogue);
    return true;
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Store& store) {
    // The head's input gradient: its depth is the whole vocabulary, and so is split.
    if (op.out.type == Type::f32 && !is_forward(op) && !store.bias && !store.residual) {
        launch_accumulate<Fp8Backward<>, Adding::from_zero>(queue, op.a.values, b_rows(op), op.out);
        return true;
    }
    if (op.out.type != Type::bf16 || library_is_faster(queue, op)) return false;
    const CUtensorMap out = map_patches(op.out);
    const Bias bias{store.bias.as<BF16>(), int(op.out.cols)};
    if (store.residual)
        return run<Fp8Forward>(queue, op, Combine<false, 1>{{}, out, map_patches(store.residual), bias});
    const Activate<Activation::none, false> plain{{}, out, {}, bias};
    return run<Fp8Forward>(queue, op, plain) || run<Fp8Backward<>>(queue, op, plain);
}

template <Activation Kind>
bool run_activation(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    if (activate.activation != Kind) return false;
    const ByteRows slopes(activate.slopes, 1 + is_gated(Kind));
    const Bias bias{activate.bias.as<BF16>(), int(op.out.cols)};
    return activate.slopes ? run<Fp8Forward>(queue, op, ActivateFp8<Kind, true>{{}, op.out, slopes, bias})
                           : run<Fp8Forward>(queue, op, ActivateFp8<Kind, false>{{}, op.out, slopes, bias});
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    return run_activation<Activation::gelu>(queue, op, activate) ||
           run_activation<Activation::swiglu>(queue, op, activate);
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::TimesSlopes& times) {
    return op.out.cols == op.b.cols()
               ? run<Fp8Backward<>>(queue, op, TimesSlopesFp8<1>(op.out, times.slopes))
               : run<Fp8Backward<>>(queue, op, TimesSlopesFp8<2>(op.out, times.slopes));
}

// The kernel can transpose only its left operand, so where it is a that has the twin, the two change places.
bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Accumulate& accumulate) {
    const Tensor a = op.a.values, b = op.b.values;
    if (!op.a.transposed) return false;
    if (b.twin()) {
        launch_accumulate<Fp8Backward<Depth::down>, Adding::with_bias, RowOrder::interleaved>(
            queue, a, b.twin(), op.out, accumulate.bias_gradient);
    } else {
        using Flipped = Inputs<Type::e4m3, Depth::down, Type::e5m2, Depth::across>;
        launch_accumulate<Flipped, Adding::only, RowOrder::interleaved_and_flipped>(queue, b, a.twin(),
                                                                                    op.out);
    }
    return true;
}

}  // namespace

bool try_fp8_matmul(const Queue& queue, const Matmul& op) {
    return std::visit([&](const auto& epilogue) { return run_fused(queue, op, epilogue); }, op.epilogue);
}

}  // namespace fused
