// How much memory a rank may plan with. That follows from the machine's size and --memory alone, never from
// what happens to be free, so the same flags on the same card give the same plan.
#pragma once

#include "gpt/train/options.h"
#include "gpt/train/ranks.h"

struct Hardware {
    static constexpr int64_t unlimited = int64_t(1) << 60;

    DeviceInfo device;
    Type type;  // of weights and activations
    bool fp8;
    int ranks;
    int local_ranks, card_ranks;  // that share this host, and this device
    int64_t device_room;          // for one rank, the overhead included
    int64_t host_total;

    // The machine at hand, as every rank agrees on it.
    Hardware(const Options& options, const DeviceInfo& device, const Ranks& ranks);

    // For --dry-run, which opens nothing. Without a GPU, that is a card and a host of any size.
    explicit Hardware(const Options& options);

    // What a rank takes on its device beyond the arena: the CUDA context, our kernels' and the libraries'
    // code and workspaces, and NCCL's buffers.
    int64_t overhead() const;
    int64_t arena_room() const { return device_room - overhead(); }

    // For the log: the arena and the back end's own workspace, as other trainers count their memory.
    double allocated_gib(int64_t arena_bytes) const;

    // Larger micro-batches are no faster.
    int64_t usual_batch(int64_t seq) const;

    // Fails if other programs hold memory that an arena of this size needs, naming the --memory that is left.
    void check_free(const Backend& backend, int64_t arena_bytes, const Ranks& others) const;

    std::string describe() const;

private:
    Hardware(const Options& options, const DeviceInfo& device, int ranks, int local_ranks);
};

// The back end that the flags ask for.
std::unique_ptr<Backend> open_device(const Options& options, const Ranks& ranks);
