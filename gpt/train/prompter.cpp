#include "gpt/train/prompter.h"

#include <unistd.h>

#include <iostream>

namespace {

struct Stop {
    size_t at;   // the text before this is certainly not part of a stop
    bool found;  // a whole one begins there
};

// Looks for a stop, or for an end of the text that may yet become one, from `from` on.
Stop find_stop(std::string_view text, size_t from, const std::vector<std::string>& stops) {
    Stop first{text.size(), false};
    for (size_t at = from; at < text.size(); ++at)
        for (const std::string& stop : stops) {
            if (text.substr(at).starts_with(stop)) return {at, true};
            if (stop.starts_with(text.substr(at))) first.at = std::min(first.at, at);
        }
    return first;
}

}  // namespace

Prompter::Prompter(const Inputs& inputs, const Options& options)
    : flags_(options.sample),
      tokenizer_(inputs.required_tokenizer()),
      stop_tokens_(inputs.model.config.end_tokens) {
    require(!std::ranges::contains(flags_.stop, ""), "--stop cannot be empty");
    stop_tokens_.push_back(tokenizer_.end_of_text());
    if (!flags_.chat) return;
    chat_.emplace(tokenizer_, options.chat_template, inputs.date);
    stop_tokens_.push_back(chat_->end_of_turn());
    if (flags_.system) opening_.push_back({"system", *flags_.system});
}

Tokens Prompter::prompt() const {
    if (!chat_) return tokenizer_.encode_prompt(flags_.prompt.value_or(""));
    std::vector<Message> messages = opening_;
    messages.push_back({"user", flags_.prompt.value_or("Hello!")});
    return chat_->prompt(messages);
}

int64_t Prompter::longest() const {
    constexpr int64_t conversation = 8192;
    return (chat_ && !flags_.prompt ? conversation : int64_t(prompt().size())) + flags_.tokens;
}

void Prompter::sample(Model& model, uint64_t seed, std::ostream& out) const {
    const Tokens tokens = prompt();
    Generator generator(model, cache_for(model, std::ssize(tokens), flags_.tokens));
    continue_text(generator, tokens, seed, out);
}

void Prompter::converse(Model& model, uint64_t seed, std::istream& in, std::ostream& out) const {
    Generator generator(model, model.context());
    std::vector<Message> messages = opening_;
    for (std::string line;;) {
        if (isatty(STDIN_FILENO)) std::cerr << "> ";
        if (!std::getline(in, line)) return;
        if (line.ends_with('\r')) line.pop_back();
        if (line.empty()) continue;
        messages.push_back({"user", line});
        messages.push_back({"assistant", continue_text(generator, chat_->prompt(messages), seed++, out)});
    }
}

void Prompter::rehearse(Model& model) {
    const Tokens piece(std::min(model.context(), Generator::tokens_at_once));
    Generator(model, model.context()).generate(piece, 1, {}, [](int32_t) { return false; });
}

std::string Prompter::continue_text(Generator& generator, const Tokens& prompt, uint64_t seed,
                                    std::ostream& out) const {
    const Sampling sampling{float(flags_.temperature), flags_.top_k, float(flags_.top_p), seed,
                            tokenizer_.size()};
    std::string text, partial_character;
    size_t shown = 0;
    generator.generate(prompt, flags_.tokens, sampling, [&](int32_t token) {
        if (std::ranges::contains(stop_tokens_, token)) return false;
        partial_character += tokenizer_.bytes(token);
        text += take_whole_characters(partial_character);
        const Stop stop = find_stop(text, shown, flags_.stop);
        out << text.substr(shown, stop.at - shown) << std::flush;
        shown = stop.at;
        if (stop.found) text.resize(stop.at);
        return !stop.found;
    });
    out << text.substr(shown) << '\n' << std::flush;
    return text;
}
