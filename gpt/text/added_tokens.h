// Tokens that are found by their spelling, before the text is split.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "gpt/text/bpe.h"

struct AddedToken {
    std::string spelling;
    int32_t id = no_token;
    bool takes_left_space = false, takes_right_space = false, whole_word = false;
};

class AddedTokens {
public:
    struct Match {
        size_t begin, end;
        int32_t id;
    };

    void add(AddedToken token);
    size_t longest() const { return longest_; }

    // The leftmost, then longest, match at or after `from`. With none, it is empty and at the text's end.
    Match find(std::string_view text, size_t from) const;

    // Appends the ids of the matches in `text`, and passes what lies between them to `plain`.
    template <class Plain>
    void split(std::string_view text, Tokens& out, Plain plain) const {
        for (size_t at = 0; at < text.size();) {
            const Match match = find(text, at);
            plain(text.substr(at, match.begin - at));
            if (match.id != no_token) out.push_back(match.id);
            at = match.end;
        }
    }

private:
    std::array<std::vector<AddedToken>, 256> by_first_byte_;  // longest first
    size_t longest_ = 0;
};
