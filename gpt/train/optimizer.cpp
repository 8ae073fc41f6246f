#include "gpt/train/optimizer.h"

#include <ranges>
#include <utility>

Optimizer::Optimizer(Machine machine, Arena& arena, const Layout& layout, const Gradients& gradients,
                     const ParameterTable& table)
    : machine_(machine),
      layout_(layout),
      gradients_(gradients),
      stages_(table.stages),
      offloaded_(layout.pieces[0][0].site != Site::device),
      pinned_(machine.device, 256, Memory::pinned),
      squared_norm_(arena.take(Type::f32, 1, 1)),
      host_squared_norm_(pinned_.take(Type::f32, 1, 1)),
      updated_(layout.stages()) {
    int64_t largest = 0;
    for (const Piece& piece : layout.pieces | std::views::join)
        if (piece.site == Site::streamed) largest = std::max(largest, piece.share.size);
    // One piece comes up while another goes down, and a third evens out their pace.
    berths_.resize(largest ? 3 : 0);
    for (Berth& berth : berths_) {
        berth.gradients = arena.take(Type::f32, 1, largest);
        for (Tensor& values : berth.state) values = arena.take(Type::f32, 1, largest);
    }
}

float Optimizer::step(const AdamWSettings& settings, float clip, Tensor squared_norm) {
    Backend& device = machine_.device;
    current_ = {.settings = settings, .updates = updates_, .clip = clip};
    device.copy(squared_norm_, squared_norm);
    device.copy(host_squared_norm_, squared_norm);
    const Event measured = device.record();

    // Without offload the whole update is queued first, and keeps the device busy while the host turns round.
    waiting_ = layout_.stages();
    if (!offloaded_) issue_through(0);
    device.finish(measured);

    const float norm = std::sqrt(*host_squared_norm_.as<float>());
    if (std::isfinite(norm))
        ++updates_;
    else
        waiting_ = 0;
    return norm;
}

void Optimizer::await(int stage) {
    issue_through(stage);
    machine_.device.wait(Stream::compute, std::exchange(updated_[stage], {}));
}

void Optimizer::issue_through(int stage) {
    Backend& device = machine_.device;
    while (waiting_ > stage) {
        const std::vector<Piece>& pieces = layout_.pieces[--waiting_];
        for (const Piece& piece : pieces) {
            if (piece.site == Site::streamed) stream_through_device(piece);
            if (piece.site == Site::device)
                adamw(device, Stream::compute, piece, piece.share_of(piece.gradients), piece.state,
                      piece.share_of(piece.weights));
        }
        // These hold this thread up, so they come after the bus has been given its work.
        for (const Piece& piece : pieces)
            if (piece.site == Site::host) update_on_host(piece);

        machine_.order(offloaded_ ? Stream::upload : Stream::compute, Stream::collective);
        for (const Piece& piece : pieces) piece.gather(machine_.collectives, piece.weights);
        updated_[waiting_] = device.record(Stream::collective);
    }
}

void Optimizer::stream_through_device(const Piece& piece) {
    Backend& device = machine_.device;
    Berth& berth = berths_[turn_++ % berths_.size()];
    device.wait(Stream::upload, berth.vacant);
    // Downloads keep their order, so this also waits for the state that the last update sent back.
    device.wait(Stream::upload, gradients_.downloaded(piece.stage));

    const Tensor gradients =
        piece.stays ? piece.share_of(piece.gradients) : berth.gradients.col_range(0, piece.share.size);
    if (!piece.stays) device.copy(gradients, piece.host_gradients, Stream::upload);
    State state;
    for (size_t kind = 0; kind < state.size(); ++kind) {
        state[kind] = berth.state[kind].col_range(0, piece.share.size);
        device.copy(state[kind], piece.state[kind], Stream::upload);
    }
    adamw(device, Stream::upload, piece, gradients, state, piece.share_of(piece.weights));

    machine_.order(Stream::upload, Stream::download);
    for (size_t kind = 0; kind < state.size(); ++kind)
        device.copy(piece.state[kind], state[kind], Stream::download);
    berth.vacant = device.record(Stream::download);
}

void Optimizer::update_on_host(const Piece& piece) {
    machine_.device.finish(gradients_.downloaded(piece.stage));
    adamw(machine_.host, Stream::compute, piece, piece.host_gradients, piece.state, piece.host_weights);
    machine_.host.finish(machine_.host.record());
    machine_.device.copy(piece.share_of(piece.weights), piece.host_weights, Stream::upload);
}

void Optimizer::adamw(Backend& backend, Stream stream, const Piece& piece, Tensor gradients,
                      const State& state, Tensor weights) const {
    const Tensor squared_norm = piece.site == Site::host ? host_squared_norm_ : squared_norm_;
    const auto update = [&](int64_t first, int64_t count, float weight_decay) {
        if (!count) return;
        const auto part = [&](Tensor values) { return values.col_range(first, count); };
        AdamWSettings settings = current_.settings;
        settings.weight_decay = weight_decay;
        backend.run(AdamW{settings, current_.updates, squared_norm, current_.clip, part(gradients),
                          part(state[0]), part(state[1]), part(state[2]), part(weights)},
                    stream);
    };
    const int64_t decaying =
        std::clamp<int64_t>(stages_[piece.stage].decay_end - piece.share.begin, 0, piece.share.size);
    update(0, decaying, current_.settings.weight_decay);
    update(decaying, piece.share.size - decaying, 0);
}

// Between steps the gradients' memory is free, so `load` and `collect` use it as scratch.

void Optimizer::load(const StateValues& state, int64_t updates) {
    Backend& device = machine_.device;
    std::vector<float> buffer;
    for (const Piece& piece : layout_.pieces | std::views::join) {
        for (size_t kind = 0; kind < state.size(); ++kind) {
            const Tensor values = piece.state[kind];
            if (!state[kind]) {
                (offloaded_ ? machine_.host : device).run(Zero{values});
            } else if (offloaded_) {
                state[kind](piece.share.begin, std::span(values.as<float>(), values.size()));
            } else {
                buffer.resize(values.size());
                state[kind](piece.share.begin, buffer);
                device.copy(values, {buffer.data(), Type::f32, 1, values.size()});
                device.finish(device.record());
            }
        }
        const Tensor master = piece.share_of(piece.gradients);
        device.copy(master, piece.state[0]);
        device.run(CopyRows{master, piece.share_of(piece.weights)});
        machine_.order(Stream::compute, Stream::collective);
        piece.gather(machine_.collectives, piece.weights);
    }
    machine_.host.finish_all();
    device.finish_all();
    updates_ = updates;
}

void Optimizer::collect(size_t kind, std::span<float> flat) {
    Backend& device = machine_.device;
    issue_through(0);
    device.finish_all();
    for (const Piece& piece : layout_.pieces | std::views::join) {
        if (piece.divided())
            device.copy(piece.share_of(piece.gradients), piece.state[kind], Stream::collective);
        piece.gather(machine_.collectives, piece.gradients);
        if (flat.empty()) continue;
        device.copy({&flat[piece.whole.begin], Type::f32, 1, piece.whole.size},
                    piece.divided() ? piece.gradients : piece.state[kind], Stream::collective);
    }
    device.finish_all();
}
