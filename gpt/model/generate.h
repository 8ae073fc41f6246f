// Text generation with a key/value cache.
#pragma once

#include "gpt/model/model.h"
#include "gpt/model/sampler.h"

// Continues a prompt of at least one token, handing each new one to `emit` until that returns false or there
// are `count`. When the model's context is full, it goes on from the newer half of it.
//
// The memory it takes grows with the prompt and the count, up to the context, and peaks before the first
// token, where a dry run may stop.
void generate(Model& model, std::span<const int32_t> prompt, int64_t count, const Sampling& sampling,
              const std::function<bool(int32_t token)>& emit);
