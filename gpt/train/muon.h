// Muon: a matrix steps along its momentum with every singular value set to about one.
#pragma once

#include "kernels/arena.h"

struct MuonUpdate {
    float lr, momentum, weight_decay;
    Tensor squared_norm;  // these two as in AdamW
    float clip;

    // On the compute stream. Matrices of one shape go through each op together, as many as fit in a bounded
    // scratch space, which comes from the arena and goes back.
    void apply(Backend& backend, Arena& arena, const std::vector<MuonMatrix>& matrices) const;
};
