#include "gpt/train/simulation.h"

#include "kernels/work.h"

namespace {

// An H200 on PCIe 5 with sixteen host threads; `dev/compare/memory.py` prints estimates beside real speeds.
// Only ratios matter to a plan.
constexpr double rated_flops = 989e12, multiprocessors = 132;
constexpr double matmul_flops = 700e12, fp8_matmul_flops = 1250e12, attention_flops = 480e12;
constexpr double memory_rate = 3.2e12, epilogue_rate = 6e12;             // bytes a second
constexpr double host_rate = 100e9, bus_rate = 38e9, link_rate = 100e9;  //
constexpr double launch_seconds = 4e-6;                                  // for the host, and for the card

// A last wave of tiles takes its full time, unless that is so wasteful that another tiling takes over.
double idling(int64_t rows, int64_t cols) {
    const double waves = double(ceil_div(rows, 128) * ceil_div(cols, 192)) / multiprocessors;
    return std::min(std::ceil(waves) / waves, 1.1 + 0.25 / waves);
}

double product_seconds(const Work& work, const Tensor& operand) {
    return work.flops / (is_fp8(operand.type) ? fp8_matmul_flops : matmul_flops);
}

double op_seconds(const Matmul& op) {
    const double product = product_seconds(work_of(op), op.a.values);
    // A weight's gradient splits its depth to fill the card, and reads its output too.
    if (std::holds_alternative<epilogue::Accumulate>(op.epilogue))
        return product + moving(op.out, op.out).bytes / epilogue_rate + launch_seconds;
    const auto* activate = std::get_if<epilogue::Activate>(&op.epilogue);
    return product * idling(op.out.rows, op.b.cols()) +
           moving(op.out, activate ? activate->slopes : Tensor{}).bytes / epilogue_rate;
}

double op_seconds(const RotatedMatmul& op) {
    return op_seconds(op.projection) + moving(op.rotary.out).bytes / epilogue_rate;
}

double op_seconds(const LogitsLoss& op) {
    return product_seconds(work_of(op), op.x) + moving(op.dlogits).bytes / epilogue_rate + 2 * launch_seconds;
}

// Attention's masked tiles and its prologue cost about as much as 700 more keys would.
double attention_seconds(const Work& work, const Attention& op) {
    return work.flops / attention_flops * (1 + 700 / double(op.length));
}
double op_seconds(const Attention& op) { return attention_seconds(work_of(op), op); }
double op_seconds(const AttentionBackward& op) { return 1.2 * attention_seconds(work_of(op), op.forward); }
double op_seconds(const ProjectedAttentionBackward& op) {
    return op_seconds(op.projection) + launch_seconds + op_seconds(op.attention);
}

template <class Other>
double op_seconds(const Other& op) {
    return work_of(op).flops / matmul_flops + work_of(op).bytes / memory_rate;
}

double time_of(const Event& event) { return event ? *static_cast<const double*>(event.get()) : 0; }

}  // namespace

Simulation::Simulation(const SimulatedRank& rank)
    : IdleBackend(rank.device),
      host_(DeviceInfo{}),
      rank_(rank.rank),
      ranks_(rank.ranks),
      slowness_(rank.device.peak_flops > 0 ? rated_flops / rank.device.peak_flops : 1) {}

void Simulation::Host::run(const Op& op, Stream /*stream*/) {
    seconds += std::visit([](const auto& kind) { return work_of(kind).bytes; }, op) / host_rate;
}

void Simulation::occupy(Stream stream, double seconds) {
    host_.seconds += launch_seconds;
    streams_[int(stream)] = std::max(streams_[int(stream)], host_.seconds) + seconds;
}

void Simulation::run(const Op& op, Stream stream) {
    occupy(stream,
           launch_seconds + slowness_ * std::visit([](const auto& kind) { return op_seconds(kind); }, op));
}

void Simulation::copy(Tensor to, Tensor /*from*/, Stream stream) {
    occupy(stream, double(to.bytes()) / (stream == Stream::compute ? memory_rate : bus_rate));
}

Event Simulation::record(Stream stream) { return std::make_shared<double>(streams_[int(stream)]); }

void Simulation::wait(Stream stream, const Event& event) {
    streams_[int(stream)] = std::max(streams_[int(stream)], time_of(event));
}

void Simulation::finish(const Event& event) { host_.seconds = std::max(host_.seconds, time_of(event)); }

void Simulation::reduce_scatter(Tensor whole) {
    if (ranks_ > 1) occupy(Stream::collective, double(whole.bytes()) * (ranks_ - 1) / ranks_ / link_rate);
}
