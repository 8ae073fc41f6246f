// AdamW and Muon on this rank's shares, wherever their state lives, and the all-gather of the new weights.
//
// Stages are updated in the order of the forward pass. With offload that is slow, so each one is left until
// the next pass asks for it: the host then updates one stage while the device runs the one before.
#pragma once

#include "gpt/train/gradients.h"

struct UpdateSettings {
    AdamWSettings adamw;  // its rate and weight decay are also Muon's
    float momentum = 0;   // Muon's

    // As multiples of the rate of the blocks' matrices. A tied embedding counts as the head.
    float embedding_rate = 1, head_rate = 1, vector_rate = 1, residual_rate = 1;
};

class Optimizer {
public:
    Optimizer(Machine machine, Arena& arena, const Layout& layout, const Gradients& gradients,
              const ParameterTable& table);

    // Sets the weights, and the state in the order of `state_names`. An absent function stands for zeros.
    void load(const StateValues& state, int64_t updates);

    // Writes the weights from their masters, as an update does, and waits. It spoils the gradients.
    void rewrite_weights();

    // Collects one kind of state from all ranks into `flat`, which is empty on those that do not want it.
    void collect(size_t kind, std::span<float> flat);

    // The same without a copy, until the next step. Only for a lone rank that offloads.
    FlatValues state_in_place(size_t kind);

    // Starts an update, and returns the gradient's norm as soon as the compute stream has it. If that is not
    // finite nothing changes.
    float step(const UpdateSettings& settings, float clip, Tensor squared_norm);

    // Puts the compute stream behind the update of this stage, and of all that the forward pass runs earlier.
    void await(int stage);

    int64_t updates() const { return updates_; }

private:
    // Room on the device for one streamed piece.
    struct Berth {
        Tensor gradients;
        State state;
        Event vacant;
    };

    void issue_through(int stage);
    void update_matrices();
    void stream_through_device(const Piece& piece);
    void update_on_host(const Piece& piece);
    void adamw(Backend& backend, Stream stream, const Piece& piece, Tensor gradients, const State& state,
               Tensor weights) const;
    void muon(Arena& scratch, const std::vector<MuonMatrix>& matrices) const;

    Machine machine_;
    Arena& arena_;
    const Layout& layout_;
    const Gradients& gradients_;
    std::vector<Stage> stages_;
    bool offloaded_, muon_, tied_;

    Arena pinned_;
    Tensor squared_norm_, host_squared_norm_;  // copies that last until the update is done
    std::vector<Berth> berths_;
    size_t turn_ = 0;
    Arena berth_scratch_;  // Muon's. A streamed update runs inside a pass, which is using the arena.

    UpdateSettings settings_{};  // these three describe the update under way
    float clip_ = 0;
    int64_t earlier_updates_ = 0;

    int64_t updates_ = 0;
    int waiting_ = 0;             // the stages below this one have yet to be issued
    std::vector<Event> updated_;  // by stage
};
