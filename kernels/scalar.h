// Scalar math that both back ends share, so that each formula stands once.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

template <class Integer>
HOST_DEVICE constexpr Integer ceil_div(Integer value, int64_t divisor) {
    return (value + Integer(divisor) - 1) / Integer(divisor);
}

template <class Integer>
HOST_DEVICE constexpr Integer round_up(Integer value, int64_t multiple) {
    return ceil_div(value, multiple) * Integer(multiple);
}

// The upper half of an FP32 number, rounded to nearest even.
struct BF16 {
    uint16_t bits;

    BF16() = default;
    HOST_DEVICE explicit BF16(float value) {
#ifdef __CUDA_ARCH__
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        uint32_t wide;
        memcpy(&wide, &value, sizeof wide);
        bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
    }
    HOST_DEVICE explicit operator float() const {
        const uint32_t wide = uint32_t(bits) << 16;
        float value;
        memcpy(&value, &wide, sizeof value);
        return value;
    }
};

// Eight bits, rounded to nearest even and saturated. Kernels convert several at once: see cuda/fp8.cuh.
template <int mantissa_bits>
struct FP8 {
    static constexpr float most = mantissa_bits == 3 ? 448 : 57344;
    uint8_t bits;

    FP8() = default;
    HOST_DEVICE explicit FP8(float value) {
        constexpr float rounder =
            spacing * 0x1p23f;  // adding it leaves a subnormal's code in the lowest bits
        const float magnitude = fabsf(value) > most ? most : fabsf(value);
        const uint32_t wide = std::bit_cast<uint32_t>(magnitude);
        const uint32_t normal =
            ((wide + (1 << (dropped - 1)) - 1 + (wide >> dropped & 1)) >> dropped) - rebias;
        const uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + rounder);
        const uint32_t code = magnitude < spacing * (1 << mantissa_bits) ? subnormal : normal;
        bits = value != value ? 0x7f : uint8_t(code | (std::bit_cast<uint32_t>(value) >> 31 << 7));
    }
    HOST_DEVICE explicit operator float() const {
        const int code = bits & 0x7f;
        const float normal = std::bit_cast<float>((code + rebias) << dropped);
        const float magnitude = code < 1 << mantissa_bits ? float(code) * spacing : normal;
        return magnitude > most ? NAN : bits & 0x80 ? -magnitude : magnitude;
    }

private:
    static constexpr int bias = (64 >> mantissa_bits) - 1, dropped = 23 - mantissa_bits;
    static constexpr int rebias = (127 - bias) << mantissa_bits;
    static constexpr float spacing = 2.0f / (1 << (bias + mantissa_bits));  // of the subnormals
};
using E4M3 = FP8<3>;
using E5M2 = FP8<2>;

// e^x for the host, to within 2e-7. A loop that calls std::exp is not vectorised, and one that calls this is.
// Results that would be subnormal are zero, and ones that would overflow are e^88.
inline float exponential(float x) {
    constexpr float log2_e = 1.44269504f, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    constexpr float rounder = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the lowest bits
    const float bounded = x > 88 ? 88 : x, shifted = bounded * log2_e + rounder, n = shifted - rounder;
    const float r = bounded - n * ln2_high - n * ln2_low;  // x = n ln 2 + r
    float series = 1.0f / 5040;
    for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = series * r + term;
    }
    const float power = std::bit_cast<float>(std::bit_cast<uint32_t>(shifted) << 23);
    return x < -87 ? 0 : series * power;
}

// sigmoid(2 x), which spares the GPU a multiplication.
HOST_DEVICE float sigmoid_of_twice(float x) {
#ifdef __CUDA_ARCH__
    // One special-function instruction, where an exponential and a division take two.
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x));
    return 0.5f * tanh + 0.5f;
#else
    return 1.0f / (1.0f + exponential(-2 * x));
#endif
}

enum class Activation : uint8_t { none, gelu, swiglu };

// A gated activation takes two inputs for each output: a gate, and the value that it multiplies.
HOST_DEVICE constexpr bool is_gated(Activation activation) { return activation == Activation::swiglu; }

// An activation's value and its derivatives. Backward only multiplies by the slopes, so it needs no formula.
template <class Real>
struct ActivatedAs {
    Real value, slope, gated_slope;  // d value / d x, and d value / d gated
};
using Activated = ActivatedAs<float>;

HOST_DEVICE float squared(float x) { return x * x; }

// The tanh form, as x * sigmoid(2 (linear x + cubic x^3)).
template <class Real>
HOST_DEVICE ActivatedAs<Real> gelu(Real x) {
    constexpr float linear = 0.7978845608f, cubic = 0.044715f * linear;
    const Real square = squared(x), gate = sigmoid_of_twice(x * (linear + cubic * square)), value = x * gate;
    return {value, gate + (value - value * gate) * (2 * linear + 6 * cubic * square), 0.0f};
}

HOST_DEVICE Activated activate(Activation activation, float x, float gated = 0) {
    switch (activation) {
    case Activation::gelu:
        return gelu(x);
    case Activation::swiglu: {
        const float gate = sigmoid_of_twice(0.5f * x), swish = x * gate;
        return {swish * gated, (gate + swish - swish * gate) * gated, swish};
    }
    default:
        return {x, 1, 0};
    }
}

// What clipping multiplies a gradient of this norm by. A `clip` of zero means none.
HOST_DEVICE float clip_scale(float norm, float clip) { return clip > 0 && norm > clip ? clip / norm : 1; }

// Adds a gradient to its moving mean, and returns the direction that looks one step ahead.
HOST_DEVICE float nesterov_update(float momentum, float gradient, float& mean) {
    mean = momentum * mean + (1 - momentum) * gradient;
    return momentum * mean + (1 - momentum) * gradient;
}

// Finite for a matrix of zeros, as a gradient is behind a projection that starts at zero.
HOST_DEVICE float inverse_length(float sum_of_squares) { return 1 / sqrtf(sum_of_squares + 1e-30f); }

// Turns a pair of a head's elements by a rotary position's angle.
HOST_DEVICE void turn(float& first, float& second, float cosine, float sine) {
    const float turned_first = first * cosine - second * sine;
    second = second * cosine + first * sine;
    first = turned_first;
}

struct AdamWSettings {
    float lr, beta1, beta2, epsilon, weight_decay;
};

// `correction1` and `correction2` are 1 / (1 - beta^updates), counting this update.
HOST_DEVICE void adamw_update(const AdamWSettings& settings, float correction1, float correction2,
                              float gradient, float& weight, float& mean, float& variance) {
    mean = settings.beta1 * mean + (1 - settings.beta1) * gradient;
    variance = settings.beta2 * variance + (1 - settings.beta2) * gradient * gradient;
    const float direction = mean * correction1 / (sqrtf(variance * correction2) + settings.epsilon);
    weight -= settings.lr * (direction + settings.weight_decay * weight);
}
