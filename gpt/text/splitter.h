// Cuts text into the pieces that BPE works on. The tokenizer families define the cuts by the regular
// expressions below; matching them by hand is several times faster than a regex engine.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <string_view>

#include "gpt/text/unicode.h"

constexpr std::string_view gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view llama3_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view qwen_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

enum class SplitRule : uint8_t {

    gpt2,
    smollm,  // each digit alone, then GPT-2's pattern between the digits
    llama3,
    qwen,
};

class Splitter {
public:
    Splitter(SplitRule rule, std::string_view text) : rule_(rule), end_(text.data() + text.size()) {}

    // Where the piece that begins at `start` ends.
    const char* piece_end(const char* start) const {
        return rule_ == SplitRule::gpt2 || rule_ == SplitRule::smollm ? gpt2_piece(start)
                                                                      : llama3_piece(start);
    }

private:
    using enum CharacterKind;

    struct Step {
        CharacterKind kind;
        const char* next;
    };

    const char* gpt2_piece(const char* start) const {
        if (const char* end = contraction(start, false)) return end;
        const bool after_space = *start == ' ' && start + 1 < end_;
        const Step first = step(start + after_space);
        if (first.kind == space) return spaces_end(start);
        if (first.kind == number && rule_ == SplitRule::smollm) return after_space ? start + 1 : first.next;
        return run_end(first.next, first.kind);
    }

    const char* llama3_piece(const char* start) const {
        if (const char* end = contraction(start, true)) return end;
        const Step first = step(start);
        if (first.kind == letter) return run_end(first.next, letter);
        if (first.next == end_) return end_;
        const Step second = step(first.next);
        if (first.kind == number) {
            if (rule_ == SplitRule::qwen || second.kind != number) return first.next;
            return second.next < end_ && step(second.next).kind == number ? step(second.next).next
                                                                          : second.next;
        }
        if (second.kind == letter && !is_newline(*start)) return run_end(second.next, letter);
        if (first.kind == other || (*start == ' ' && second.kind == other)) {
            const char* end = run_end(first.next, other);
            while (end < end_ && is_newline(*end)) end++;
            return end;
        }
        for (const char* end = run_end(start, space); end > start; end--) {
            if (is_newline(end[-1])) return end;
        }
        return spaces_end(start);
    }

    // The end of 's, 't, 're, 've, 'm, 'll or 'd at `start`, or null.
    const char* contraction(const char* start, bool any_case) const {
        if (*start != '\'') return nullptr;
        const auto at = [&](int i) { return i < end_ - start ? start[i] | (any_case ? 0x20 : 0) : 0; };
        const int a = at(1), b = at(2);
        if (a == 's' || a == 't' || a == 'm' || a == 'd') return start + 2;
        if (((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l')) return start + 3;
        const bool long_s = any_case && std::string_view(start, end_).starts_with("'\u017F");  // folds to s
        return long_s ? start + 3 : nullptr;
    }

    // \s+(?!\S)|\s+ : a run of white space leaves its last character to the word after it.
    const char* spaces_end(const char* start) const {
        const char* end = run_end(start, space);
        if (end == end_ || (rule_ == SplitRule::smollm && step(end).kind == number)) return end;
        const char* last = end - 1;
        while (continues_character(*last)) last--;
        return last > start ? last : end;
    }

    const char* run_end(const char* at, CharacterKind kind) const {
        if (kind == letter) at = skip_ascii_letters(at);
        while (at < end_) {
            const Step character = step(at);
            if (character.kind != kind) break;
            at = character.next;
        }
        return at;
    }

    // Eight bytes at a time, so that no branch depends on a word's length. Adding to a 7-bit value carries
    // into its top bit if it is at least 'a', or beyond 'z'.
    const char* skip_ascii_letters(const char* at) const {
        constexpr uint64_t ones = 0x0101010101010101;
        for (uint64_t bytes = 0; end_ - at >= 8; at += 8) {
            std::memcpy(&bytes, at, 8);
            const uint64_t lower = (bytes | 0x20 * ones) & 0x7F * ones;
            const uint64_t letters = (lower + (0x80 - 'a') * ones) & ~(lower + (0x7F - 'z') * ones) & ~bytes;
            if (const uint64_t others = ~letters & 0x80 * ones) return at + std::countr_zero(others) / 8;
        }
        return at;
    }

    Step step(const char* at) const {
        if (uint8_t(*at) < 0x80) [[likely]] {
            return {ascii_kinds[uint8_t(*at)], at + 1};
        }
        const Character character = first_character({at, end_});
        return {kind_of(character.code), at + character.size};
    }

    static bool is_newline(char byte) { return byte == '\n' || byte == '\r'; }

    static constexpr std::array<CharacterKind, 128> ascii_kinds = [] {
        std::array<CharacterKind, 128> kinds{};
        kinds.fill(other);
        for (int c = 'a'; c <= 'z'; c++) kinds[c] = kinds[c - 'a' + 'A'] = letter;
        for (int c = '0'; c <= '9'; c++) kinds[c] = number;
        for (const uint8_t c : {'\t', '\n', '\v', '\f', '\r', ' '}) kinds[c] = space;
        return kinds;
    }();

    SplitRule rule_;
    const char* end_;
};
