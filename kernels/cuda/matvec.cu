// Matrix times vector. Its time is one trip to memory, so each output gets enough threads to ask for its
// whole row of weights at once.
#include "kernels/cuda/matvec.cuh"

#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/vectors.cuh"

namespace {

constexpr int most_rows = 4;  // each reads the weights again, if only from the cache

template <class Out, bool gated>
__global__ void __launch_bounds__(block_threads)
    matvec_kernel(Rows<BF16> input, Rows<BF16> weights, int rows, int inputs, int outputs, const BF16* bias,
                  Activation activation, Rows<Out> residual, Rows<Out> out) {
    constexpr int packs = RowLayout::most_packs;
    const int row = blockIdx.x % rows, wanted = blockIdx.x / rows * blockDim.y + threadIdx.y;
    const int output = min(wanted, outputs - 1);  // spare threads still join the barriers
    const bool writes = threadIdx.x == 0 && wanted < outputs;

    const int step = blockDim.x * pack_size;
    for (int col = threadIdx.x * pack_size; col < inputs; col += step) {
        prefetch(weights[output] + col);
        if (gated) prefetch(weights[outputs + output] + col);
    }
    if (writes && bias) prefetch(bias + output);
    await_earlier_kernels();

    // These wait for memory while the weights do.
    const BF16 zero(0.0f), first_bias = writes && bias ? bias[output] : zero;
    const BF16 second_bias = gated && writes && bias ? bias[outputs + output] : zero;
    const Out addend = writes && residual ? residual[row][output] : Out(0.0f);

    float first = 0, second = 0;  // the gate and the gated value, if there is one
    for (int begin = threadIdx.x * pack_size; begin < inputs; begin += packs * step) {
        Packed x[packs] = {}, first_weights[packs] = {}, second_weights[packs] = {};
#pragma unroll
        for (int p = 0; p < packs; ++p) {
            const int col = begin + p * step;
            if (col >= inputs) continue;
            first_weights[p] = load(weights[output] + col);
            if (gated) second_weights[p] = load(weights[outputs + output] + col);
            x[p] = load(input[row] + col);
        }
#pragma unroll
        for (int p = 0; p < packs; ++p) {
#pragma unroll
            for (int i = 0; i < pack_size; ++i) {
                first += x[p][i] * first_weights[p][i];
                if (gated) second += x[p][i] * second_weights[p][i];
            }
        }
    }
    gated ? sum_over_x(first, second) : sum_over_x(first);
    if (!writes) return;
    const float value = activate(activation, first + float(first_bias), second + float(second_bias)).value;
    out[row][output] = Out(value + float(addend));
}

template <class Out, bool gated>
void multiply(const Queue& queue, const Matmul& op, const Tensor& bias, Activation activation,
              const Tensor& residual) {
    const dim3 block = RowLayout(op.a.cols()).block;
    launch_overlapped(matvec_kernel<Out, gated>, op.out.rows * ceil_div(op.out.cols, block.y), block, 0,
                      queue, op.a.values, op.b.values, op.out.rows, op.a.cols(), op.out.cols, bias.as<BF16>(),
                      activation, residual, op.out);
}

}  // namespace

bool try_matvec(const Queue& queue, const Matmul& op) {
    if (op.out.rows > most_rows || op.a.transposed || !op.b.transposed) return false;
    if (is_fp8(op.a.values.type) || !in_packs(op.a.values) || !in_packs(op.b.values)) return false;

    if (const auto* store = std::get_if<epilogue::Store>(&op.epilogue)) {
        const auto run = op.out.type == Type::f32 ? multiply<float, false> : multiply<BF16, false>;
        run(queue, op, store->bias, Activation::none, store->residual);
        return true;
    }
    const auto* activate = std::get_if<epilogue::Activate>(&op.epilogue);
    if (!activate || activate->slopes) return false;
    const auto run = is_gated(activate->activation) ? multiply<BF16, true> : multiply<BF16, false>;
    run(queue, op, activate->bias, activate->activation, {});
    return true;
}
