#include "gpt/text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "kernels/error.h"

namespace {

const uint8_t* unsigned_bytes(std::string_view text) { return reinterpret_cast<const uint8_t*>(text.data()); }

size_t skip_ascii(std::string_view text, size_t at) {
    for (uint64_t word = 0; at + 8 <= text.size(); at += 8) {
        std::memcpy(&word, text.data() + at, 8);
        if (word & 0x8080808080808080) break;
    }
    while (at < text.size() && uint8_t(text[at]) < 0x80) at++;
    return at;
}

// Hugging Face's tokenizers know Unicode 16, and the distributions' utf8proc only 15.
struct Range {
    int32_t first, last;
};
constexpr Range newer_letters[] = {
    {0x1C89, 0x1C8A},   {0xA7CB, 0xA7CD},   {0xA7DA, 0xA7DC},   {0x105C0, 0x105F3}, {0x10D4A, 0x10D65},
    {0x10D6F, 0x10D85}, {0x10EC2, 0x10EC4}, {0x11380, 0x11389}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E},
    {0x11390, 0x113B5}, {0x113B7, 0x113B7}, {0x113D1, 0x113D1}, {0x113D3, 0x113D3}, {0x11BC0, 0x11BE0},
    {0x13460, 0x143FA}, {0x16100, 0x1611D}, {0x16D40, 0x16D6C}, {0x18CFF, 0x18CFF}, {0x1E5D0, 0x1E5ED},
    {0x1E5F0, 0x1E5F0}, {0x2EBF0, 0x2EE5D}};
constexpr Range newer_numbers[] = {{0x10D40, 0x10D49}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9},
                                   {0x16130, 0x16139}, {0x16D70, 0x16D79}, {0x1CCF0, 0x1CCF9},
                                   {0x1E5F1, 0x1E5FA}};

CharacterKind kind_of_unassigned(int32_t code) {
    const auto holds = [=](Range range) { return range.first <= code && code <= range.last; };
    if (std::ranges::any_of(newer_letters, holds)) return CharacterKind::letter;
    return std::ranges::any_of(newer_numbers, holds) ? CharacterKind::number : CharacterKind::other;
}

// Python also strips the four ASCII separator controls.
bool is_stripped(int32_t code) {
    return kind_of(code) == CharacterKind::space || (code >= 0x1C && code <= 0x1F);
}

}  // namespace

Character first_character(std::string_view text) {
    int32_t code = -1;
    const auto size = utf8proc_iterate(unsigned_bytes(text), std::ssize(text), &code);
    return size > 0 ? Character{code, int(size)} : Character{-1, 1};
}

Character last_character(std::string_view text) {
    size_t size = 1;
    while (size < std::min<size_t>(4, text.size()) && continues_character(text[text.size() - size])) size++;
    const Character last = first_character(text.substr(text.size() - std::min(size, text.size())));
    return size_t(last.size) == size ? last : Character{-1, 1};
}

void append_character(int32_t code, std::string& out) {
    char bytes[4];
    out.append(bytes, utf8proc_encode_char(code, reinterpret_cast<uint8_t*>(bytes)));
}

CharacterKind kind_of(int32_t code) {
    if ((code >= '\t' && code <= '\r') || code == 0x85) return CharacterKind::space;
    const auto category = utf8proc_category(code);
    if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO) return CharacterKind::letter;
    if (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO) return CharacterKind::number;
    if (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP) return CharacterKind::space;
    return category == UTF8PROC_CATEGORY_CN ? kind_of_unassigned(code) : CharacterKind::other;
}

size_t valid_utf8_length(std::string_view text) {
    size_t at = 0;
    while ((at = skip_ascii(text, at)) < text.size()) {
        const Character character = first_character(text.substr(at));
        if (character.code < 0) break;
        at += character.size;
    }
    return at;
}

bool is_nfc_stable(int32_t code) {
    if (code < 0x300) return true;
    const utf8proc_property_t& property = *utf8proc_get_property(code);
    const bool mark = property.category >= UTF8PROC_CATEGORY_MN && property.category <= UTF8PROC_CATEGORY_ME;
    const bool hangul_jamo = code >= 0x1161 && code <= 0x11C2;
    const bool decomposes = property.decomp_seqindex != UINT16_MAX && property.decomp_type == 0;
    return !mark && !hangul_jamo && !decomposes;
}

// The library is slow, so it sees only each run of unstable characters, with the character before it. It
// sorts marks in quadratic time, so a run beyond any real text's is taken in parts.
std::string_view to_nfc(std::string_view text, std::string& storage) {
    constexpr size_t longest_run = 1024;
    storage.clear();
    size_t copied = 0;
    for (size_t at = 0; (at = skip_ascii(text, at)) < text.size();) {
        size_t end = at;
        Character next = first_character(text.substr(at));
        while (!is_nfc_stable(next.code) && end - at < longest_run) {
            end += next.size;
            next = first_character(text.substr(end));
        }
        if (end == at) {
            at += next.size;
            continue;
        }
        const Character before = last_character(text.substr(copied, at - copied));
        if (before.code >= 0) at -= before.size;
        uint8_t* composed = nullptr;
        const auto size = utf8proc_map(unsigned_bytes(text) + at, utf8proc_ssize_t(end - at), &composed,
                                       utf8proc_option_t(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
        const std::unique_ptr<uint8_t, void (*)(void*)> owner(composed, std::free);
        if (size < 0) fail("cannot normalize text: ", utf8proc_errmsg(size));
        storage.append(text, copied, at - copied).append(reinterpret_cast<const char*>(composed), size);
        at = copied = end;
    }
    return copied == 0 ? text : storage.append(text, copied);
}

std::string_view strip_left(std::string_view text) {
    while (is_stripped(first_character(text).code)) text.remove_prefix(first_character(text).size);
    return text;
}

std::string_view strip_right(std::string_view text) {
    while (is_stripped(last_character(text).code)) text.remove_suffix(last_character(text).size);
    return text;
}
