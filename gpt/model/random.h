// Random numbers that are a pure function of a seed and an index, so any of them can be had on its own.
#pragma once

#include <cstdint>

// The `index`-th output of the SplitMix64 generator.
constexpr uint64_t random_bits(uint64_t seed, uint64_t index) {
    uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}
