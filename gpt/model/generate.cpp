#include "gpt/model/generate.h"

#include <numeric>

namespace {

// A cache, and the places through which tokens reach the model and logits leave it. Their addresses never
// change, so the step for one token can be captured once and replayed.
class Decoder {
public:
    Decoder(Model& model, int64_t capacity, int64_t tokens_at_once)
        : model_(model), backend_(model.device().backend) {
        const Config& config = model.config();
        Arena& arena = model.device().arena;
        cache_ = arena.take(model.type(), config.layers * capacity, 2 * config.kv_width());
        inputs_ = arena.take(Type::i32, 2, tokens_at_once);
        logits_ = arena.take(Type::f32, 1, config.padded_vocab());

        pinned_ = backend_.allocate(logits_.bytes() + inputs_.bytes(), Memory::pinned);
        host_logits_ = {pinned_.get(), Type::f32, 1, logits_.cols};
        host_inputs_ = {pinned_.get() + logits_.bytes(), Type::i32, 2, inputs_.cols};
    }

    // Appends tokens to the cache from `position` on, and returns the logits that follow them.
    std::span<float> feed(std::span<const int32_t> tokens, int64_t position) {
        while (!tokens.empty()) {
            const int64_t count = std::min(inputs_.cols, std::ssize(tokens));
            int32_t* positions = host_inputs_.row_range(1, 1).as<int32_t>();
            std::copy_n(tokens.begin(), count, host_inputs_.as<int32_t>());
            std::iota(positions, positions + count, int32_t(position));
            if (count == 1 && !step_) step_ = backend_.capture([this] { queue(1); });
            count == 1 ? step_() : queue(count);
            backend_.finish(backend_.record());
            tokens = tokens.subspan(count);
            position += count;
        }
        return {host_logits_.as<float>(), size_t(model_.config().vocab)};
    }

private:
    void queue(int64_t count) {
        const Tensor inputs = inputs_.col_range(0, count);
        backend_.copy(inputs_, host_inputs_);
        model_.predict(inputs.row_range(0, 1), inputs.row_range(1, 1), cache_, logits_);
        backend_.copy(host_logits_, logits_);
    }

    Model& model_;
    Backend& backend_;
    Tensor cache_, inputs_, logits_;  // the inputs are a row of tokens and a row of their positions
    Allocation pinned_;
    Tensor host_inputs_, host_logits_;
    std::function<void()> step_;
};

}  // namespace

void generate(Model& model, std::span<const int32_t> prompt, int64_t count, const Sampling& sampling,
              const std::function<bool(int32_t token)>& emit) {
    require(!prompt.empty(), "the prompt is empty; give --prompt some text");
    check_tokens(model.config(), prompt);
    const Arena::Scope scope(model.device().arena);
    const int64_t capacity = std::min(model.context(), std::ssize(prompt) + std::min(count, model.context()));
    std::vector<int32_t> text(prompt.end() - std::min(capacity, std::ssize(prompt)), prompt.end());
    Decoder decoder(model, capacity, std::min<int64_t>(std::ssize(text), 256));
    int64_t cached = 0;
    for (int64_t index = 0; index < count; ++index) {
        if (std::ssize(text) > capacity) {
            text.erase(text.begin(), text.end() - ceil_div(capacity, 2));
            cached = 0;
        }
        const std::span<float> logits = decoder.feed(std::span(text).subspan(cached), cached);
        cached = std::ssize(text);
        text.push_back(sample_token(logits, sampling, index));
        if (!emit(text.back())) return;
    }
}
