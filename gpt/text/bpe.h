// Byte-pair encoding of one piece: start from its bytes, and merge neighbours in the order of their ranks.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

using Tokens = std::vector<int32_t>;

constexpr int32_t no_token = -1;
constexpr int32_t max_token_id = (1 << 20) - 1, max_merges = (1 << 24) - 1;

// A longer run of letters, signs or spaces is encoded in parts, which bounds the memory that it takes.
constexpr size_t longest_piece = 4 << 20;

class Bpe {
public:
    struct Merge {
        int32_t left, right, merged;
    };

    Bpe() = default;
    // `merges` are in rank order. A byte that the vocabulary lacks has `no_token`.
    Bpe(const std::array<int32_t, 256>& byte_tokens, const std::vector<Merge>& merges);

    // Appends the piece's tokens. Returns how many bytes had no token, and were left out as Hugging Face
    // does.
    int64_t encode(std::string_view piece, Tokens& out) const;

private:
    static constexpr uint32_t no_rank = max_merges;

    // Ranks lie in a cuckoo hash table, so that a look-up is two loads and no branch. An entry packs two ids
    // of 20 bits above a rank of 24.
    size_t place(uint64_t pair, int choice) const;
    bool insert(uint64_t entry);
    uint32_t rank_of(int32_t left, int32_t right) const;

    // Both merge in place, and return the new count.
    size_t merge_few(int32_t* tokens, size_t count) const;
    size_t merge_many(int32_t* tokens, size_t count) const;

    std::array<int32_t, 256> byte_tokens_{};
    std::vector<uint64_t> entries_;
    Tokens merged_;  // by rank
};
