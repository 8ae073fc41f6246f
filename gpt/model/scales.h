// The scales of every FP8 tensor in a training pass, in one table on the device. See docs/fp8.md.
#pragma once

#include <vector>

#include "gpt/model/config.h"
#include "gpt/model/device.h"

// The parts of a model that each multiply in FP8 or not, in order: every block's attention and MLP, then the
// head.
inline int64_t sublayer_count(const Config& config) { return 2 * config.layers + 1; }

// What an FP8 run needs to go on exactly as it would have.
struct Fp8State {
    std::vector<int64_t> bf16_sublayers;
    std::vector<float> peaks;  // as in Rescale; the scales follow from them
};

class Scales {
public:
    // A tensor that saturates or underflows hides the true size of those computed from it, so scales can take
    // a few attempts to settle.
    static constexpr int most_attempts = 10;

    Scales() = default;  // none: every layer runs in the compute type

    // Refuses a shape that FP8 matmuls cannot take.
    Scales(Device device, const Config& config, int rank = 0, int ranks = 1);

    // The same table, with none for these sublayers.
    Scales without(std::vector<int64_t> sublayers) const;

    explicit operator bool() const { return bool(table_); }

    // A layer's scalings, by Role, or null.
    Scaling* attention(int64_t layer) const { return of(2 * layer); }
    Scaling* mlp(int64_t layer) const { return of(2 * layer + 1); }
    Scaling* head() const { return of(2 * layers_); }
    Scaling* any() const { return static_cast<Scaling*>(table_.row_range(rank_, 1).data); }

    // A row for each rank, which that rank's passes write. Gather them before `rescale`.
    Tensor table() const { return table_; }
    Rescale rescale(Tensor squared_norm) const { return {table_, types_, peaks_, squared_norm, misfit_}; }

    // Repeats a pass on one rank until it fits its scales, and says whether it came to. Waits for the device.
    bool settle(Device device, const std::function<void()>& pass) const;

    // Both wait for the device.
    Fp8State state(Backend& backend) const;
    void load(Backend& backend, std::vector<float> peaks) const;

    int64_t count() const { return peaks_.cols; }

private:
    Scaling* of(int64_t sublayer) const;

    int64_t layers_ = 0;
    int rank_ = 0;
    std::vector<int64_t> left_out_;
    Tensor table_, types_, peaks_, misfit_;  // as in Rescale
};
