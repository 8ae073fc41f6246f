// Text generation with a key/value cache.
#pragma once

#include "gpt/model/model.h"
#include "gpt/model/sampler.h"

using Emit = std::function<bool(int32_t token)>;

// Holds room in the model's arena for the keys and values of `capacity` tokens. The addresses through which
// tokens reach the model and logits leave it never change, so the step for one token is captured once and
// replayed.
class Generator {
public:
    static constexpr int64_t tokens_at_once = 256;  // of a prompt; a longer one takes no more memory

    Generator(Model& model, int64_t capacity);

    // Continues a prompt of at least one token, handing each new one to `emit` until that returns false or
    // there are `count`. Whatever the prompt shares with the start of the last text is not computed again.
    // When the cache is full, it goes on from the newer half.
    void generate(std::span<const int32_t> prompt, int64_t count, const Sampling& sampling, const Emit& emit);

private:
    std::span<float> logits_after(std::span<const int32_t> text);
    void queue(int64_t count);

    Model& model_;
    Backend& backend_;
    Arena::Scope scope_;
    int64_t capacity_;
    std::vector<int32_t> cached_;
    Tensor cache_, inputs_, logits_;  // the inputs are a row of tokens and a row of their positions
    Allocation pinned_;
    Tensor host_inputs_, host_logits_;
    std::function<void()> step_;
};

// The capacity for one text.
int64_t cache_for(const Model& model, int64_t prompt, int64_t count);
