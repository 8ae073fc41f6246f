// How the memory-bound kernels read and write FP8: a pack is eight bytes, and a twin goes through shared
// memory.
#pragma once

#include <algorithm>

#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/vectors.cuh"

// A tensor that may be FP8.
template <class Element>
struct ScaledRows : Rows<Element> {
    Scaling* scaling;

    ScaledRows(const Tensor& tensor) : Rows<Element>(tensor), scaling(tensor.scaling) {}

    // What to multiply a loaded pack by.
    __device__ float unit() const { return sizeof(Element) == 1 ? 1 / scale_of(scaling) : 1; }
};

template <int mantissa_bits>
__device__ Floats load(const FP8<mantissa_bits>* from, int64_t = pack_size) {
    const uint2 words = *reinterpret_cast<const uint2*>(from);
    Floats x;
#pragma unroll
    for (int i = 0; i < pack_size; i += 2) {
        const uint32_t word = i < 4 ? words.x : words.y;
        const uint32_t upper_bytes =
            __byte_perm(word, 0, i % 4 ? 0x3424 : 0x1404);  // E5M2 is a half cut short
        const float2 pair = mantissa_bits == 3
                                ? unpack_e4m3(word, i / 2 % 2)
                                : __half22float2(reinterpret_cast<const __half2&>(upper_bytes));
        x[i] = pair.x, x[i + 1] = pair.y;
    }
    return x;
}

// Stores one thread's packs of a tensor of any type. After the last, the whole warp calls `report`.
template <class Element>
struct Writer {
    __device__ explicit Writer(const ScaledRows<Element>&) {}
    __device__ void operator()(Element* to, const Floats& x) { store(to, x); }
    __device__ void operator()(Element* to, const Floats& x, int count) { store(to, x, count); }
    __device__ void report() const {}
};

template <int mantissa_bits>
class Writer<FP8<mantissa_bits>> {
    using Element = FP8<mantissa_bits>;

public:
    __device__ explicit Writer(const ScaledRows<Element>& out) : round_(out.scaling) {}

    // Returns the bytes, for the twin.
    __device__ uint2 operator()(Element* to, const Floats& x) {
        return *reinterpret_cast<uint2*>(to) = bytes(x);
    }

    // Elements from `count` on must be zero.
    __device__ void operator()(Element* to, const Floats& x, int count) {
        const uint2 words = bytes(x);
        if (count >= pack_size && reinterpret_cast<uintptr_t>(to) % sizeof words == 0) {
            *reinterpret_cast<uint2*>(to) = words;
            return;
        }
#pragma unroll
        for (int i = 0; i < pack_size; ++i) {
            if (i < count) to[i].bits = (i < 4 ? words.x : words.y) >> i % 4 * 8;
        }
    }
    __device__ void report() const { round_.report(); }

private:
    __device__ uint2 bytes(const Floats& x) {
        return {round_(x[0], x[1], x[2], x[3]), round_(x[4], x[5], x[6], x[7])};
    }

    Rounder<type_of<Element>> round_;
};

// A block gathers a band of neighbouring rows in its dynamic shared memory, so that each row of the twin gets
// a run of bytes at once. Without a twin, both calls do nothing.
class Band {
public:
    static constexpr int least_height = 8;  // a thread turns this many rows of four columns
    int height;                             // a power of two, up to 128

    Band(const Tensor& out, int height, int width)
        : height(height),
          twin_(static_cast<uint8_t*>(out.twin_data)),
          twin_stride_(out.twin_stride),
          rows_(out.rows),
          width_(width),
          // The gap spreads the groups of rows over the banks.
          group_bytes_(least_height * width + 128 / std::max(1, height / least_height)) {}

    HOST_DEVICE int shared_bytes() const {
        return twin_ ? round_up(height / least_height * group_bytes_, 128) : 0;
    }
    __device__ void* end() const { return group(0) + shared_bytes(); }

    // The place is within the band.
    __device__ void keep(unsigned row, int col, uint2 bytes) const {
        if (twin_)
            *reinterpret_cast<uint2*>(group(row / least_height) + row % least_height * width_ + col) = bytes;
    }

    // The place is the band's own in the matrix. The whole block calls.
    __device__ void write_twin(int64_t first_row, int64_t first_col, int cols) const {
        if (!twin_) return;
        __syncthreads();
        const int thread = threadIdx.y * blockDim.x + threadIdx.x, shift = __ffs(height / least_height) - 1;
        const int nth = thread & (height / least_height - 1), step = 4 * (blockDim.x * blockDim.y >> shift);
        const int64_t row = first_row + nth * least_height;
        const int begin = 4 * (thread >> shift);
        uint8_t* to = twin_ + (first_col + begin) * twin_stride_ + row;
        if (row + least_height <= rows_) {
#pragma unroll 2
            for (int col = begin; col < cols; col += step, to += step * twin_stride_) {
                uint32_t upper[4], lower[4];
                load_turned(upper, group(nth) + col);
                load_turned(lower, group(nth) + 4 * width_ + col);
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    *reinterpret_cast<uint2*>(to + i * twin_stride_) = {upper[i], lower[i]};
            }
        } else {
#pragma unroll 1
            for (int col = begin; col < cols; col += step, to += step * twin_stride_) {
#pragma unroll 1
                for (int r = 0; r < 4 * (rows_ - row); ++r)
                    to[r % 4 * twin_stride_ + r / 4] = group(nth)[r / 4 * width_ + col + r % 4];
            }
        }
        __syncthreads();
    }

private:
    __device__ uint8_t* group(int nth) const { return &shared_memory<uint8_t>() + nth * group_bytes_; }

    // A square of four bytes each way, as its columns.
    __device__ void load_turned(uint32_t (&cols)[4], const uint8_t* from) const {
        const auto row = [&](int i) { return *reinterpret_cast<const uint32_t*>(from + i * width_); };
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint32_t zip = half ? 0x7362 : 0x5140;
            const uint32_t top = __byte_perm(row(0), row(1), zip), bottom = __byte_perm(row(2), row(3), zip);
            cols[2 * half] = __byte_perm(top, bottom, 0x5410);
            cols[2 * half + 1] = __byte_perm(top, bottom, 0x7632);
        }
    }

    uint8_t* twin_;
    int64_t twin_stride_, rows_;
    int width_, group_bytes_;
};

// Fills the twin of an FP8 matrix. Its rows are padded with zeros to a multiple of `padding` bytes.
void write_twin(const Queue& queue, const Tensor& matrix, int padding = 1);
