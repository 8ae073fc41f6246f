// Rows of tokens as the model takes them, in host memory.
#pragma once

#include <cstdint>
#include <vector>

constexpr int32_t masked_target = -1;

struct Batch {
    int64_t rows = 0, length = 0;

    // Each [rows * length].
    std::vector<int32_t> inputs;
    std::vector<int32_t> targets;  // `masked_target` where a token is not trained on
    std::vector<int32_t>
        positions;  // counted from the start of the row, or of the document if they are apart

    // [rows * length, 2]: where in its row each token's document begins and ends (one past its last token).
    // Empty if attention may cross between documents.
    std::vector<int32_t> documents;
};
