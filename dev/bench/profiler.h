// A back end that times every op of another, and prints them by kind and shape, furthest from its floor
// first.
#pragma once

#include <algorithm>
#include <map>
#include <print>
#include <utility>
#include <vector>

#include "dev/forwarding_backend.h"
#include "kernels/work.h"

// What an H200 sustains on large matmuls and copies. An op's floor is its work at these rates.
constexpr double bf16_flops_per_second = 686e12, fp8_flops_per_second = 1286e12, bytes_per_second = 4.2e12;

inline std::string name_of(const Matmul& op) {
    const char* const epilogues[] = {"store", "accumulate", "activate", "times slopes"};
    std::string name = concat("matmul ", op.a.rows(), "x", op.b.cols(), "x", op.a.cols(), " ",
                              epilogues[op.epilogue.index()]);
    const auto* store = std::get_if<epilogue::Store>(&op.epilogue);
    const auto* sum = std::get_if<epilogue::Accumulate>(&op.epilogue);
    const auto* active = std::get_if<epilogue::Activate>(&op.epilogue);
    if (store && store->residual) name += " + residual";
    if (sum && sum->bias_gradient) name += " + bias";
    if (active && active->slopes) name += " + slopes";
    return name;
}

inline std::string name_of(const RotatedMatmul& op) { return name_of(op.projection) + " + rotary"; }
inline std::string name_of(const LogitsLoss& op) { return concat("logits and loss ", op.x.rows); }
inline std::string name_of(const Attention&) { return "attention"; }
inline std::string name_of(const AttentionBackward&) { return "attention backward"; }
inline std::string name_of(const ProjectedAttentionBackward& op) {
    return name_of(op.projection) + " + attention backward";
}
inline std::string name_of(const Norm& op) {
    return concat("norm ", op.x.rows, op.out.twin() ? " + twin" : "");
}
inline std::string name_of(const NormBackward& op) { return concat("norm backward ", op.x.rows); }
inline std::string name_of(const Rotary&) { return "rotary"; }
inline std::string name_of(const RotaryBackward&) { return "rotary backward"; }
inline std::string name_of(const Embed&) { return "embed"; }
inline std::string name_of(const EmbedBackward&) { return "embed backward"; }
inline std::string name_of(const CopyRows& op) { return op.scales ? "scale rows" : "copy rows"; }
inline std::string name_of(const auto&) { return "other"; }

inline bool multiplies_fp8(const Matmul& op) { return is_fp8(op.a.values.type); }
inline bool multiplies_fp8(const RotatedMatmul& op) { return multiplies_fp8(op.projection); }
inline bool multiplies_fp8(const LogitsLoss& op) { return is_fp8(op.x.type); }
inline bool multiplies_fp8(const auto&) { return false; }

inline double floor_seconds(const auto& op) {
    const Work work = work_of(op);
    return work.flops / (multiplies_fp8(op) ? fp8_flops_per_second : bf16_flops_per_second) +
           work.bytes / bytes_per_second;
}
inline double floor_seconds(const ProjectedAttentionBackward& op) {
    return floor_seconds(op.projection) + floor_seconds(op.attention);
}

class Profiler : public ForwardingBackend {
public:
    using ForwardingBackend::ForwardingBackend;

    void start() { last_ = record(Stream::compute); }

    // The sum of the floors of the ops since the last call, in seconds.
    double take_floor() { return std::exchange(floor_seconds_, 0); }

    // Times are for one of `repeats` equal runs since `start`.
    void print(int repeats) {
        struct Line {
            int calls = 0;
            double ms = 0, floor_ms = 0;
        };
        std::map<std::string, Line> by_name;
        for (const Timing& timing : timings_) {
            Line& line = by_name[timing.name];
            line.calls += 1;
            line.ms += 1e3 * seconds_between(timing.begin, timing.end) / repeats;
            line.floor_ms += 1e3 * timing.floor_seconds / repeats;
        }
        std::vector<std::pair<std::string, Line>> lines(by_name.begin(), by_name.end());
        std::ranges::sort(lines, {},
                          [](const auto& named) { return named.second.floor_ms - named.second.ms; });
        for (const auto& [name, line] : lines) {
            std::println("    {:52} {:4} calls {:8.3f} ms, floor {:7.3f}", name, line.calls / repeats,
                         line.ms, line.floor_ms);
        }
        timings_.clear();
        last_ = {};
    }

    void run(const Op& op, Stream stream) override {
        ForwardingBackend::run(op, stream);
        const double floor = std::visit([](const auto& kind) { return floor_seconds(kind); }, op);
        floor_seconds_ += floor;
        if (!last_) return;
        const Event end = record(stream);
        timings_.push_back(
            {std::visit([](const auto& kind) { return name_of(kind); }, op), floor, last_, end});
        last_ = end;
    }

private:
    struct Timing {
        std::string name;
        double floor_seconds;
        Event begin, end;
    };
    double floor_seconds_ = 0;
    Event last_;
    std::vector<Timing> timings_;
};
