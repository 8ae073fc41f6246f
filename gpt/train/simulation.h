// A machine that computes nothing, and keeps a clock for its host and for each stream. An op moves a clock by
// an estimate from its shape, and events carry times between the clocks, so whatever overlaps in a real step
// overlaps here. Nothing is ever timed: the same step gives the same seconds anywhere.
#pragma once

#include <array>

#include "gpt/model/idle_backend.h"
#include "gpt/train/machine.h"

struct SimulatedRank {
    DeviceInfo device;
    int rank, ranks;
};

class Simulation : private IdleBackend, private Collectives {
public:
    explicit Simulation(const SimulatedRank& rank);
    Simulation(const Simulation&) = delete;

    Machine machine() { return {*this, host_, *this}; }

    // How far the host has come.
    double seconds() const { return host_.seconds; }

private:
    struct Host : IdleBackend {
        using IdleBackend::IdleBackend;
        void run(const Op& op, Stream stream) override;

        double seconds = 0;
    };

    void occupy(Stream stream, double seconds);

    void run(const Op& op, Stream stream) override;
    void copy(Tensor to, Tensor from, Stream stream) override;
    Event record(Stream stream) override;
    void wait(Stream stream, const Event& event) override;
    void finish(const Event& event) override;

    int rank() const override { return rank_; }
    int size() const override { return ranks_; }
    void reduce_scatter(Tensor whole) override;
    void all_gather(Tensor whole) override { reduce_scatter(whole); }
    void all_reduce(Tensor values) override { reduce_scatter(values), all_gather(values); }
    void reduce(Tensor values, int /*owner*/) override { reduce_scatter(values); }
    void broadcast(Tensor values, int /*owner*/) override { reduce_scatter(values); }

    Host host_;
    int rank_, ranks_;
    double slowness_;                             // of this card, against the one that the rates are from
    std::array<double, stream_count> streams_{};  // when each will have done what it has been given
};
