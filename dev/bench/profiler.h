// A back end that times every op of another, and prints them by kind and shape, dearest first.
#pragma once

#include <algorithm>
#include <cstdio>
#include <map>
#include <vector>

#include "dev/forwarding_backend.h"

// What an op is, and the least that it must compute or move.
struct Cost {
    std::string name;
    double flops = 0, bytes = 0;
};

inline Cost cost(const Matmul& op) {
    const char* const epilogues[] = {"store", "accumulate", "activate", "times slopes"};
    std::string name = concat("matmul ", op.a.rows(), "x", op.b.cols(), "x", op.a.cols(), " ",
                              epilogues[op.epilogue.index()]);
    if (const auto* store = std::get_if<epilogue::Store>(&op.epilogue); store && store->residual)
        name += " + residual";
    if (const auto* sum = std::get_if<epilogue::Accumulate>(&op.epilogue); sum && sum->bias_gradient)
        name += " + bias";
    if (const auto* active = std::get_if<epilogue::Activate>(&op.epilogue); active && active->slopes)
        name += " + slopes";
    return {name, 2.0 * double(op.a.rows() * op.b.cols()) * double(op.a.cols())};
}

inline Cost cost(const LogitsLoss& op) {
    return {concat("logits and loss ", op.x.rows), 2.0 * double(op.x.rows) * double(op.weight.size())};
}
inline Cost cost(const Attention& op) { return {"attention", 2.0 * double(op.q.size()) * double(op.length)}; }
inline Cost cost(const AttentionBackward& op) { return {"attention backward", 2.5 * cost(op.forward).flops}; }
inline Cost cost(const Norm& op) { return {concat("norm ", op.x.rows), 0, 2.0 * double(op.x.bytes())}; }
inline Cost cost(const NormBackward& op) {
    return {concat("norm backward ", op.x.rows), 0, double(3 * op.x.bytes() + op.dresidual.bytes())};
}
inline Cost cost(const Rotary& op) { return {"rotary", 0, 2.0 * double(op.x.bytes())}; }
inline Cost cost(const RotaryBackward& op) {
    return {"rotary backward", 0, (op.dquery_gain ? 3.0 : 2.0) * double(op.dx.bytes())};
}
inline Cost cost(const Embed& op) { return {"embed", 0, 2.0 * double(op.out.bytes())}; }
inline Cost cost(const EmbedBackward& op) { return {"embed backward", 0, double(op.dout.bytes())}; }
inline Cost cost(const CopyRows& op) { return {"copy rows", 0, double(op.from.bytes() + op.to.bytes())}; }
template <class Other>
Cost cost(const Other&) {
    return {"other"};
}

class Profiler : public ForwardingBackend {
public:
    using ForwardingBackend::ForwardingBackend;

    void start() { last_ = record(Stream::compute); }

    // Times are for one of `repeats` equal runs since `start`.
    void print(int repeats) {
        struct Line {
            Cost sum;
            int calls = 0;
            double seconds = 0;
        };
        std::map<std::string, Line> by_name;
        for (const Timing& timing : timings_) {
            Line& line = by_name[timing.cost.name];
            line.sum = {timing.cost.name, line.sum.flops + timing.cost.flops,
                        line.sum.bytes + timing.cost.bytes};
            line.calls += 1;
            line.seconds += seconds_between(timing.begin, timing.end);
        }
        std::multimap<double, Line, std::greater<>> by_time;
        for (const auto& [name, line] : by_name) by_time.emplace(line.seconds, line);
        for (const auto& [seconds, line] : by_time) {
            std::printf("    %-46s %4d calls %8.3f ms %7.1f %s\n", line.sum.name.c_str(),
                        line.calls / repeats, 1e3 * seconds / repeats,
                        (line.sum.flops + line.sum.bytes) / seconds / 1e12,
                        line.sum.flops > 0 ? "TFLOP/s" : "TB/s");
        }
        timings_.clear();
        last_ = {};
    }

    void run(const Op& op, Stream stream) override {
        ForwardingBackend::run(op, stream);
        if (!last_) return;
        const Event end = record(stream);
        timings_.push_back({std::visit([](const auto& kind) { return cost(kind); }, op), last_, end});
        last_ = end;
    }

private:
    struct Timing {
        Cost cost;
        Event begin, end;
    };
    Event last_;
    std::vector<Timing> timings_;
};
