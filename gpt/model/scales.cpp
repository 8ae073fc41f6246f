#include "gpt/model/scales.h"

#include "kernels/rescale.h"

static Type type_at(int64_t index) { return fp8_type(Role(index % role_count)); }

static void check_fp8_shape(const Config& config) {
    for (const auto& [name, size] : {std::pair{"width", config.width},
                                     {"MLP width", config.hidden},
                                     {"query width", config.query_width()},
                                     {"key width", config.kv_width()}})
        require(size % 16 == 0, "FP8 needs widths that 16 divides, and this model's ", name, " is ", size,
                ": pass --precision bf16");
}

Scales::Scales(Device device, const Config& config, int rank, int ranks)
    : layers_(config.layers), rank_(rank) {
    check_fp8_shape(config);
    const int64_t count = sublayer_count(config) * role_count;
    table_ = device.arena.take(Type::f32, ranks, 2 * count);
    types_ = device.arena.take(Type::i32, 1, count);
    peaks_ = device.arena.take(Type::f32, 1, count);
    misfit_ = device.arena.take(Type::i32, 1, 1);
    load(device.backend, std::vector<float>(count));
}

Scales Scales::without(std::vector<int64_t> sublayers) const {
    Scales rest = *this;
    rest.left_out_ = std::move(sublayers);
    return rest;
}

Scaling* Scales::of(int64_t sublayer) const {
    return table_ && !std::ranges::contains(left_out_, sublayer) ? any() + sublayer * role_count : nullptr;
}

bool Scales::settle(Device device, const std::function<void()>& pass) const {
    const Arena::Scope scope(device.arena);
    const Tensor no_norm = device.arena.take(Type::f32, 1, 1);
    for (int attempt = 0; attempt < most_attempts; ++attempt) {
        pass();
        if (!table_) return true;
        int32_t misfit = 0;
        device.run(Zero{no_norm});
        device.run(rescale(no_norm));
        device.backend.copy({&misfit, Type::i32, 1, 1}, misfit_);
        device.backend.finish(device.backend.record());
        if (!misfit) return true;
    }
    return false;
}

Fp8State Scales::state(Backend& backend) const {
    std::vector<float> peaks(count());
    backend.copy({peaks.data(), Type::f32, 1, count()}, peaks_);
    backend.finish(backend.record());
    return {left_out_, peaks};
}

void Scales::load(Backend& backend, std::vector<float> peaks) const {
    std::vector<int32_t> types(count());
    std::vector<Scaling> table(table_.rows * count());
    for (int64_t i = 0; i < count(); ++i) types[i] = int32_t(type_at(i));
    for (int64_t i = 0; i < std::ssize(table); ++i) table[i] = {scale_for(peaks[i % count()], type_at(i)), 0};
    backend.copy(table_, {table.data(), Type::f32, table_.rows, table_.cols});
    backend.copy(types_, {types.data(), Type::i32, 1, count()});
    backend.copy(peaks_, {peaks.data(), Type::f32, 1, count()});
    backend.finish(backend.record());
}
