// Finds the sublayers of a trained model that FP8 would spoil. One scale cannot serve both a tensor's
// outliers and the rest, and three bits of mantissa let an outlier's error drown them. See docs/fp8.md.
#pragma once

#include "gpt/model/model.h"

// Harm is how far FP8 moves a token's loss, on average. The mean loss itself is too noisy to go by.
struct Fp8Survey {
    std::vector<int64_t> bf16_sublayers;
    double harm = 0;       // of FP8 everywhere
    double harm_left = 0;  // once those sublayers are spared
};

// Takes a few forward passes over the batch, and unless FP8 does next to no harm, one more for each sublayer.
Fp8Survey survey_fp8(Model& model, const Batch& batch);
