// The processes of one job, one for each GPU. A job of one rank is the same code, with no one to talk to.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "gpt/train/place.h"
#include "kernels/collectives.h"

class Links;

// Every rank makes the same calls in the same order, from one thread. If a rank fails or dies, the others
// throw at their next call, or are ended within seconds if they are stuck elsewhere.
class Ranks {
public:
    Ranks() = default;  // a job of one rank
    Ranks(Place place, Links* links) : place_(std::move(place)), links_(links) {}

    int rank() const { return place_.rank; }
    int size() const { return place_.size; }
    int local_size() const { return place_.local_size; }

    // The device to give `open_cuda`. Ranks share cards if there are too few.
    int gpu() const;

    // Everyone's bytes, in rank order. Also a barrier. It stays on the host, and is cheap enough for each
    // step.
    std::vector<std::string> exchange(const std::string& mine) const;
    void barrier() const { exchange({}); }
    bool any(bool mine) const;

    // NCCL on a GPU, and the job's own sockets on the CPU. The result must end before the back end does.
    std::unique_ptr<Collectives> connect(Backend& backend) const;

private:
    Place place_;
    Links* links_ = nullptr;
};

// Runs `work` on every rank of the job, once they have all met and agreed on their command lines. Call it
// before any back end opens. With `local_ranks` above one and no launcher, this process starts that many
// copies of itself and only waits for them. Zero means that no count was asked for.
//
// Returns the exit status, having printed the error that ended the job, if any.
int run_on_ranks(int local_ranks, char** argv, const std::function<void(const Ranks&)>& work);
