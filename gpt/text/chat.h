// Conversations as tokens, in the formats that chat templates produce.
#pragma once

#include <string>
#include <vector>

#include "gpt/text/tokenizer.h"

struct Message {
    std::string role;  // system, user or assistant
    std::string content;
};

class ChatFormat {
public:
    // `name` is the value of --chat-template: "chatml", "llama3", "plain", or empty for the tokenizer's own.
    // A template that we cannot reproduce is refused. A tokenizer with none gets the first of the three that
    // its special tokens allow.
    ChatFormat(const Tokenizer& tokenizer, const std::string& name);

    // The conversation so far, and the opening of the assistant's next turn.
    Tokens prompt(const std::vector<Message>& messages) const;

    // The token that ends an answer: generation stops at it.
    int32_t end_of_turn() const;

    // Adds the template to a folder that `Tokenizer::save` wrote.
    void save(const fs::path& folder) const;
};
