// How FP8 scales follow their tensors: the Rescale op's arithmetic, for both back ends.
#pragma once

#include "kernels/ops.h"

// Where a scale puts a tensor's peak in its type's range.
struct Fit {
    float most;      // the type's largest value
    float headroom;  // a tensor may grow this much past its peak, at least, before it saturates
    float slack;     // or shrink this much, before too many of its elements underflow
};

HOST_DEVICE Fit fit_of(Type type) {
    return type == Type::e4m3 ? Fit{E4M3::most, 4, 32} : Fit{E5M2::most, 16, 1024};
}

// The largest power of two that leaves the headroom, within bounds that keep a product of two scales finite.
HOST_DEVICE float scale_for(float peak, Type type) {
    if (peak == 0) return 1;
    const Fit fit = fit_of(type);
    const float exact = fminf(fmaxf(fit.most / fit.headroom / peak, 0x1p-60f), 0x1p60f);
    return std::bit_cast<float>(std::bit_cast<uint32_t>(exact) & 0x7f800000);
}

struct Rescaler {
    Scaling* scalings;
    const int32_t* types;
    float* peaks;
    int64_t ranks, count;

    explicit Rescaler(const Rescale& op)
        : scalings(static_cast<Scaling*>(op.scalings.data)),
          types(op.types.as<int32_t>()),
          peaks(op.peaks.as<float>()),
          ranks(op.scalings.rows),
          count(op.peaks.cols) {}

    // Moves one tensor on to its next scale, and says whether it did not fit the last.
    HOST_DEVICE bool advance(int64_t i, bool finite_step) const {
        constexpr float fading = 0.97f;  // of a peak, each step
        const auto type = Type(types[i]);
        const Fit fit = fit_of(type);
        const float scale = scalings[i].scale;
        float largest = 0;
        for (int64_t rank = 0; rank < ranks; ++rank)
            largest = fmaxf(largest, scalings[rank * count + i].largest);

        bool misfit = false;
        if (finite_step && largest > 0) {  // zeros fit any scale
            misfit =
                largest * scale > fit.most || largest * scale * fit.slack < fit.most / (2 * fit.headroom);
            peaks[i] = misfit ? largest : fmaxf(largest, fading * peaks[i]);
        }
        const float next = scale_for(peaks[i], type);
        for (int64_t rank = 0; rank < ranks; ++rank) scalings[rank * count + i] = {next, 0};
        return misfit && next != scale;
    }
};
