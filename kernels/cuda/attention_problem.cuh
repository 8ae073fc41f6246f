// What attention's kernels are given, and how their results reach memory.
#pragma once

#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/vectors.cuh"

namespace attention {

struct Matrices {
    Tensor resident[2], streamed[2];
};

struct Span {
    int begin, end;
};

// Rows from `row`, of one head of one sequence.
struct Place {
    int sequence, head, row;

    // Of a warp's 16 rows, the two of which this thread holds a part.
    __device__ Place of_thread(int half) const { return {sequence, head, row + fragment_row(half)}; }
};

// Where a backward of one pass adds up dq. A slot has room for the query heads of one key/value head.
struct Sums {
    float* values;
    unsigned* turns;
    int slots;
};

struct Problem {
    int sequences, heads, group;  // query heads, and how many of them share a key/value head
    int length, padded_length;    // rows past `length` read as zero, which makes them harmless
    int head_size;
    float scale;
    const int2* documents;
    float *log_sums, *deltas;  // log_sums are in base 2
    Tensor out, dout;          // for the deltas

    // The first two are shaped like the resident tiles. Forward may write both types; a gradient has one.
    Tensor outputs[3], fp8_outputs[3];

    int wave;  // resident heads whose blocks are drawn together
    Sums sums;

    // A row of the padding is a document to itself.
    __device__ Span document_of(int sequence, int row) const {
        if (!documents) return {0, padded_length};
        if (row >= length) return {row, row + 1};
        const int2 ends = documents[int64_t(sequence) * length + row];
        return {ends.x, ends.y};
    }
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

// These two store a warp's 16 rows from `place`, in pieces of eight columns.
template <int Count>
__device__ void store_pairs(const Problem& p, const Tensor& matrix, Place place,
                            const uint32_t (&pairs)[Count]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const Place at = place.of_thread(h);
        BF16* const row = p.row_of(matrix, at);
#pragma unroll
        for (int first = h; first < Count; first += 8) {
            uint32_t words[4] = {pairs[first], pairs[first + 2], pairs[first + 4], pairs[first + 6]};
            transpose_words(words);
            const int col = first / 8 * 32 + 4 * thread_col();
            if (at.row < p.length && col < p.head_size)
                store_words(row + col, words[0], words[1], words[2], words[3]);
        }
    }
}

// Rows of the padding must be zero, since they count towards the largest magnitude.
template <Type Fp8, int Count>
__device__ void store_fp8(const Problem& p, const Tensor& matrix, Place place, const float (&values)[Count],
                          Scaling& scaling) {
    const float scale = scaling.scale;
    float largest = 0;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const Place at = place.of_thread(h);
        uint8_t* const row = p.row_of<uint8_t>(matrix, at);
#pragma unroll
        for (int first = 0; first < 2 * Count; first += 64) {
            uint32_t words[4];
#pragma unroll
            for (int w = 0; w < 4; ++w) {
                const float *left = values + first / 2 + 4 * w + 2 * h, *right = left + 16;
                largest = fmaxf(largest, largest_of(left[0], left[1], right[0], right[1]));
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
    }
    const unsigned bits = __reduce_max_sync(~0u, __float_as_uint(largest));
    if (lane_index() == 0) atomicMax(reinterpret_cast<unsigned*>(&scaling.largest), bits);
}

// A block's own copy of its outputs' scalings, in shared memory: registers are scarce, and the originals far.
struct Scalings {
    Scaling of[3];

    __device__ void load(const Problem& p) {
        if (threadIdx.x < 3) of[threadIdx.x] = {scale_of(p.fp8_outputs[threadIdx.x].scaling), 0};
    }

    // Every warp that has stored calls this as it ends. Others may still be storing, so it reads atomically.
    __device__ void report(const Problem& p) {
        __syncwarp();
#pragma unroll 1
        for (int output = 0; output < 3; ++output) {
            const unsigned bits = atomicOr(reinterpret_cast<unsigned*>(&of[output].largest), 0);
            raise_largest(p.fp8_outputs[output].scaling, __uint_as_float(bits));
        }
    }
};

}  // namespace attention
