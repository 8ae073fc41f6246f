// A step's gradients, from backward to the optimizer. As soon as a stage is finished its buckets are reduced
// over the ranks and, with offload, downloaded, while backward goes on with the next.
#pragma once

#include "gpt/train/layout.h"

class Gradients {
public:
    // Adds the squared norm of this rank's shares to `squared_norm`.
    Gradients(Machine machine, const Layout& layout, const Plan& plan, Tensor squared_norm);

    void begin_pass(bool first, bool last) { first_pass_ = first, last_pass_ = last; }
    Tensor open(int stage);
    void finish(int stage);

    // Puts the compute stream behind every reduction so far, and brings the squared norm up to date.
    void measure();

    const Event& downloaded(int stage) const { return downloaded_[stage]; }

private:
    bool counts(const Piece& piece) const {
        return piece.replicated() ? machine_.collectives.rank() == 0 : piece.share.size > 0;
    }
    std::vector<Range> counted_ranges(int stage) const;

    Machine machine_;
    const Layout& layout_;
    bool ring_;
    Tensor squared_norm_;
    bool first_pass_ = true, last_pass_ = true;

    struct Finished {
        int stage;
        Event reduced;
    };
    std::vector<Finished> unmeasured_;
    std::vector<Event> downloaded_;             // by stage
    std::vector<std::array<Event, 2>> vacant_;  // by place: when its last stage was measured and downloaded
};
