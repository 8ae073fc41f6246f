// Two FP16 numbers that share each instruction. FP16 has more digits than BF16, so this suits arithmetic
// whose inputs are of moderate size and whose results are rounded to FP8.
#pragma once

#include "kernels/cuda/fp8.cuh"

struct Fp16Pair {
    __half2 pair;

    __device__ Fp16Pair(__half2 pair) : pair(pair) {}
    __device__ Fp16Pair(float both) : pair(__float2half2_rn(both)) {}
    __device__ Fp16Pair(float low, float high) {
        asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(bits()) : "f"(high), "f"(low));
    }
    __device__ uint32_t& bits() { return reinterpret_cast<uint32_t&>(pair); }

    __device__ friend Fp16Pair operator+(Fp16Pair a, Fp16Pair b) { return a.pair + b.pair; }
    __device__ friend Fp16Pair operator-(Fp16Pair a, Fp16Pair b) { return a.pair - b.pair; }
    __device__ friend Fp16Pair operator*(Fp16Pair a, Fp16Pair b) { return a.pair * b.pair; }

    // Never infinite, so that zero times it is zero.
    __device__ friend Fp16Pair squared(Fp16Pair x) {
        return __hmin2(x.pair * x.pair, Fp16Pair(65504.0f).pair);
    }

    __device__ friend Fp16Pair sigmoid_of_twice(Fp16Pair x) {
        asm("tanh.approx.f16x2 %0, %0;" : "+r"(x.bits()));
        return 0.5f * x + 0.5f;
    }
};

// As `Rounder`, to E4M3. It never reports a largest value so small that the scale would leave FP16's range.
class Fp16PairRounder {
public:
    __device__ explicit Fp16PairRounder(Scaling* scaling) : scaling_(scaling), scale_(scale_of(scaling)) {}

    __device__ uint32_t operator()(Fp16Pair first, Fp16Pair second) {
        largest_ = __hmax2(largest_, __hmax2(__habs2(first.pair), __habs2(second.pair)));
        return pack_fp8<Type::e4m3>((first * scale_).pair, (second * scale_).pair);
    }
    __device__ void report() const { raise_largest(scaling_, __hmax(largest_.x, largest_.y)); }

private:
    Scaling* scaling_;
    Fp16Pair scale_;
    __half2 largest_ = __float2half2_rn(0x1p-8f);
};
