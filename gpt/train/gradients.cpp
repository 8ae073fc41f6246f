#include "gpt/train/gradients.h"

Gradients::Gradients(Machine machine, const Layout& layout, const Plan& plan, Tensor squared_norm)
    : machine_(machine),
      layout_(layout),
      ring_(plan.ring > 0),
      squared_norm_(squared_norm),
      downloaded_(layout.stages()),
      vacant_(layout.stages() + plan.ring) {}

Tensor Gradients::open(int stage) {
    Backend& device = machine_.device;
    const Tensor gradients = layout_.gradients[stage];
    if (!ring_ && !first_pass_) return gradients;
    if (ring_) measure();

    // The ring cannot hold the sum of the earlier micro-batches, so the host does. It comes back as the value
    // that backward adds to, ahead of time on the upload stream, and so the host never has to add.
    const Stream stream = first_pass_ ? Stream::compute : Stream::upload;
    for (const Event& event : vacant_[layout_.place[stage]]) device.wait(stream, event);
    device.run(Zero{gradients}, stream);
    if (!first_pass_) {
        device.wait(stream, downloaded_[stage]);
        for (const Piece& piece : layout_.pieces[stage])
            if (counts(piece)) device.copy(piece.share_of(piece.gradients), piece.host_gradients, stream);
        machine_.order(stream, Stream::compute);
    }
    return gradients;
}

void Gradients::finish(int stage) {
    if (!ring_ && !last_pass_) return;
    if (layout_.one_stream) return unmeasured_.push_back({stage, {}});
    Backend& device = machine_.device;
    machine_.order(Stream::compute, Stream::collective);
    for (const Piece& piece : layout_.pieces[stage]) {
        piece.reduce(machine_.collectives, piece.gradients);
        if (!piece.share.size || (piece.stays && last_pass_)) continue;
        machine_.order(Stream::collective, Stream::download);
        device.copy(piece.host_gradients, piece.share_of(piece.gradients), Stream::download);
    }
    const Event reduced = device.record(Stream::collective);
    downloaded_[stage] = device.record(Stream::download);
    vacant_[layout_.place[stage]] = {reduced, downloaded_[stage]};
    if (last_pass_) unmeasured_.push_back({stage, reduced});
}

// Neighbouring shares are joined, so a lone rank has one range.
std::vector<Range> Gradients::counted_ranges(int stage) const {
    std::vector<Range> ranges;
    for (const Piece& piece : layout_.pieces[stage]) {
        if (!counts(piece)) continue;
        if (!ranges.empty() && ranges.back().begin + ranges.back().size == piece.share.begin)
            ranges.back().size += piece.share.size;
        else
            ranges.push_back(piece.share);
    }
    return ranges;
}

void Gradients::measure() {
    Backend& device = machine_.device;
    for (const auto& [stage, reduced] : unmeasured_) {
        device.wait(Stream::compute, reduced);
        const int64_t begin = layout_.pieces[stage][0].whole.begin;
        for (const Range& range : counted_ranges(stage))
            device.run(Sum{layout_.gradients[stage].col_range(range.begin - begin, range.size), true,
                           squared_norm_});
        if (ring_) vacant_[layout_.place[stage]][0] = device.record();
    }
    unmeasured_.clear();
}
