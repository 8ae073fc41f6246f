// Scalar math that both back ends share, so that each formula stands once.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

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

HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
    // One special-function instruction, where an exponential and a division take two.
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * x));
    return 0.5f * tanh + 0.5f;
#else
    return 1.0f / (1.0f + std::exp(-x));
#endif
}

enum class Activation : uint8_t { none, gelu, swiglu };

// A gated activation takes two inputs for each output: a gate, and the value that it multiplies.
HOST_DEVICE constexpr bool is_gated(Activation activation) { return activation == Activation::swiglu; }

// An activation's value and its derivatives. Backward only multiplies by the slopes, so it needs no formula.
struct Activated {
    float value, slope, gated_slope;  // d value / d x, and d value / d gated
};

HOST_DEVICE Activated activate(Activation activation, float x, float gated = 0) {
    switch (activation) {
    case Activation::gelu: {  // the tanh form, as x * sigmoid(linear x + cubic x^3)
        constexpr float linear = 1.5957691216f, cubic = 0.044715f * linear;
        const float gate = sigmoid(x * (linear + cubic * x * x)), value = x * gate;
        return {value, gate + (value - value * gate) * (linear + 3 * cubic * x * x), 0};
    }
    case Activation::swiglu: {
        const float gate = sigmoid(x), swish = x * gate;
        return {swish * gated, (gate + swish - swish * gate) * gated, swish};
    }
    default:
        return {x, 1, 0};
    }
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
