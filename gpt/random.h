// Random numbers that are a pure function of a seed and an index, so any of them can be had on its own.
// Checkpoints rely on the order of rows that these give, so they must never change.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

// The `index`-th output of the SplitMix64 generator.
constexpr uint64_t random_bits(uint64_t seed, uint64_t index) {
    uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

// Where `index` goes in the permutation of 0 to count - 1 that `key` picks.
//
// A Feistel network permutes the numbers of an even bit width. Applying it again to any result that is out of
// range permutes the range alone.
constexpr int64_t permute(int64_t index, int64_t count, uint64_t key) {
    const int half = std::max(3, (int(std::bit_width(uint64_t(count - 1))) + 1) / 2);
    const uint64_t mask = (uint64_t(1) << half) - 1;
    uint64_t value = index;
    do {
        for (uint64_t round = 0; round < 6; round++) {
            const uint64_t low = value & mask;
            value = low << half | ((value >> half ^ random_bits(key ^ (low << 3 | round), 0)) & mask);
        }
    } while (value >= uint64_t(count));
    return int64_t(value);
}
