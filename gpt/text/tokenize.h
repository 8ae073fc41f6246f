// The `tokenize` command: documents in, llm.c shards out, in bounded memory.
#pragma once

#include <string>
#include <vector>

#include "gpt/text/tokenizer.h"

struct TokenizeOptions {
    fs::path out;                        // a folder that holds no shards yet
    std::string text_field = "text";     // --text-field
    int64_t shard_tokens = 100'000'000;  // --shard-tokens
    int64_t val_tokens = 0;              // --val-tokens: the first so many go to val_000000.bin
};

// Writes OUT/train_000000.bin and onwards, and returns a line that says what was written. Sources are as
// for a Dataset. A failure leaves no shard behind.
std::string write_shards(const std::vector<std::string>& sources, const Tokenizer& tokenizer,
                         const TokenizeOptions& options);
