// Conversations as tokens, in the formats that chat templates produce.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "gpt/text/tokenizer.h"

struct Message {
    std::string role;  // system, user or assistant
    std::string content;
};

// A chat or a prompt with its completion, ready to train on.
struct Example {
    Tokens tokens;
    std::vector<bool> trained;  // for each token, whether it belongs to an answer
};

// The local time, as "2025-12-31 23:59:59".
std::string current_date();

class Template;

class ChatFormat {
public:
    // `name` is the value of --chat-template: "chatml", "llama3", "plain", or empty for the tokenizer's own.
    // A template that we cannot reproduce is refused. A tokenizer with none gets the first of the three that
    // its special tokens allow. `date` is today's for a template that asks.
    ChatFormat(const Tokenizer& tokenizer, const std::string& name, std::string date);

    // The conversation so far, and the opening of the assistant's next turn.
    Tokens prompt(const std::vector<Message>& messages) const;

    // A record's "messages", with every assistant turn trained, or its lists "prompt" and "completion", with
    // only the completion's.
    Example example(const nlohmann::json& record, Encoder& encoder) const;

    // The token that ends an answer: generation stops at it.
    int32_t end_of_turn() const;

    const std::string& source() const { return source_; }  // the template, to export
    const std::string& description() const { return description_; }

private:
    void adopt_own_template();
    std::string render(nlohmann::json variables, bool open_answer) const;
    void escape(nlohmann::json& value) const;
    void append_rendered(std::string_view text, Encoder& encoder, Tokens& out) const;

    Tokenizer tokenizer_;
    std::string date_, source_, description_;
    std::shared_ptr<const Template> template_;
    std::string opening_, closing_;  // what stands before and after an answer
};
