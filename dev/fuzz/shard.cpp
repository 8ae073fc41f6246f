#include "gpt/text/shard.h"

#include <vector>

#include "dev/fuzz/fuzz.h"

void parse(std::string_view input) {
    const TokenView shard = parse_shard("fuzz.bin", input);
    std::vector<int32_t> tokens(shard.size());
    shard.read(0, tokens, 50257);
    for (const int32_t token : tokens) {
        if (token < 0 || token >= 50257) std::abort();
    }
}
