// What the memory-bound kernels share. A thread moves a "pack" of eight neighbouring elements at a time,
// which in BF16 is one 16-byte access. Every reduction adds in a fixed order.
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/fragments.cuh"

constexpr int warp_lanes = 32;
constexpr int pack_size = 8;
constexpr int block_threads = 256;

// A tensor as a kernel sees it: `rows[r] + c` is an element's address.
template <class Element>
struct Rows {
    Element* data;
    int64_t stride;

    Rows(const Tensor& tensor) : data(tensor.as<Element>()), stride(tensor.stride) {}
    __device__ explicit operator bool() const { return data != nullptr; }
    __device__ Element* operator[](int64_t row) const { return data + row * stride; }
};

// Whether every row starts on a 16-byte boundary, as packs and the TMA need. An absent tensor's do.
inline bool has_aligned_rows(const Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
           (tensor.rows <= 1 || tensor.stride * size_of(tensor.type) % 16 == 0);
}

inline bool in_packs(const Tensor& tensor) {
    return has_aligned_rows(tensor) && tensor.cols % pack_size == 0;
}

template <class... Tensors>
void require_packs(const Tensors&... tensors) {
    require((in_packs(tensors) && ...), "the GPU needs a model whose widths are multiples of ", pack_size,
            "; change them, or use --device cpu");
}

// A pack in FP32. Index it only in unrolled loops, so that it stays in registers.
struct Floats {
    float values[pack_size];

    __device__ float& operator[](int i) { return values[i]; }
    __device__ float operator[](int i) const { return values[i]; }
    __device__ void operator+=(const Floats& other) {
#pragma unroll
        for (int i = 0; i < pack_size; ++i) values[i] += other[i];
    }
};

// A pack in BF16, in half the registers. Nothing waits for its load until an element is read.
struct Packed {
    uint32_t pairs[pack_size / 2];

    __device__ float operator[](int i) const {
        return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }
    __device__ operator Floats() const {
        Floats wide;
#pragma unroll
        for (int i = 0; i < pack_size; ++i) wide[i] = (*this)[i];
        return wide;
    }
};

__device__ inline Packed load(const BF16* from) {
    const uint4 words = *reinterpret_cast<const uint4*>(from);
    return {{words.x, words.y, words.z, words.w}};
}

__device__ inline Floats load(const float* from) {
    const float4 low = reinterpret_cast<const float4*>(from)[0],
                 high = reinterpret_cast<const float4*>(from)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// As assembly, because the compiler would split the store to share it with a neighbouring scalar branch.
__device__ inline void store_words(void* to, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    asm volatile("st.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

__device__ inline void store(BF16* to, const Floats& x) {
    store_words(to, pack_pair(x[0], x[1]), pack_pair(x[2], x[3]), pack_pair(x[4], x[5]),
                pack_pair(x[6], x[7]));
}

__device__ inline void store(float* to, const Floats& x) {
    const auto bits = [&](int i) { return __float_as_uint(x[i]); };
    store_words(to, bits(0), bits(1), bits(2), bits(3));
    store_words(to + 4, bits(4), bits(5), bits(6), bits(7));
}

// The same for a range of any alignment, of which `count` elements are left. Missing elements read as zero.
__device__ inline bool is_whole_pack(const void* address, int64_t count) {
    return count >= pack_size && reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

__device__ inline Packed load(const BF16* from, int64_t count) {
    if (is_whole_pack(from, count)) return load(from);
    Packed part{};
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
        if (i < count) part.pairs[i / 2] |= uint32_t(from[i].bits) << i % 2 * 16;
    }
    return part;
}

__device__ inline Floats load(const float* from, int64_t count) {
    if (is_whole_pack(from, count)) return load(from);
    Floats part;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) part[i] = i < count ? from[i] : 0;
    return part;
}

template <class Element>
__device__ void store(Element* to, const Floats& x, int64_t count) {
    if (is_whole_pack(to, count)) return store(to, x);
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
        if (i < count) to[i] = Element(x[i]);
    }
}

// Starts a load from memory into the L2 cache, without holding a register for it.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.L2 [%0];" ::"l"(address)); }

// Elementwise kernels give each pack of a matrix a thread. The last block's rows may lie past the end.
inline unsigned blocks_for_packs(int64_t rows, int64_t cols) {
    return ceil_div(rows * ceil_div(cols, pack_size), block_threads);
}

struct PackPlace {
    int64_t row, col;
};

__device__ inline PackPlace this_threads_pack(int64_t cols) {
    const uint64_t pack = uint64_t(blockIdx.x) * block_threads + threadIdx.x,
                   packs = ceil_div(cols, pack_size);
    return {int64_t(pack / packs), int64_t(pack % packs * pack_size)};
}

// Over each group of `lanes` neighbouring lanes, a power of two. The whole warp calls, and gets its result.
__device__ inline float warp_sum(float x, int lanes = warp_lanes) {
#pragma unroll
    for (int distance = warp_lanes / 2; distance > 0; distance /= 2) {
        if (distance < lanes) x += __shfl_xor_sync(~0u, x, distance);
    }
    return x;
}

// Replaces each argument by its sum over threadIdx.x, which spans whole warps. The whole block calls.
template <class... Values>
__device__ void sum_over_x(Values&... values) {
    ((values = warp_sum(values)), ...);
    const int warps = blockDim.x / warp_lanes;
    if (warps == 1) return;

    __shared__ float by_warp[sizeof...(values)][1024 / warp_lanes];
    const int first = threadIdx.y * warps, lane = threadIdx.x % warp_lanes;
    int i = 0;
    if (lane == 0) ((by_warp[i++][first + threadIdx.x / warp_lanes] = values), ...);
    __syncthreads();
    i = 0;
    ((values = warp_sum(lane < warps ? by_warp[i][first + lane] : 0), ++i), ...);
    __syncthreads();
}

// The sum over threadIdx.y, for the threads where that is zero. The whole block calls.
__device__ inline Floats sum_over_y(Floats x) {
    alignas(16) __shared__ float by_thread[block_threads][pack_size];
    store(by_thread[threadIdx.y * blockDim.x + threadIdx.x], x);
    __syncthreads();
    if (threadIdx.y == 0) {
#pragma unroll 1
        for (int y = 1; y < blockDim.y; ++y) x += load(by_thread[y * blockDim.x + threadIdx.x]);
    }
    __syncthreads();
    return x;
}

// How a block covers rows: whole warps along x share a row, with up to `most_packs` each, and y counts rows.
struct RowLayout {
    static constexpr int most_packs = 4;
    static constexpr int widest = block_threads * most_packs * pack_size;
    dim3 block;
    int packs;

    explicit RowLayout(int64_t width) {
        const int64_t row_packs = ceil_div(width < widest ? width : widest, pack_size);
        block.x = round_up(ceil_div(row_packs, most_packs), warp_lanes);
        block.y = block_threads / block.x;
        packs = ceil_div(row_packs, block.x);
    }
};
