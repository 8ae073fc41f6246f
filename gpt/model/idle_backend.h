// A back end that runs nothing. With an arena that only counts, it makes a dry run of the real code.
#pragma once

#include <cstdlib>

#include "kernels/backend.h"

class IdleBackend : public Backend {
public:
    // `info` is that of the device being planned for, on which the default tiles depend.
    explicit IdleBackend(DeviceInfo info) : info_(std::move(info)) {}
    DeviceInfo info() const override { return info_; }

    // Real memory, because the host itself fills and reads the little that bypasses the arena.
    Allocation allocate(int64_t bytes, Memory) override {
        return {static_cast<std::byte*>(std::calloc(bytes, 1)), std::free};
    }

    void run(const Op&, Stream) override {}
    void copy(Tensor, Tensor, Stream) override {}
    Event record(Stream) override { return {}; }
    void wait(Stream, const Event&) override {}
    void finish(const Event&) override {}
    double seconds_between(const Event&, const Event&) override { return 0; }

private:
    DeviceInfo info_;
};
