// Chooses the next token from its logits, on the host.
#pragma once

#include <cstdint>
#include <span>

struct Sampling {
    float temperature = 1;  // zero is greedy
    int64_t top_k = 0;      // zero for no limit
    float top_p = 1;        // of what top_k leaves
    uint64_t seed = 0;
    int64_t vocab = 0;  // if the tokenizer has fewer tokens than the model, its count
};

// The `index`-th token of a text. Overwrites the logits.
int32_t sample_token(std::span<float> logits, const Sampling& sampling, int64_t index);
