// The ranks of one job. Collectives are queued on Stream::collective, in the same order on every rank.
#pragma once

#include <vector>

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

    // The same where the whole tensor is one rank's share.
    virtual void reduce(Tensor values, int owner) = 0;  // FP32 sums
    virtual void broadcast(Tensor values, int owner) = 0;

protected:
    Tensor share_of(Tensor whole, int owner) const {
        return whole.reshaped(size(), whole.size() / size()).row_range(owner, 1);
    }
};

// What NCCL needs from the job's own connections.
struct Peers {
    int rank, size;
    bool one_machine;
    int deadline_seconds;
    std::function<std::vector<std::string>(const std::string&)> exchange;  // everyone's bytes, in rank order
    std::function<void(const std::string&)> stop_job;                      // with a cause, from any thread
};

// `backend` must come from `open_cuda`, and outlive the result.
std::unique_ptr<Collectives> open_nccl(Backend& backend, const Peers& peers);
