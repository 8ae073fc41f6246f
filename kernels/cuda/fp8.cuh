// FP8 in registers: four values to a word, the first in the lowest byte. Cards before Ada trap.
#pragma once

#include <cuda_fp16.h>

#include "kernels/cuda/fragments.cuh"
#include "kernels/tensor.h"

#if __CUDA_ARCH__ >= 890
#define FP8_ASM asm
#else
#define FP8_ASM(...) __trap()
#endif

template <Type Fp8>
__device__ __forceinline__ uint32_t pack_fp8(float a, float b, float c, float d) {
    uint16_t low = 0, high = 0;
    if constexpr (Fp8 == Type::e4m3) {
        FP8_ASM("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
        FP8_ASM("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
    } else {
        FP8_ASM("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
        FP8_ASM("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
    }
    uint32_t word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
    return word;
}

template <Type Fp8>
__device__ __forceinline__ uint32_t pack_fp8(__half2 first, __half2 second) {
    const auto pack = [](__half2 pair) {
        uint16_t bytes = 0;
        if constexpr (Fp8 == Type::e4m3) {
            FP8_ASM("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(bytes) : "r"(
                reinterpret_cast<uint32_t&>(pair)));
        } else {
            FP8_ASM("cvt.rn.satfinite.e5m2x2.f16x2 %0, %1;" : "=h"(bytes) : "r"(
                reinterpret_cast<uint32_t&>(pair)));
        }
        return bytes;
    };
    uint32_t word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(pack(first)), "h"(pack(second)));
    return word;
}

// The first or second pair of a word of E4M3.
__device__ __forceinline__ __half2 e4m3_halves(uint32_t word, int pair) {
    uint32_t halves = 0;
    FP8_ASM("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(word >> 16 * pair)));
    return reinterpret_cast<const __half2&>(halves);
}

__device__ __forceinline__ float2 unpack_e4m3(uint32_t word, int pair) {
    return __half22float2(e4m3_halves(word, pair));
}

__device__ __forceinline__ float scale_of(const Scaling* scaling) { return scaling ? scaling->scale : 1; }

// The whole warp calls. Magnitudes order as their bits do, and a maximum is the same in any order.
__device__ __forceinline__ void raise_largest(Scaling* scaling, float magnitude) {
    const unsigned bits = __reduce_max_sync(~0u, __float_as_uint(magnitude));
    if (!scaling || lane_index() != 0) return;
    unsigned* const largest = reinterpret_cast<unsigned*>(&scaling->largest);
    // The multiprocessor's own cache may be behind, but it keeps most warps from queueing at one address.
    if (bits > *largest && bits > __ldcg(largest)) atomicMax(largest, bits);
}

__device__ __forceinline__ float largest_of(float a, float b, float c, float d) {
    return fmaxf(fmaxf(fabsf(a), fabsf(b)), fmaxf(fabsf(c), fabsf(d)));
}

// Rounds a thread's values for one tensor, and remembers the largest until `report`.
template <Type Fp8>
class Rounder {
public:
    __device__ explicit Rounder(Scaling* scaling) : scaling_(scaling), scale_(scale_of(scaling)) {}

    __device__ uint32_t operator()(float a, float b, float c, float d) {
        largest_ = fmaxf(largest_, largest_of(a, b, c, d));
        return pack_fp8<Fp8>(a * scale_, b * scale_, c * scale_, d * scale_);
    }
    __device__ void report() const { raise_largest(scaling_, largest_); }

private:
    Scaling* scaling_;
    float scale_, largest_ = 0;
};

// A warp's left operand, 16 rows by 32 deep, from a panel of bytes in which the depth runs down: from panel
// row `depth`, a multiple of 16, and the `piece`-th 16 bytes across. Fragment row r + 8 h is byte 2 r + h of
// these.
//
// The hardware transposes pairs of bytes, so a thread gets two depths of two rows in each word, and sorts
// them out. Half of the threads get their two words the other way round, which keeps the banks apart.
__device__ __forceinline__ void load_transposed(uint32_t* words, uint32_t panel, int depth, int piece) {
    const int block = lane_index() / 8, nth = lane_index() % 8;
    const int row = depth + block / 2 * 16 + nth / 2 * 4 + (block + nth / 4) % 2 * 2 + nth % 2;
    uint32_t mixed[4];
    load_blocks<true>(mixed, panel + row * panel_row_bytes + ((piece ^ row) & 7) * 16);
    const uint32_t even_bytes = lane_index() % 4 < 2 ? 0x6420 : 0x2064;
#pragma unroll
    for (int i = 0; i < 4; ++i)
        words[i] = __byte_perm(mixed[i / 2 * 2], mixed[i / 2 * 2 + 1], even_bytes + i % 2 * 0x1111);
}
