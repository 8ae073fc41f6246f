// A tensor is a view of a row-major matrix in some back end's memory. It owns nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/error.h"
#include "kernels/scalar.h"

// Of the two FP8 types, E4M3 holds weights and activations, and E5M2, with its wider range, gradients.
enum class Type : uint8_t { f32, bf16, i32, e4m3, e5m2 };

constexpr bool is_fp8(Type type) { return type == Type::e4m3 || type == Type::e5m2; }
constexpr int64_t size_of(Type type) { return is_fp8(type) ? 1 : type == Type::bf16 ? 2 : 4; }

// An FP8 tensor holds its values times `scale`, rounded to nearest even and saturated.
struct Scaling {
    float scale;    // a power of two, fixed for a step
    float largest;  // of the magnitudes, before scale and rounding; whoever writes the tensor raises it
};

template <class Element>
constexpr Type type_of = Element::is_not_a_tensor_element;
template <>
inline constexpr Type type_of<float> = Type::f32;
template <>
inline constexpr Type type_of<BF16> = Type::bf16;
template <>
inline constexpr Type type_of<int32_t> = Type::i32;
template <>
inline constexpr Type type_of<E4M3> = Type::e4m3;
template <>
inline constexpr Type type_of<E5M2> = Type::e5m2;

// A vector of n elements, whether one for each row or one for each column of some matrix, is [1, n].
struct Tensor {
    void* data = nullptr;  // null: an optional operand that is absent
    Type type = Type::f32;
    int64_t rows = 0, cols = 0;
    int64_t stride = cols;  // elements from one row to the next

    // FP8 only. Tensor cores read FP8 along its rows alone, so a matrix that is also summed down its columns
    // has a twin: the same bytes, stored [cols, rows]. An op that writes a tensor writes its twin too.
    Scaling* scaling = nullptr;  // in the back end's memory; null for a scale of one
    void* twin_data = nullptr;
    int64_t twin_stride = 0;

    bool operator==(const Tensor&) const = default;
    explicit operator bool() const { return data != nullptr; }
    int64_t size() const { return rows * cols; }
    int64_t bytes() const { return size() * size_of(type); }
    bool contiguous() const { return rows <= 1 || stride == cols; }

    Tensor twin() const {
        return twin_data ? Tensor{twin_data, type, cols, rows, twin_stride, scaling} : Tensor{};
    }

    template <class Element>
    Element* as() const {
        require(!data || type == type_of<Element>, "internal error: a tensor has the wrong type");
        return static_cast<Element*>(data);
    }

    // Any part of an absent tensor is absent, so tile loops need not test their optional operands.
    Tensor row_range(int64_t first, int64_t count) const { return window(first, count, 0, cols); }
    Tensor col_range(int64_t first, int64_t count) const { return window(0, rows, first, count); }

    Tensor reshaped(int64_t new_rows, int64_t new_cols) const {
        if (!data) return {};
        require(contiguous() && new_rows * new_cols == size(), "internal error: a reshape does not fit");
        return {data, type, new_rows, new_cols};
    }

private:
    Tensor window(int64_t row, int64_t row_count, int64_t col, int64_t col_count) const {
        if (!data) return {};
        require(row >= 0 && row_count >= 0 && row + row_count <= rows && col >= 0 && col_count >= 0 &&
                    col + col_count <= cols,
                "internal error: a view reaches outside its tensor");
        Tensor part = *this;
        part.rows = row_count, part.cols = col_count;
        part.data = static_cast<std::byte*>(data) + (row * stride + col) * size_of(type);
        if (twin_data) part.twin_data = static_cast<std::byte*>(twin_data) + col * twin_stride + row;
        return part;
    }
};
