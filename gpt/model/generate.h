// Text generation with a key/value cache.
#pragma once

#include "gpt/model/model.h"

struct Sampling {
    float temperature = 1;  // zero is greedy
    int64_t top_k = 0;      // zero for no limit
    float top_p = 1;
    uint64_t seed = 0;
    int64_t vocab = 0;  // if the tokenizer has fewer tokens than the model, its count
};

// Continues a prompt of at least one token, handing each new one to `emit` until that returns false or there
// are `count`. When the model's context is full, it goes on from the newer half of it.
//
// The memory it takes depends only on min(the model's context, prompt + count), and peaks before the first
// token, where a dry run may stop.
void generate(Model& model, std::span<const int32_t> prompt, int64_t count, const Sampling& sampling,
              const std::function<bool(int32_t token)>& emit);
