// The rows of the op table call bodies, which make inputs, run ops and say what to compare. They share this.
#pragma once

#include <algorithm>
#include <numeric>

#include "dev/tests/op_trial.h"

namespace op_bodies {

// What a case may switch on. Each body reads the ones that concern its op.
enum Option : unsigned {
    bias = 1 << 0,
    residual = 1 << 1,
    in_place = 1 << 2,
    fp32_out = 1 << 3,
    slopes = 1 << 4,
    gated = 1 << 5,
    masked = 1 << 6,
    no_gradient = 1 << 7,
    documents = 1 << 8,
    sharp = 1 << 9,
    positions = 1 << 10,
    skewed = 1 << 11,
    rms = 1 << 12,
    gains = 1 << 13,
    gather = 1 << 14,
    scatter = 1 << 15,
    scaled = 1 << 16,
    fp8 = 1 << 17,
    twin = 1 << 18,
    only_dv = 1 << 19,
    projected = 1 << 20,
};
using Options = unsigned;

// An output that is of type `narrow` if the options say FP8, and else in the compute type.
inline Tensor output(Trial& trial, int64_t rows, int64_t cols, Type narrow, Options options) {
    const Tensor out = trial.output(rows, cols, options & fp8 ? narrow : trial.type);
    return options & twin ? trial.with_twin(out) : out;
}

// An output that only FP8 has.
inline Tensor fp8_output(Trial& trial, int64_t rows, int64_t cols, Type narrow, Options options) {
    return options & fp8 ? output(trial, rows, cols, narrow, options) : Tensor{};
}

inline Tensor gradient(Trial& trial, int64_t rows, int64_t cols, bool wanted = true) {
    return wanted ? trial.variable(trial.normal(rows, cols), Type::f32) : Tensor{};
}

inline Tensor vector_if(Trial& trial, bool wanted, int64_t size, float mean = 0) {
    return wanted ? trial.input(trial.normal(1, size, 0.5f, mean)) : Tensor{};
}

inline Tensor scalar(Trial& trial, float value) { return trial.variable({1, 1, {value}}, Type::f32); }

struct Heads {
    int64_t query, shared, size;
};

}  // namespace op_bodies
