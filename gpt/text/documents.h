// Text, JSON Lines and chats to tokens, on every core and in bounded memory.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "gpt/text/chat.h"
#include "gpt/text/tokenizer.h"

struct DocumentCounts {
    int64_t documents = 0;
    int64_t dropped_bytes = 0;  // that the vocabulary has no token for

    std::string dropped_note() const;  // the end of a summary line, or empty
};

// What one chunk of input holds.
struct Tokenized {
    std::string file;
    Tokens tokens;  // of documents: each is end-of-text, then its tokens
    std::vector<Example> examples;
    DocumentCounts counts;
};

struct DocumentReader {
    Tokenizer tokenizer;
    std::string text_field;
    std::string chat_template;
    std::string date = current_date();
    std::optional<ChatFormat> chat_format = {};  // set by the first conversation

    // Calls `consume` for one chunk at a time, in the order of the input. Of several errors, the first in
    // that order is thrown.
    DocumentCounts read(const std::vector<fs::path>& files, const std::function<void(Tokenized&)>& consume);
};
