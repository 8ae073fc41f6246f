#include "gpt/text/tokenizer.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "gpt/text/tokenizer_files.h"

Tokenizer::Tokenizer(const std::string& source) : files_(std::make_shared<TokenizerFiles>(source)) {}

int32_t Tokenizer::size() const { return int32_t(files_->token_bytes.size()); }

int32_t Tokenizer::end_of_text() const { return files_->end_of_text; }

Tokens Tokenizer::encode(std::string_view text) const {
    Tokens tokens;
    Encoder(*this, 256).append(text, tokens);
    return tokens;
}

Tokens Tokenizer::encode_prompt(std::string_view text) const {
    Tokens tokens = encode(text);
    if (files_->begin_of_text != no_token) tokens.insert(tokens.begin(), files_->begin_of_text);
    return tokens.empty() ? Tokens{end_of_text()} : tokens;
}

std::string_view Tokenizer::bytes(int32_t token) const {
    return token >= 0 && token < size() ? files_->token_bytes[token] : std::string_view();
}

std::optional<int32_t> Tokenizer::find(std::string_view spelling) const {
    const auto found = files_->added_ids.find(spelling);
    return found == files_->added_ids.end() ? std::nullopt : std::optional(found->second);
}

void Tokenizer::save(const fs::path& folder) const {
    for (const auto& [name, contents] : files_->contents) write_file(folder / name, contents);
}

// Under every rule, a piece ends where a run of letters or of digits does.
size_t Tokenizer::last_safe_cut(std::string_view text) const {
    const size_t reach = std::max(files_->before_nfc.longest(), files_->after_nfc.longest()) + 4;
    for (size_t cut = text.size() - std::min(text.size(), reach); cut > reach; cut--) {
        const int32_t before = last_character(text.substr(0, cut)).code;
        const int32_t after = first_character(text.substr(cut)).code;
        const CharacterKind kind = kind_of(before);
        if ((kind != CharacterKind::letter && kind != CharacterKind::number) || kind == kind_of(after))
            continue;
        if (files_->nfc && !(is_nfc_stable(before) && is_nfc_stable(after))) continue;
        const std::string_view near = text.substr(cut - reach, 2 * reach);
        if (files_->before_nfc.find(near, 0).id == no_token &&
            files_->after_nfc.find(near, 0).id == no_token) {
            return cut;
        }
    }
    return 0;
}

Encoder::Encoder(const Tokenizer& tokenizer, size_t cache_slots)
    : files_(tokenizer.files()), cache_(cache_slots) {}

void Encoder::append(std::string_view text, Tokens& out) {
    files_.before_nfc.split(text, out, [&](std::string_view part) {
        std::string storage;
        files_.after_nfc.split(files_.nfc ? to_nfc(part, storage) : part, out,
                               [&](std::string_view plain) { append_pieces(plain, out); });
    });
}

// The hot loop. A known piece costs one cache line, and its copies have fixed sizes so that nothing branches
// on its length or its token count.
void Encoder::append_pieces(std::string_view text, Tokens& out) {
    static constexpr auto masks = [] {
        std::array<Key, sizeof(Key)> table{};
        for (size_t length = 0; length < sizeof(Key); length++) {
            for (size_t i = 0; i < length; i++) table[length][i / 8] |= uint64_t(0xFF) << (i % 8 * 8);
        }
        return table;
    }();
    std::array<int32_t, 1024> pending;
    int32_t* pending_end = pending.data();
    const auto flush = [&] {
        out.insert(out.end(), pending.data(), pending_end);
        pending_end = pending.data();
    };

    const Splitter splitter(files_.split_rule, text);
    const size_t slot_mask = cache_.size() - 1;
    const char* const text_end = text.data() + text.size();
    for (const char *start = text.data(), *end = start; start < text_end; start = end) {
        end = splitter.piece_end(start);
        const size_t length = end - start;
        if (length >= sizeof(Key)) {
            flush();
            append_new_piece({start, end}, out);
            continue;
        }
        Key key{};
        if (size_t(text_end - start) >= sizeof(Key)) {
            std::memcpy(key.data(), start, sizeof(Key));
        } else {
            std::memcpy(key.data(), start, length);
        }
        for (size_t i = 0; i < key.size(); i++) key[i] &= masks[length][i];
        key[3] |= length << 56;

        const uint64_t hash = (key[0] + 3 * key[1] + 5 * key[2] + 7 * key[3]) * 0x9E3779B97F4A7C15;
        Slot& slot = cache_[(hash >> 44) & slot_mask];
        if (((slot.key[0] ^ key[0]) | (slot.key[1] ^ key[1]) | (slot.key[2] ^ key[2]) |
             (slot.key[3] ^ key[3])) == 0) {
            std::memcpy(pending_end, slot.tokens.data(), sizeof(slot.tokens));
            pending_end += slot.count;
            if (pending_end + slot.tokens.size() > pending.data() + pending.size()) flush();
            continue;
        }
        flush();
        const int64_t first = std::ssize(out);
        if (append_new_piece({start, end}, out) && std::ssize(out) - first <= std::ssize(slot.tokens)) {
            slot.key = key;
            slot.count = int32_t(std::ssize(out) - first);
            std::copy(out.begin() + first, out.end(), slot.tokens.begin());
        }
    }
    flush();
}

// Returns whether every byte had a token.
bool Encoder::append_new_piece(std::string_view piece, Tokens& out) {
    if (!files_.whole_pieces.empty()) {
        if (const auto whole = files_.whole_pieces.find(std::string(piece));
            whole != files_.whole_pieces.end()) {
            out.push_back(whole->second);
            return true;
        }
    }
    const int64_t dropped = files_.bpe.encode(piece, out);
    dropped_bytes_ += dropped;
    return dropped == 0;
}

std::string take_whole_characters(std::string& pending) {
    std::string text;
    std::string_view rest = pending;
    while (!rest.empty()) {
        const size_t valid = valid_utf8_length(rest);
        text += rest.substr(0, valid);
        rest.remove_prefix(valid);
        if (rest.empty()) break;
        // A character's first byte has as many leading ones as the character has bytes.
        const size_t expected = std::countl_one(uint8_t(rest[0]));
        size_t size = 1;
        while (size < std::min(expected, rest.size()) && continues_character(rest[size])) size++;
        if (size == rest.size() && size < expected && expected <= 4) break;  // more may come
        text += "\uFFFD";
        rest.remove_prefix(size);
    }
    pending.erase(0, pending.size() - rest.size());
    return text;
}
