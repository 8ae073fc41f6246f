// Byte-level BPE, as a Hugging Face tokenizer.json describes it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gpt/files.h"
#include "gpt/text/bpe.h"

struct TokenizerFiles;

// Cheap to copy, and safe to use from several threads.
class Tokenizer {
public:
    // `source` is a tokenizer.json, its folder, or "bytes": one id for each byte, and 256 for end-of-text.
    // Fails, naming the feature, if the file is not a byte-level BPE that we reproduce exactly.
    explicit Tokenizer(const std::string& source);

    int32_t size() const;         // the largest id, plus one
    int32_t end_of_text() const;  // what stands before each document

    // Text is only ever text: the spelling of a special token does not become that token.
    Tokens encode(std::string_view text) const;

    // What a model continues: `encode`, after the begin-of-text token if this tokenizer adds one. An empty
    // prompt is the end-of-text token.
    Tokens encode_prompt(std::string_view text) const;

    // The bytes that a token stands for: perhaps part of a UTF-8 character; none for a special token.
    std::string_view bytes(int32_t token) const;

    // The id of an added token, such as "<|im_end|>".
    std::optional<int32_t> find(std::string_view spelling) const;

    // The last place before the end of `text` where it can be cut, whatever follows, so that the two parts
    // encode to the tokens of the whole. 0 if there is none.
    size_t last_safe_cut(std::string_view text) const;

    const TokenizerFiles& files() const { return *files_; }

private:
    std::shared_ptr<const TokenizerFiles> files_;
};

// Encodes for one thread. Most pieces of a text have been seen before, so it remembers their tokens.
class Encoder {
public:
    explicit Encoder(const Tokenizer& tokenizer, size_t cache_slots = size_t(1) << 17);

    void append(std::string_view text, Tokens& out);

    // Bytes that the vocabulary has no token for, and that were left out, since the last call.
    int64_t take_dropped_bytes() { return std::exchange(dropped_bytes_, 0); }

private:
    using Key = std::array<uint64_t, 4>;  // a piece's bytes, then zeros, then its length in the last byte
    struct alignas(64) Slot {
        Key key{};
        std::array<int32_t, 7> tokens{};  // if there are more, the first is where they lie in `overflow_`
        int32_t count = 0;
    };

    struct Piece {
        std::string_view text;
        Key key;
        Slot* slot;
    };

    Piece look_up(std::string_view text, bool may_overread);
    void append_pieces(std::string_view text, Tokens& out);
    void append_rare_piece(const Piece& piece, Tokens& out);

    const TokenizerFiles& files_;
    std::vector<Slot> cache_;  // a power of two
    Tokens overflow_;
    int64_t dropped_bytes_ = 0;
};

// Removes the whole UTF-8 characters from the front of `pending` and returns them, with U+FFFD for invalid
// bytes. To stream text, append each token's bytes to `pending` and print the result.
std::string take_whole_characters(std::string& pending);
