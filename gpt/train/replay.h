// A back end that turns the runs of ops that keep coming into graphs, which cost less to launch.
//
// It holds the compute stream's ops back until anything else is asked of it. A graph stands in only for a run
// that equals its own in every address, shape and number, so results never change.
#pragma once

#include <list>

#include "kernels/backend.h"

class ReplayingBackend final : public Backend {
public:
    static constexpr size_t shortest_run = 8, remembered_runs = 16;

    // A graph is slow to build, and batches with masked targets now and then come twice by chance.
    static constexpr int sightings_to_capture = 3;

    explicit ReplayingBackend(Backend& inner) : inner_(inner) {}

    void run(const Op& op, Stream stream) override;
    std::function<void()> capture(std::function<void()> work) override;

    DeviceInfo info() const override { return inner_.info(); }
    Allocation allocate(int64_t bytes, Memory where) override { return inner_.allocate(bytes, where); }
    void copy(Tensor to, Tensor from, Stream stream) override { caught_up().copy(to, from, stream); }
    Event record(Stream stream) override { return caught_up().record(stream); }
    void wait(Stream stream, const Event& event) override {
        if (event) caught_up().wait(stream, event);
    }
    void finish(const Event& event) override { caught_up().finish(event); }
    double seconds_between(const Event& earlier, const Event& later) override {
        return caught_up().seconds_between(earlier, later);
    }

private:
    struct Run {
        std::vector<Op> ops;
        int sightings = 0;
        std::function<void()> graph = {};
    };

    // The inner back end, once it has been given all that was held back.
    Backend& caught_up();
    Run& recall(std::vector<Op> ops);
    void queue(const std::vector<Op>& ops) const;

    Backend& inner_;
    std::vector<Op> held_;
    std::list<Run> runs_;     // the latest first
    bool capturing_ = false;  // for a caller, and captures do not nest
};
