// Text from a model, for `sample` and during training.
#pragma once

#include <iosfwd>

#include "gpt/model/generate.h"
#include "gpt/train/inputs.h"

class Prompter {
public:
    Prompter(const Inputs& inputs, const Options& options);

    // The longest text, in tokens, that the flags can lead to.
    int64_t longest() const;

    // Continues the prompt, or answers it, writing the text as it comes.
    void sample(Model& model, uint64_t seed, std::ostream& out) const;

    // Answers each line, remembering the conversation.
    void converse(Model& model, uint64_t seed, std::istream& in, std::ostream& out) const;

    // Takes as much memory as either would.
    static void rehearse(Model& model);

private:
    Tokens prompt() const;
    std::string continue_text(Generator& generator, const Tokens& prompt, uint64_t seed,
                              std::ostream& out) const;

    SampleFlags flags_;
    Tokenizer tokenizer_;
    std::optional<ChatFormat> chat_;
    std::vector<Message> opening_;  // the system message, if any
    Tokens stop_tokens_;
};
