#include "gpt/text/added_tokens.h"

#include <algorithm>

#include "gpt/text/unicode.h"

static bool is_word_character(Character character) {
    const CharacterKind kind = kind_of(character.code);
    return kind == CharacterKind::letter || kind == CharacterKind::number || character.code == '_';
}

void AddedTokens::add(AddedToken token) {
    longest_ = std::max(longest_, token.spelling.size());
    std::vector<AddedToken>& tokens = by_first_byte_[uint8_t(token.spelling[0])];
    const auto shorter = [&](const AddedToken& other) {
        return other.spelling.size() < token.spelling.size();
    };
    const auto place = std::ranges::find_if(tokens, shorter);
    tokens.insert(place, std::move(token));
}

AddedTokens::Match AddedTokens::find(std::string_view text, size_t from) const {
    for (size_t at = from; longest_ > 0 && at < text.size(); at++) {
        for (const AddedToken& token : by_first_byte_[uint8_t(text[at])]) {
            if (!text.substr(at).starts_with(token.spelling)) continue;
            std::string_view before = text.substr(from, at - from),
                             after = text.substr(at + token.spelling.size());
            if (token.whole_word && (is_word_character(last_character(text.substr(0, at))) ||
                                     is_word_character(first_character(after)))) {
                break;
            }
            if (token.takes_left_space) before = strip_right(before);
            if (token.takes_right_space) after = strip_left(after);
            return {from + before.size(), text.size() - after.size(), token.id};
        }
    }
    return {text.size(), text.size(), no_token};
}
