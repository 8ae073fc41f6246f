// ZeRO-1's partition of the flat parameter range. A bucket is the unit that is reduced, copied, updated and
// gathered. It is only a range: kernels write gradients straight into it, and no padding travels with it.
#pragma once

#include "gpt/train/machine.h"

struct Range {
    int64_t begin, size;
};

// Each rank keeps the optimizer's state for its `share` alone. Only `reduce` and `gather` know that shares
// are equal, so an optimizer that needs whole matrices can add buckets with one owner.
struct Bucket {
    int stage;
    Range whole, share;

    // The few elements at a stage's end that do not divide among the ranks are everyone's share.
    bool divided() const { return share.size < whole.size; }

    // Of a tensor that covers `whole`, the part that is `share`.
    Tensor share_of(Tensor values) const { return values.col_range(share.begin - whole.begin, share.size); }

    // On the collective stream, in place on a tensor that covers `whole`.
    void reduce(Collectives& collectives, Tensor values) const;  // leaves the ranks' sum in the share
    void gather(Collectives& collectives, Tensor values) const;  // sends the share to every rank
};

// By stage. No bucket crosses from one stage to the next, or exceeds `size` by more than rounding.
std::vector<std::vector<Bucket>> cut_buckets(const ParameterTable& table, int64_t size, int rank, int ranks);
