// What attention's kernels are given, and how their results reach memory.
#pragma once

#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/vectors.cuh"

namespace attention {

// An output has the shape of the resident tile of its number.
struct Matrices {
    Tensor resident[2], streamed[2], outputs[2];
};

// Rows from `row`, of one head of one sequence.
struct Place {
    int sequence, head, row;
};

struct Problem {
    int sequences, heads, group;  // query heads, and how many of them share a key/value head
    int length, padded_length;    // rows past `length` read as zero, which makes them harmless
    int head_size;
    float scale;
    const int2* documents;
    float *log_sums, *deltas;  // log_sums are in base 2
    Tensor out, dout;          // for the deltas
    Tensor fp8_outputs[2];     // optional; forward's is a second copy, and a gradient's the only one

    template <class Element = BF16>
    __device__ Element* row_of(const Tensor& matrix, Place at) const {
        return static_cast<Element*>(matrix.data) + (int64_t(at.sequence) * length + at.row) * matrix.stride +
               at.head * head_size;
    }
    __device__ int64_t statistics_at(Place at) const {
        return (int64_t(at.sequence) * heads + at.head) * padded_length + at.row;
    }
};

// Among the four threads that share a row, thread t's word w becomes thread w's word t.
__device__ __forceinline__ void transpose_words(uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        const bool upper = lane_index() & bit;
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
            uint32_t &low = words[pair * (3 - bit)], &high = words[pair * (3 - bit) + bit];
            const uint32_t traded = __shfl_xor_sync(~0u, upper ? low : high, bit);
            low = upper ? traded : low, high = upper ? high : traded;
        }
    }
}

// Stores a warp's 16 rows from `place`, in pieces of eight columns, and returns the largest magnitude among
// this thread's share of them.
template <Type Fp8, int Count>
__device__ float store_fp8(const Problem& p, const Tensor& matrix, Place place,
                           const float (&values)[Count]) {
    const float scale = scale_of(matrix.scaling);
    float largest = 0;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const Place at{place.sequence, place.head, place.row + fragment_row(h)};
        uint8_t* const row = p.row_of<uint8_t>(matrix, at);
        float row_largest = 0;
#pragma unroll
        for (int first = 0; first < 2 * Count; first += 64) {
            uint32_t words[4];
#pragma unroll
            for (int w = 0; w < 4; ++w) {
                const float *left = values + first / 2 + 4 * w + 2 * h, *right = left + 16;
                for (float value : {left[0], left[1], right[0], right[1]})
                    row_largest = fmaxf(row_largest, fabsf(value));
                words[w] =
                    pack_fp8<Fp8>(left[0] * scale, left[1] * scale, right[0] * scale, right[1] * scale);
            }
            transpose_words(words);
#pragma unroll
            for (int side = 0; side < 2; ++side) {
                const int col = first + 32 * side + 4 * thread_col(), bytes = side ? 0x7632 : 0x5410;
                const uint2 piece{__byte_perm(words[0], words[1], bytes),
                                  __byte_perm(words[2], words[3], bytes)};
                if (at.row < p.length && col < p.head_size) *reinterpret_cast<uint2*>(row + col) = piece;
            }
        }
        if (at.row < p.length) largest = fmaxf(largest, row_largest);
    }
    return largest;
}

// A thread's largest magnitude in each FP8 output, which its warp reports once, as the kernel ends.
struct Largest {
    float of[2] = {};

    __device__ void report(const Problem& p) const {
#pragma unroll
        for (int output = 0; output < 2; ++output) raise_largest(p.fp8_outputs[output].scaling, of[output]);
    }
};

}  // namespace attention
