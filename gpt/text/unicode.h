// What a tokenizer needs to know about characters.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

enum class CharacterKind : uint8_t { letter, number, space, other };  // \p{L}, \p{N}, \s, and the rest

struct Character {
    int32_t code;  // -1: a byte that begins no valid character
    int size;      // in bytes
};

Character first_character(std::string_view text);
Character last_character(std::string_view text);
void append_character(int32_t code, std::string& out);
CharacterKind kind_of(int32_t code);

inline bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

// The length of the longest start of `text` that is valid UTF-8.
size_t valid_utf8_length(std::string_view text);

// Whether normalization leaves this character as it is, and never joins it to the one before.
bool is_nfc_stable(int32_t code);

// Normalization form C. The result is `text` itself or lies in `storage`.
std::string_view to_nfc(std::string_view text, std::string& storage);

// Python's str.strip, one side at a time.
std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);
