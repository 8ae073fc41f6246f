#include "gpt/train/optimizer.h"

#include <ranges>
#include <utility>

#include "gpt/model/idle_backend.h"
#include "gpt/train/muon.h"

namespace {

MuonMatrix matrix_of(const Piece& piece, Tensor gradients, const State& state, float residual_rate) {
    const auto shaped = [&, rows = piece.matrix.rows, cols = piece.matrix.cols](Tensor flat) {
        return flat.col_range(0, rows * cols).reshaped(rows, cols);
    };
    return {shaped(gradients), shaped(state[0]), shaped(state[1]), shaped(piece.weights),
            piece.matrix.residual ? residual_rate : 1};
}

// What Muon takes to update any one matrix alone.
int64_t muon_scratch_bytes(const Layout& layout) {
    IdleBackend idle({});
    Arena counting;
    for (const Piece& piece : layout.pieces | std::views::join)
        if (piece.is_matrix() && piece.share.size)
            MuonUpdate{}.apply(idle, counting, {matrix_of(piece, piece.gradients, piece.state, 1)});
    return counting.peak();
}

}  // namespace

Optimizer::Optimizer(Machine machine, Arena& arena, const Layout& layout, const Gradients& gradients,
                     const ParameterTable& table)
    : machine_(machine),
      arena_(arena),
      layout_(layout),
      gradients_(gradients),
      stages_(table.stages),
      offloaded_(layout.pieces[0][0].site != Site::device),
      muon_(layout.pieces[1][0].is_matrix()),
      tied_(table.stages[0].decay_end == 0),
      pinned_(machine.device, 256, Memory::pinned),
      squared_norm_(arena.take(Type::f32, 1, 1)),
      host_squared_norm_(pinned_.take(Type::f32, 1, 1)),
      updated_(layout.stages()) {
    std::array<int64_t, state_names.size()> largest{};  // by kind, since Muon's matrices lack one
    for (const Piece& piece : layout.pieces | std::views::join)
        for (auto [most, values] : std::views::zip(largest, piece.state))
            if (piece.site == Site::streamed) most = std::max(most, values.size());
    // One piece comes up while another goes down, and a third evens out their pace.
    berths_.resize(largest[0] ? 3 : 0);
    for (Berth& berth : berths_) {
        berth.gradients = arena.take(Type::f32, 1, largest[0]);
        for (auto [values, most] : std::views::zip(berth.state, largest))
            values = arena.take(Type::f32, 1, most);
    }
    if (offloaded_) berth_scratch_ = arena.split_off(muon_scratch_bytes(layout));
}

float Optimizer::step(const UpdateSettings& settings, float clip, Tensor squared_norm) {
    Backend& device = machine_.device;
    settings_ = settings, clip_ = clip, earlier_updates_ = updates_;
    device.copy(squared_norm_, squared_norm);
    device.copy(host_squared_norm_, squared_norm);
    const Event measured = device.record();

    // Without offload the whole update is queued first, and keeps the device busy while the host turns round.
    waiting_ = layout_.stages();
    if (!offloaded_) update_matrices(), issue_through(0);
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

void Optimizer::update_matrices() {
    std::vector<MuonMatrix> matrices;
    for (const Piece& piece : layout_.pieces | std::views::join)
        if (piece.is_matrix() && piece.share.size)
            matrices.push_back(matrix_of(piece, piece.gradients, piece.state, settings_.residual_rate));
    muon(arena_, matrices);
}

void Optimizer::issue_through(int stage) {
    Backend& device = machine_.device;
    while (waiting_ > stage) {
        const std::vector<Piece>& pieces = layout_.pieces[--waiting_];
        for (const Piece& piece : pieces) {
            if (piece.site == Site::streamed && piece.share.size) stream_through_device(piece);
            if (piece.site == Site::device && !piece.is_matrix())
                adamw(device, Stream::compute, piece, piece.share_of(piece.gradients), piece.state,
                      piece.share_of(piece.weights));
        }
        // These hold this thread up, so they come after the bus has been given its work.
        for (const Piece& piece : pieces)
            if (piece.site == Site::host) update_on_host(piece);

        if (layout_.one_stream) continue;
        if (offloaded_) machine_.order(Stream::upload, Stream::collective);
        if (!offloaded_ || pieces[0].is_matrix()) machine_.order(Stream::compute, Stream::collective);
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
    for (size_t kind = 0; kind < state.size() && piece.state[kind]; ++kind) {
        state[kind] = berth.state[kind].col_range(0, piece.share.size);
        device.copy(state[kind], piece.state[kind], Stream::upload);
    }
    if (piece.is_matrix()) {
        machine_.order(Stream::upload, Stream::compute);
        muon(berth_scratch_, {matrix_of(piece, gradients, state, settings_.residual_rate)});
    } else {
        adamw(device, Stream::upload, piece, gradients, state, piece.share_of(piece.weights));
    }

    machine_.order(piece.is_matrix() ? Stream::compute : Stream::upload, Stream::download);
    for (size_t kind = 0; kind < state.size() && state[kind]; ++kind)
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
    const bool embedding = piece.stage == layout_.stages() - 1,
               head = piece.stage == 0 || (embedding && tied_);
    const auto update = [&](int64_t first, int64_t count, float rate, bool decays) {
        if (!count) return;
        const auto part = [&](Tensor values) { return values.col_range(first, count); };
        AdamWSettings settings = settings_.adamw;
        settings.lr *= rate;
        if (!decays) settings.weight_decay = 0;
        backend.run(AdamW{settings, earlier_updates_, squared_norm, clip_, part(gradients), part(state[0]),
                          part(state[1]), part(state[2]), part(weights)},
                    stream);
    };
    const float matrix_rate = head ? settings_.head_rate : embedding ? settings_.embedding_rate : 1;
    const int64_t in_matrices =
        std::clamp<int64_t>(stages_[piece.stage].decay_end - piece.share.begin, 0, piece.share.size);
    update(0, in_matrices, matrix_rate, !muon_);
    update(in_matrices, piece.share.size - in_matrices, settings_.vector_rate, false);
}

void Optimizer::muon(Arena& scratch, const std::vector<MuonMatrix>& matrices) const {
    MuonUpdate{settings_.adamw.lr, settings_.momentum, settings_.adamw.weight_decay, squared_norm_, clip_}
        .apply(machine_.device, scratch, matrices);
}

// Between steps the gradients' memory is free, so `rewrite_weights` and `collect` use it as scratch.

void Optimizer::load(const StateValues& state, int64_t updates) {
    Backend& device = machine_.device;
    std::vector<float> buffer;
    for (const Piece& piece : layout_.pieces | std::views::join) {
        for (size_t kind = 0; kind < state.size() && piece.state[kind]; ++kind) {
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
    }
    machine_.host.finish_all();
    updates_ = updates;
    rewrite_weights();
}

void Optimizer::rewrite_weights() {
    Backend& device = machine_.device;
    device.finish_all();
    for (const Piece& piece : layout_.pieces | std::views::join) {
        const Tensor master = piece.share_of(piece.gradients);
        if (piece.share.size) {
            device.copy(master, piece.state[0]);
            device.run(CopyRows{master, piece.share_of(piece.weights)});
        }
        machine_.order(Stream::compute, Stream::collective);
        piece.gather(machine_.collectives, piece.weights);
    }
    device.finish_all();
}

void Optimizer::collect(size_t kind, std::span<float> flat) {
    Backend& device = machine_.device;
    issue_through(0);
    device.finish_all();
    for (const Piece& piece : layout_.pieces | std::views::join) {
        if (piece.is_matrix() && kind >= muon_state_kinds) continue;
        const bool all_here = piece.replicated() || machine_.collectives.size() == 1;
        if (!all_here && piece.share.size)
            device.copy(piece.share_of(piece.gradients), piece.state[kind], Stream::collective);
        piece.gather(machine_.collectives, piece.gradients);
        if (flat.empty()) continue;
        device.copy({&flat[piece.whole.begin], Type::f32, 1, piece.whole.size},
                    all_here ? piece.state[kind] : piece.gradients, Stream::collective);
    }
    device.finish_all();
}

FlatValues Optimizer::state_in_place(size_t kind) {
    issue_through(0);
    machine_.device.finish_all();
    return [this, kind](int64_t first, std::span<float> values) {
        for (const Piece& piece : layout_.pieces | std::views::join) {
            const auto [begin, size] = piece.share;
            const int64_t from = std::max(first, begin),
                          to = std::min(first + std::ssize(values), begin + size);
            if (from < to && piece.state[kind])
                std::copy_n(piece.state[kind].as<float>() + (from - begin), to - from, &values[from - first]);
        }
    };
}
