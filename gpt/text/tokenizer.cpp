#include "gpt/text/tokenizer.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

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

// Starts to fetch the piece's slot. One that is too long for a key gets a key that no slot has.
inline Encoder::Piece Encoder::look_up(std::string_view text, bool may_overread) {
    static constexpr auto masks = [] {
        std::array<Key, sizeof(Key) + 1> table{};
        for (size_t length = 0; length < sizeof(Key); length++) {
            for (size_t i = 0; i < length; i++) table[length][i / 8] |= uint64_t(0xFF) << (i % 8 * 8);
        }
        return table;
    }();
    const size_t length = std::min(text.size(), sizeof(Key));
    Key key{};
    if (may_overread) {
        std::memcpy(key.data(), text.data(), sizeof(Key));
    } else {
        std::memcpy(key.data(), text.data(), length);
    }
    const Key& mask = masks[length];
    key = {key[0] & mask[0], key[1] & mask[1], key[2] & mask[2], (key[3] & mask[3]) | length << 56};
    const uint64_t sum = key[0] + 3 * key[1] + 5 * key[2] + 7 * key[3];
    Slot* slot = &cache_[((sum ^ sum >> 29) * 0x9E3779B97F4A7C15 >> 44) & (cache_.size() - 1)];
    __builtin_prefetch(slot);
    return {text, key, slot};
}

// The hot loop. It splits off a group of pieces before it reads their slots, so that the fetches overlap. A
// known piece costs one cache line, and its copies have fixed sizes, so that nothing branches on a length.
void Encoder::append_pieces(std::string_view text, Tokens& out) {
    const Splitter splitter(files_.split_rule, text);
    std::array<Piece, 64> group;
    std::array<int32_t, group.size() * sizeof(Slot::tokens) / sizeof(int32_t)> known;
    const char* const end = text.data() + text.size();
    for (const char* at = text.data(); at < end;) {
        size_t count = 0;
        for (; count < group.size() && at < end; at += group[count++].text.size()) {
            group[count] = look_up({at, splitter.piece_end(at)}, size_t(end - at) >= sizeof(Key));
        }
        int32_t* known_end = known.data();
        for (const Piece& piece : std::span(group).first(count)) {
            const auto &a = piece.key, &b = piece.slot->key;
            const bool found = ((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3])) == 0;
            if (found && piece.slot->count <= std::ssize(piece.slot->tokens)) {
                std::memcpy(known_end, piece.slot->tokens.data(), sizeof(Slot::tokens));
                known_end += piece.slot->count;
            } else {
                out.insert(out.end(), known.data(), std::exchange(known_end, known.data()));
                append_rare_piece(piece, out);
            }
        }
        out.insert(out.end(), known.data(), known_end);
    }
}

// A piece that is not in the cache, or has too many tokens for its slot.
void Encoder::append_rare_piece(const Piece& piece, Tokens& out) {
    Slot& slot = *piece.slot;
    if (slot.key == piece.key) {
        out.insert(out.end(), overflow_.begin() + slot.tokens[0],
                   overflow_.begin() + slot.tokens[0] + slot.count);
        return;
    }
    const size_t first = out.size();
    const auto& wholes = files_.whole_pieces;
    const auto whole = wholes.empty() ? wholes.end() : wholes.find(std::string(piece.text));
    if (whole != wholes.end()) {
        out.push_back(whole->second);
    } else if (const int64_t dropped = files_.bpe.encode(piece.text, out)) {
        dropped_bytes_ += dropped;
        return;
    }
    const auto tokens = std::span(out).subspan(first);
    if (piece.text.size() >= sizeof(Key)) return;
    if (overflow_.size() > 16 * cache_.size()) {  // most of it belongs to pieces that have lost their slots
        overflow_.clear();
        std::ranges::fill(cache_, Slot());
    }
    slot = {piece.key, {int32_t(overflow_.size())}, int32_t(tokens.size())};
    if (tokens.size() <= slot.tokens.size()) {
        std::ranges::copy(tokens, slot.tokens.begin());
    } else {
        overflow_.append_range(tokens);
    }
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
