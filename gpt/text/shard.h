// Files of token ids: llm.c's shards in both widths, llmq's, nanoGPT's bare .bin files, and NumPy arrays.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "gpt/files.h"

// A run of little-endian token ids, in memory that it does not own.
struct TokenView {
    std::string name;  // for errors
    std::string_view bytes;
    int64_t width = 2;  // bytes in an id: 2, 4 or 8

    int64_t size() const { return std::ssize(bytes) / width; }

    // Copies the ids from `first` on. Fails, with name, position and id, at one outside the vocabulary.
    void read(int64_t first, std::span<int32_t> out, int64_t vocabulary) const;
};

// Whether a file is to be read as a shard, by its name or else by its first bytes.
bool is_shard(const fs::path& path);

// Finds the ids in a shard's contents. Reads the header only.
TokenView parse_shard(const fs::path& path, std::string_view contents);

// llm.c's files begin with 256 words, of which the first says what they hold.
constexpr int64_t llmc_header_bytes = 1024;
constexpr int32_t llmc_hellaswag_magic = 20240522;
int32_t header_word(std::string_view contents, int index);  // 0 past the end

// The narrowest width, and the header, of an llm.c shard.
inline int64_t shard_width(int64_t vocabulary) { return vocabulary <= 65536 ? 2 : 4; }
std::string shard_header(int64_t width, int32_t token_count);

void append_ids(std::span<const int32_t> tokens, int64_t width, std::string& out);
