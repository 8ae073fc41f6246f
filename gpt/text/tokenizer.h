// Byte-level BPE, as a Hugging Face tokenizer.json describes it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gpt/files.h"

using Tokens = std::vector<int32_t>;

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

    // Writes the files that transformers' AutoTokenizer loads, the source's chat template included.
    void save(const fs::path& folder) const;

private:
    struct Parts;
    std::shared_ptr<const Parts> parts_;
};

// Removes the whole UTF-8 characters from the front of `pending` and returns them, with U+FFFD for invalid
// bytes. To stream text, append each token's bytes to `pending` and print the result.
std::string take_whole_characters(std::string& pending);
