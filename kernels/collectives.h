// The ranks of one job. Collectives are queued on Stream::collective, in the same order on every rank.
#pragma once

#include "kernels/backend.h"

class Collectives {
public:
    virtual ~Collectives() = default;
    virtual int rank() const = 0;
    virtual int size() const = 0;

    // These work in place on a contiguous tensor. Rank r's share is the r-th of size() equal parts.
    virtual void reduce_scatter(Tensor whole) = 0;  // FP32 sums
    virtual void all_gather(Tensor whole) = 0;
    virtual void all_reduce(Tensor values) = 0;  // FP32 sums, the same bits on every rank
};
