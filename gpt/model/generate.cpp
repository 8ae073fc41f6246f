#include "gpt/model/generate.h"

#include <numeric>

Generator::Generator(Model& model, int64_t capacity)
    : model_(model), backend_(model.device().backend), scope_(model.device().arena), capacity_(capacity) {
    const Config& config = model.config();
    Arena& arena = model.device().arena;
    cache_ = arena.take(model.type(), config.layers * capacity, 2 * config.kv_width());
    inputs_ = arena.take(Type::i32, 2, tokens_at_once);
    logits_ = arena.take(Type::f32, 1, config.padded_vocab());

    pinned_ = backend_.allocate(logits_.bytes() + inputs_.bytes(), Memory::pinned);
    host_logits_ = {pinned_.get(), Type::f32, 1, logits_.cols};
    host_inputs_ = {pinned_.get() + logits_.bytes(), Type::i32, 2, inputs_.cols};
}

void Generator::generate(std::span<const int32_t> prompt, int64_t count, const Sampling& sampling,
                         const Emit& emit) {
    require(!prompt.empty(), "the prompt is empty; give --prompt some text");
    check_tokens(model_.config(), prompt);
    std::vector<int32_t> text(prompt.end() - std::min(capacity_, std::ssize(prompt)), prompt.end());
    for (int64_t index = 0; index < count; ++index) {
        if (std::ssize(text) > capacity_) text.erase(text.begin(), text.end() - ceil_div(capacity_, 2));
        text.push_back(sample_token(logits_after(text), sampling, index));
        if (!emit(text.back())) return;
    }
}

// Brings the cache up to date with the text. Its last token always runs, because the cache has no logits.
std::span<float> Generator::logits_after(std::span<const int32_t> text) {
    cached_.erase(std::ranges::mismatch(cached_, text.first(text.size() - 1)).in1, cached_.end());
    while (cached_.size() < text.size()) {
        const std::span<const int32_t> rest = text.subspan(cached_.size());
        const int64_t count = std::min(tokens_at_once, std::ssize(rest));
        int32_t* positions = host_inputs_.row_range(1, 1).as<int32_t>();
        std::copy_n(rest.begin(), count, host_inputs_.as<int32_t>());
        std::iota(positions, positions + count, int32_t(cached_.size()));
        if (count == 1 && !step_) step_ = backend_.capture([this] { queue(1); });
        count == 1 ? step_() : queue(count);
        backend_.finish(backend_.record());
        cached_.append_range(rest.first(count));
    }
    return {host_logits_.as<float>(), size_t(model_.config().vocab)};
}

void Generator::queue(int64_t count) {
    const Tensor inputs = inputs_.col_range(0, count);
    backend_.copy(inputs_, host_inputs_);
    model_.predict(inputs.row_range(0, 1), inputs.row_range(1, 1), cache_, logits_);
    backend_.copy(host_logits_, logits_);
}

int64_t cache_for(const Model& model, int64_t prompt, int64_t count) {
    return std::min(model.context(), prompt + std::min(count, model.context()));
}
