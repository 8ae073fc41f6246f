// Picks the epilogue for a matmul on Hopper.
#include "kernels/cuda/epilogues_bf16.cuh"
#include "kernels/cuda/fused_choice.cuh"

using namespace fused;

namespace {

// Each epilogue is built only for the layouts that the model gives it.
template <Depth A, Depth B, class Kind>
bool run(const Queue& queue, const Matmul& op, const Kind& epilogue) {
    if (op.a.transposed != (A == Depth::down) || op.b.transposed != (B == Depth::across)) return false;
    launch_matmul<Bf16Inputs<A, B>>(queue, op.a.values, op.b.values, epilogue);
    return true;
}

template <class Kind>
bool run_forward(const Queue& queue, const Matmul& op, const Kind& epilogue) {
    return run<Depth::across, Depth::across>(queue, op, epilogue);
}

template <class Kind>
bool run_backward(const Queue& queue, const Matmul& op, const Kind& epilogue) {
    return run<Depth::across, Depth::down>(queue, op, epilogue);
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Store& store) {
    if (op.out.type != Type::bf16 || library_is_faster(queue, op)) return false;
    const CUtensorMap out = map_patches(op.out);
    const Bias bias{store.bias.as<BF16>(), int(op.out.cols)};
    if (store.residual)
        return run_forward(queue, op, Combine<false, 1>{{}, out, map_patches(store.residual), bias});
    const Activate<Activation::none, false> plain{{}, out, {}, bias};
    return run_forward(queue, op, plain) || run_backward(queue, op, plain);
}

template <Activation Kind>
bool run_activation(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    if (activate.activation != Kind) return false;
    const CUtensorMap out = map_patches(op.out), slopes = map_patches(activate.slopes, 1 + is_gated(Kind));
    const Bias bias{activate.bias.as<BF16>(), int(op.out.cols)};
    return activate.slopes ? run_forward(queue, op, Activate<Kind, true>{{}, out, slopes, bias})
                           : run_forward(queue, op, Activate<Kind, false>{{}, out, slopes, bias});
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Activate& activate) {
    return run_activation<Activation::gelu>(queue, op, activate) ||
           run_activation<Activation::swiglu>(queue, op, activate);
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::TimesSlopes& times) {
    const int halves = op.out.cols / op.b.cols();
    const CUtensorMap out = map_patches(op.out, halves), slopes = map_patches(times.slopes, halves);
    return halves == 2 ? run_backward(queue, op, Combine<true, 2>{{}, out, slopes})
                       : run_backward(queue, op, Combine<true, 1>{{}, out, slopes});
}

bool run_fused(const Queue& queue, const Matmul& op, const epilogue::Accumulate& accumulate) {
    if (!op.a.transposed || op.b.transposed) return false;
    launch_accumulate<Bf16Inputs<Depth::down, Depth::down>, Adding::with_bias>(
        queue, op.a.values, op.b.values, op.out, accumulate.bias_gradient);
    return true;
}

}  // namespace

bool try_fused_matmul(const Queue& queue, const Matmul& op) {
    if (!suits_fused_matmul(op)) return false;
    if (is_fp8(op.a.values.type)) return try_fp8_matmul(queue, op);
    return std::visit([&](const auto& epilogue) { return run_fused(queue, op, epilogue); }, op.epilogue);
}
