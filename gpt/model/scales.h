// The scales of every FP8 tensor in a training pass, in one table on the device. See docs/fp8.md.
#pragma once

#include <vector>

#include "gpt/model/config.h"
#include "gpt/model/device.h"

class Scales {
public:
    Scales() = default;  // none: every layer runs in the compute type
    Scales(Device device, const Config& config, int rank = 0, int ranks = 1);

    explicit operator bool() const { return bool(table_); }

    // A layer's scalings, by Role, or null.
    Scaling* attention(int64_t layer) const { return of(2 * layer); }
    Scaling* mlp(int64_t layer) const { return of(2 * layer + 1); }
    Scaling* head() const { return of(2 * layers_); }
    Scaling* any() const { return of(0); }

    // A row for each rank, which that rank's passes write. Gather them before `rescale`.
    Tensor table() const { return table_; }
    Rescale rescale(Tensor squared_norm) const { return {table_, types_, peaks_, squared_norm, misfit_}; }

    // The scales follow from the peaks, so these are all that a checkpoint needs. Both wait for the device.
    std::vector<float> peaks(Backend& backend) const;
    void load(Backend& backend, std::vector<float> peaks) const;

    int64_t count() const { return peaks_.cols; }

private:
    Scaling* of(int64_t sublayer) const {
        return table_ ? static_cast<Scaling*>(table_.row_range(rank_, 1).data) + sublayer * role_count
                      : nullptr;
    }

    int64_t layers_ = 0;
    int rank_ = 0;
    Tensor table_, types_, peaks_, misfit_;  // as in Rescale
};
