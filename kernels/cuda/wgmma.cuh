// Hopper's warpgroup matrix instruction: 64 rows by N columns by 32 bytes deep, asynchronous, into FP32.
#pragma once

#include "kernels/cuda/fragments.cuh"
#include "kernels/tensor.h"

// Names an operand in shared memory. One whose depth runs down its rows also needs the distance between
// panels.
__device__ __forceinline__ uint64_t describe(uint32_t address, uint32_t panel_bytes = 0) {
    constexpr uint64_t eight_rows = 8 * panel_row_bytes / 16, swizzle_128 = 1;
    // In a cluster, an address carries its block's number above these bits.
    return (address % (1 << 18) / 16 | panel_bytes / 16 << 16) | eight_rows << 32 | swizzle_128 << 62;
}

// The same operand, `bytes` further on. Only the low word changes.
__device__ __forceinline__ uint64_t advance(uint64_t descriptor, uint32_t bytes) {
    return descriptor >> 32 << 32 | (uint32_t(descriptor) + bytes / 16);
}

// Which way the summed index of an operand runs in shared memory.
enum class Depth { across, down };

// From one instruction's slice of a matrix of `Rows` rows to the `slice`-th.
template <Depth Direction, int Rows>
__device__ __forceinline__ constexpr uint32_t slice_offset(int slice) {
    if (Direction == Depth::down) return slice * 16 * panel_row_bytes;
    return slice / 4 * Rows * panel_row_bytes + slice % 4 * 32;
}

// Before the first product that uses registers which other instructions have written.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of these registers across a fence or a wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class Value, int Count>
__device__ __forceinline__ void pin(Value (&values)[Count]) {
#pragma unroll
    for (Value& value : values) pin(value);
}

// PTX wants every accumulator register spelled out.
// clang-format off
#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_100 NAMES_96 ", %96, %97, %98, %99"
#define BIND_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_32 BIND_16(0), BIND_16(16)
#define BIND_64 BIND_32, BIND_16(32), BIND_16(48)
#define BIND_96 BIND_64, BIND_16(64), BIND_16(80)
#define BIND_100 BIND_96, BIND_4(96)
#define BITS(TYPE) "n"(TYPE == Type::e4m3 ? 4 : 5), "n"(TYPE == Type::e4m3 ? 3 : 2)

// d = a b + (add ? d : 0), with a in shared memory or in four registers. I0 to I9 number the inputs.
// FP8 has no choice of layout: its depth runs across.
#define DEFINE_WGMMA(N, COUNT, I0, I1, I2, I3, I4, I5, I6, I7, I8, I9)                                             \
    template <Depth B, Depth A = Depth::across>                                                             \
    __device__ __forceinline__ void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b, bool add = true) {     \
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #I0 ", 0;"                                      \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES_##COUNT "}, "       \
                     "%" #I1 ", %" #I2 ", add, 1, 1, %" #I3 ", %" #I4 "; }"                                 \
                     : BIND_##COUNT : "r"(int(add)), "l"(a), "l"(b), "n"(int(A)), "n"(int(B)));             \
    }                                                                                                       \
    template <Depth B>                                                                                      \
    __device__ __forceinline__ void wgmma(float (&d)[COUNT], const uint32_t* a, uint64_t b, bool add = true) { \
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #I0 ", 0;"                                      \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES_##COUNT "}, "       \
                     "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", add, 1, 1, %" #I6 "; }"           \
                     : BIND_##COUNT                                                                         \
                     : "r"(int(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B)));     \
    }                                                                                                       \
    template <Type A, Type B>                                                                               \
    __device__ __forceinline__ void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b, bool add = true) {     \
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #I0 ", 0;"                                      \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e%" #I3 "m%" #I4 ".e%" #I5 "m%" #I6    \
                     " {" NAMES_##COUNT "}, %" #I1 ", %" #I2 ", add, 1, 1; }"                               \
                     : BIND_##COUNT : "r"(int(add)), "l"(a), "l"(b), BITS(A), BITS(B));                     \
    }                                                                                                       \
    template <Type A, Type B>                                                                               \
    __device__ __forceinline__ void wgmma(float (&d)[COUNT], const uint32_t* a, uint64_t b, bool add = true) { \
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #I0 ", 0;"                                      \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e%" #I6 "m%" #I7 ".e%" #I8 "m%" #I9    \
                     " {" NAMES_##COUNT "}, {%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", add, 1, 1; }" \
                     : BIND_##COUNT                                                                         \
                     : "r"(int(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), BITS(A), BITS(B)); \
    }

DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41)
DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73)
DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105)
DEFINE_WGMMA(200, 100, 100, 101, 102, 103, 104, 105, 106, 107, 108, 109)
// clang-format on

// The warpgroup that only loads gives its registers to those that multiply.
template <int Registers>
__device__ __forceinline__ void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
