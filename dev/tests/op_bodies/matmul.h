// Matmuls, with each epilogue.
#pragma once

#include "dev/tests/op_bodies/common.h"

namespace op_bodies {

// Layouts are named as in BLAS: "nt" is a as it lies, times b transposed. In FP8, a is a gradient unless the
// layout is "nt".
struct Product {
    int64_t m, n, k;
    std::string layout;
    Options a = 0, b = a;  // `fp8`, and `twin`

    // Tensor cores sum FP8 products in about 14 bits, even if for only a short run of the depth at a time.
    Tolerance in_fp32() const { return {!(a & fp8) ? 0 : layout == "nt" ? 0.5 : 0.25}; }

    // The product's elements have a deviation of 1.
    Matmul op(Trial& trial, Tensor out, decltype(Matmul::epilogue) epilogue) const {
        const auto operand = [&](char letter, int64_t rows, int64_t cols, float deviation, Type narrow,
                                 Options options) {
            if (letter == 't') std::swap(rows, cols);
            const Tensor values =
                trial.input(trial.normal(rows, cols, deviation), options & fp8 ? narrow : trial.type);
            return Operand(options & twin ? trial.with_twin(values) : values, letter == 't');
        };
        return {operand(layout[0], m, k, 1, layout == "nt" ? Type::e4m3 : Type::e5m2, a),
                operand(layout[1], k, n, 1 / std::sqrt(float(k)), Type::e4m3, b), out, epilogue};
    }
};

inline void store(Trial& trial, const Product& p, Options options) {
    const Type type = options & fp32_out ? Type::f32 : trial.type;
    const Tensor out =
        options & in_place ? trial.variable(trial.normal(p.m, p.n), type) : trial.output(p.m, p.n, type);
    epilogue::Store store{vector_if(trial, options & bias, p.n)};
    if (options & residual)
        store.residual = options & in_place ? out : trial.input(trial.normal(p.m, p.n), type);
    trial.run(p.op(trial, out, store));
    trial.expect("out", out, options & fp32_out ? p.in_fp32() : Tolerance{});
}

inline void accumulate(Trial& trial, const Product& p, Options options) {
    const Tensor out = gradient(trial, p.m, p.n), dbias = gradient(trial, 1, p.m, options & bias);
    trial.run(p.op(trial, out, epilogue::Accumulate{dbias}));
    trial.expect("out", out, p.in_fp32());
    trial.expect("bias_gradient", dbias, p.in_fp32());
}

inline void activate(Trial& trial, const Product& p, Activation activation, Options options) {
    const Tensor out = output(trial, p.m, is_gated(activation) ? p.n / 2 : p.n, Type::e4m3, p.a);
    const epilogue::Activate epilogue{activation, vector_if(trial, options & bias, p.n),
                                      options & slopes ? output(trial, p.m, p.n, Type::e4m3, p.a) : Tensor{}};
    trial.run(p.op(trial, out, epilogue));
    // An unfused path rounds the product before the activation, which has two inputs if it is gated.
    trial.expect("out", out, {is_gated(activation) ? 1.5 : 1});
    trial.expect("slopes", epilogue.slopes, {is_gated(activation) ? 1.5 : 1});
}

inline void times_slopes(Trial& trial, const Product& p, Options options) {
    const Values values = trial.normal(p.m, options & gated ? 2 * p.n : p.n);
    const Type type = p.a & fp8 ? Type::e4m3 : trial.type;
    const Tensor slopes = options & in_place ? trial.variable(values, type) : trial.input(values, type);
    Tensor out = options & in_place ? slopes : output(trial, values.rows, values.cols, Type::e5m2, p.a);
    if (out.type == Type::e4m3)
        out = trial.with_scaling({out.data, Type::e5m2, out.rows, out.cols, out.stride});
    trial.run(p.op(trial, out, epilogue::TimesSlopes{slopes}));
    trial.expect("out", out);
}

}  // namespace op_bodies
