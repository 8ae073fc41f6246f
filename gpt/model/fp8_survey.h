// Finds the sublayers of a trained model that FP8 would spoil. One scale cannot serve both a tensor's
// outliers, which may be thousands of times its usual values, and the rest. See docs/fp8.md.
#pragma once

#include "gpt/model/model.h"

// Harm is half the mean square of the change in each token's loss. That estimates the divergence of the two
// predictions in nats, and is far less noisy than the change in the mean loss.
struct Fp8Survey {
    std::vector<int64_t> bf16_sublayers;
    double harm = 0;       // of FP8 everywhere
    double harm_left = 0;  // once those sublayers are spared
};

// Takes a few forward passes over the batch, and if FP8 does harm, one more for each sublayer.
Fp8Survey survey_fp8(Model& model, const Batch& batch);
