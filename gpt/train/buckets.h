// ZeRO-1's partition of the flat parameter range. A bucket is the unit that is reduced, copied, updated and
// gathered. It is only a range: kernels write gradients straight into it, and no padding travels with it.
#pragma once

#include "gpt/train/machine.h"

struct Range {
    int64_t begin, size;
};

// Each rank keeps the optimizer's state for its `share` alone.
struct Bucket {
    int stage;
    Range whole, share;

    // Muon needs a matrix whole. Each has a bucket, which is its owner's share; the others' are empty.
    Parameter::Projection matrix = {};
    int owner = 0;
    bool is_matrix() const { return matrix.rows > 0; }

    // The few elements at a stage's end that do not divide among the ranks are everyone's share.
    bool replicated() const { return !is_matrix() && share.size == whole.size; }

    // Of a tensor that covers `whole`, the part that is `share`.
    Tensor share_of(Tensor values) const { return values.col_range(share.begin - whole.begin, share.size); }

    // On the collective stream, in place on a tensor that covers `whole`.
    void reduce(Collectives& collectives, Tensor values) const;  // leaves the ranks' sum in the share
    void gather(Collectives& collectives, Tensor values) const;  // sends the share to every rank
};

// By stage. No bucket crosses from one stage to the next, and none but Muon's exceeds `size` by more than
// rounding.
std::vector<std::vector<Bucket>> cut_buckets(const ParameterTable& table, int64_t size, bool muon, int rank,
                                             int ranks);
