// A back end that passes everything on to another, for tests and tools that watch or disturb the streams.
#pragma once

#include "kernels/backend.h"

class ForwardingBackend : public Backend {
public:
    explicit ForwardingBackend(Backend& inner) : inner_(inner) {}

    DeviceInfo info() const override { return inner_.info(); }
    Allocation allocate(int64_t bytes, Memory where) override { return inner_.allocate(bytes, where); }
    Event record(Stream stream) override { return inner_.record(stream); }
    void wait(Stream stream, const Event& event) override { inner_.wait(stream, event); }
    void finish(const Event& event) override { inner_.finish(event); }
    double seconds_between(const Event& earlier, const Event& later) override {
        return inner_.seconds_between(earlier, later);
    }
    void run(const Op& op, Stream stream) override { inner_.run(op, stream); }
    void copy(Tensor to, Tensor from, Stream stream) override { inner_.copy(to, from, stream); }

protected:
    Backend& inner_;
};
