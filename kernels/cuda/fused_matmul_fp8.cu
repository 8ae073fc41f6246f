// Picks the layouts and the epilogue for an FP8 matmul on Hopper.
#include "kernels/cuda/epilogues_bf16.cuh"
#include "kernels/cuda/epilogues_fp8.cuh"
#include "kernels/cuda/fused_choice.cuh"

namespace fused {
namespace {

template <Depth A = Depth::across>
using Fp8Backward = Inputs<Type::e5m2, A, Type::e4m3, Depth::across>;
using Quick = Inputs<Type::e5m2, Depth::across, Type::e4m3, Depth::across, false>;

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
    const int library = trial("MM_LIB", 0);
    if (op.out.type != Type::bf16 || library == 1 || (library == 0 && library_is_faster(queue, op)))
        return false;
    const CUtensorMap out = map_patches(op.out);
    const Bias bias{store.bias.as<BF16>(), int(op.out.cols)};
    if (store.residual)
        return run<Fp8Forward>(queue, op, Combine<false, 1>{{}, out, map_patches(store.residual), bias});
    const Activate<Activation::none, false> plain{{}, out, {}, bias};
    if (trial("MM_QUICK", 0) && !is_forward(op)) return run<Quick>(queue, op, plain);
    return run<Fp8Forward>(queue, op, plain) || run<Fp8Backward<>>(queue, op, plain);
}

template <Activation Kind, int Run = 16>
bool run_activation(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    if (activate.activation != Kind) return false;
    const ByteRows slopes(activate.slopes, 1 + is_gated(Kind));
    const Bias bias{activate.bias.as<BF16>(), int(op.out.cols)};
    return activate.slopes
               ? run<Fp8Forward>(queue, op, ActivateFp8<Kind, true, Run>{{}, op.out, slopes, bias})
               : run<Fp8Forward>(queue, op, ActivateFp8<Kind, false, Run>{{}, op.out, slopes, bias});
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    return run_activation<Activation::gelu>(queue, op, activate) ||
           (trial("MM_RUN8", 0) && run_activation<Activation::swiglu, 8>(queue, op, activate)) ||
           run_activation<Activation::swiglu>(queue, op, activate);
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::TimesSlopes& times) {
    const int halves = op.out.cols / op.b.cols();
    const ByteRows out(op.out, halves), slopes(times.slopes, halves);
    if (trial("MM_QUICK", 0) && halves == 1) return run<Quick>(queue, op, TimesSlopesFp8<1>{{}, out, slopes});
    return halves == 2 ? run<Fp8Backward<>>(queue, op, TimesSlopesFp8<2>{{}, out, slopes})
                       : run<Fp8Backward<>>(queue, op, TimesSlopesFp8<1>{{}, out, slopes});
}

// The kernel can transpose only its left operand, so where it is a that has the twin, the two change places.
bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Accumulate& accumulate) {
    const Tensor a = op.a.values, b = op.b.values;
    if (!op.a.transposed) {
        if (accumulate.bias_gradient) return false;
        launch_accumulate<Fp8Backward<>, RowOrder::plain, false>(queue, a, b_rows(op), op.out);
    } else if (b.twin()) {
        launch_accumulate<Fp8Backward<Depth::down>, RowOrder::interleaved>(queue, a, b.twin(), op.out,
                                                                           accumulate.bias_gradient);
    } else {
        using Flipped = Inputs<Type::e4m3, Depth::down, Type::e5m2, Depth::across>;
        launch_accumulate<Flipped, RowOrder::interleaved_and_flipped, false>(queue, b, a.twin(), op.out);
    }
    return true;
}

}  // namespace

bool try_fp8_matmul(const Queue& queue, const Matmul& op) {
    return std::visit([&](const auto& epilogue) { return run_fused(queue, op, epilogue); }, op.epilogue);
}

}  // namespace fused
