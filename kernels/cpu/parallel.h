// Loops over all cores, compiled for each vector width and chosen by what the processor has.
#pragma once

#include <omp.h>

#include <algorithm>

#include "kernels/scalar.h"

namespace cpu {

#ifdef __x86_64__
// `flatten` pulls the body, and all that it calls, into a function that may use the wider instructions.
template <class Body>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma")]] void with_avx512(const Body& body) {
    body();
}

template <class Body>
[[gnu::flatten, gnu::target("avx2,fma")]] void with_avx2(const Body& body) {
    body();
}
#endif

template <class Body>
void vectorized(const Body& body) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw")) return with_avx512(body);
    if (__builtin_cpu_supports("avx2")) return with_avx2(body);
#endif
    body();
}

// Calls body(first, end) on each run of `chunk` indices below `count`. The runs are the same on any number of
// threads. The body must not throw.
template <class Body>
void parallel_chunks(int64_t count, int64_t chunk, const Body& body) {
#pragma omp parallel for schedule(dynamic) if (count > chunk)
    for (int64_t first = 0; first < count; first += chunk) {
        vectorized([&] { body(first, std::min(first + chunk, count)); });
    }
}

// Elements enough to be worth a thread's while.
constexpr int64_t chunk_elements = 1 << 14;

// Calls body(row) on each row. `width` tells how much work a row is.
template <class Body>
void parallel_rows(int64_t rows, int64_t width, const Body& body) {
    parallel_chunks(rows, ceil_div(chunk_elements, std::max<int64_t>(width, 1)),
                    [&](int64_t first, int64_t end) {
                        for (int64_t row = first; row < end; ++row) body(row);
                    });
}

// The sum of term(i) for i below `count`, in vector lanes.
template <class Term>
auto sum_of(int64_t count, const Term& term) {
    decltype(term(0)) sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; ++i) sum += term(i);
    return sum;
}

inline float dot(const float* a, const float* b, int64_t count) {
    return sum_of(count, [=](int64_t i) { return a[i] * b[i]; });
}

inline float max_of(const float* values, int64_t count) {
    float most = values[0];
#pragma omp simd reduction(max : most)
    for (int64_t i = 0; i < count; ++i) most = values[i] > most ? values[i] : most;
    return most;
}

// Replaces each value by e^(value - offset), and returns their sum.
inline float exponentiate(float* values, int64_t count, float offset) {
    return sum_of(count, [=](int64_t i) { return values[i] = exponential(values[i] - offset); });
}

}  // namespace cpu
