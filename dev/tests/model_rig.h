// The plainest trainer there can be, and what else tests of the model share.
#pragma once

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "gpt/model/model.h"

// A back end and a compute type.
struct Platform {
    const char* name;
    Type type;
    std::optional<CudaPath> cuda;
    bool fp8 = false;

    bool present() const { return !cuda || (cuda_device_count() > 0 && (!fp8 || describe_cuda().has_fp8)); }
    std::unique_ptr<Backend> open() const { return cuda ? open_cuda(0, *cuda) : open_cpu(); }
    friend std::ostream& operator<<(std::ostream& out, const Platform& platform) {
        return out << platform.name;
    }
};

constexpr std::array<Platform, 4> all_platforms = {{{"cpu", Type::f32},
                                                    {"cpu_bf16", Type::bf16},
                                                    {"cuda", Type::bf16, CudaPath::fastest},
                                                    {"cuda_portable", Type::bf16, CudaPath::portable}}};

constexpr std::array<Platform, 3> fp8_platforms = {
    {{"cpu_fp8", Type::bf16, {}, true},
     {"cuda_fp8", Type::bf16, CudaPath::fastest, true},
     {"cuda_portable_fp8", Type::bf16, CudaPath::portable, true}}};

// For tests that run on every platform. Instantiate with ON_EVERY_PLATFORM.
class PlatformTest : public testing::TestWithParam<Platform> {
protected:
    void SetUp() override {
        if (!GetParam().present()) GTEST_SKIP() << "no GPU";
        backend = GetParam().open();
    }

    const Type type = GetParam().type;
    std::unique_ptr<Backend> backend;
};

#define ON_EVERY_PLATFORM(Suite) \
    INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(all_platforms), testing::PrintToStringParamName())

// Shows each op to `tap`, which may change it, before another back end runs it.
class TappedBackend : public Backend {
public:
    TappedBackend(Backend& inner, std::function<void(Op&)> tap) : inner_(inner), tap_(std::move(tap)) {}

    void run(const Op& op, Stream stream) override {
        Op tapped = op;
        tap_(tapped);
        inner_.run(tapped, stream);
    }
    DeviceInfo info() const override { return inner_.info(); }
    Allocation allocate(int64_t bytes, Memory where) override { return inner_.allocate(bytes, where); }
    void copy(Tensor to, Tensor from, Stream stream) override { inner_.copy(to, from, stream); }
    Event record(Stream stream) override { return inner_.record(stream); }
    void wait(Stream stream, const Event& event) override { inner_.wait(stream, event); }
    void finish(const Event& event) override { inner_.finish(event); }
    double seconds_between(const Event& earlier, const Event& later) override {
        return inner_.seconds_between(earlier, later);
    }

private:
    Backend& inner_;
    std::function<void(Op&)> tap_;
};

inline std::vector<float> read(Backend& backend, Tensor tensor) {
    std::vector<float> values(tensor.size());
    backend.copy({values.data(), Type::f32, tensor.rows, tensor.cols}, tensor);
    backend.finish_all();
    return values;
}

// A model with all its gradients and AdamW's state, on one device.
struct Rig : StageOwner {
    Backend& backend;
    ParameterTable table;
    Arena arena{backend, 24 * table.size() + (256 << 20)};
    Tensor weights, gradients = zeros(table.size());
    Tensor master = zeros(table.size()), mean = zeros(table.size()), variance = zeros(table.size());
    Tensor total = zeros(1);
    int64_t updates = 0;
    Model model;
    Scales scales;

    Rig(Backend& backend, Type type, const Config& config, const FlatValues& values, Tiling tiling = {})
        : backend(backend),
          table(config),
          weights(arena.take(type, 1, table.size())),
          model(backend, arena, config, weights, config.context, tiling) {
        upload_values(backend, values, weights);
        upload_values(backend, values, master);
    }

    void use_fp8() { scales = Scales(model.device(), model.config()); }

    // Repeats a pass until it fits its FP8 scales.
    void fit(const std::function<void()>& pass) {
        require(scales.settle(model.device(), pass), "the FP8 scales did not settle");
    }

    std::vector<float> token_losses(const Batch& batch) {
        std::vector<float> losses;
        fit([&] { losses = model.token_losses(batch, scales); });
        return losses;
    }

    // One step's micro-batches.
    float mean_loss_and_gradients(const std::vector<Batch>& batches) {
        int64_t count = 0;
        for (const Batch& batch : batches)
            count += std::ssize(batch.targets) - std::ranges::count(batch.targets, masked_target);
        const float scale = 1 / float(std::max<int64_t>(count, 1));
        fit([&] {
            const Arena::Scope scope(arena);
            RoundedWeights rounded = model.take_rounded_weights(scales);
            backend.run(Zero{gradients});
            backend.run(Zero{total});
            for (const Batch& batch : batches) model.train(batch, scale, total, *this, scales, &rounded);
            if (scales) backend.run(CopyRows{master, weights});
        });
        return scale * read(total)[0];
    }

    void update(AdamWSettings settings, float clip) {
        backend.run(Zero{total});
        backend.run(Sum{gradients, true, total});
        const auto update_range = [&](int64_t begin, int64_t end, AdamWSettings settings) {
            const auto part = [&](Tensor whole) { return whole.col_range(begin, end - begin); };
            if (begin < end)
                backend.run(AdamW{settings, updates, total, clip, part(gradients), part(master), part(mean),
                                  part(variance), part(weights)});
        };
        AdamWSettings without_decay = settings;
        without_decay.weight_decay = 0;
        for (const Stage& stage : table.stages) {
            update_range(stage.begin, stage.decay_end, settings);
            update_range(stage.decay_end, stage.end, without_decay);
        }
        ++updates;
    }

    Tensor zeros(int64_t count, Type type = Type::f32) {
        const Tensor tensor = arena.take(type, 1, count);
        backend.run(Zero{tensor});
        return tensor;
    }

    std::vector<float> read(Tensor tensor) const { return ::read(backend, tensor); }

    void await_weights(int) override {}
    Tensor open_gradients(int stage) override {
        return gradients.col_range(table.stages[stage].begin, table.stages[stage].size());
    }
    void finish_gradients(int) override {}
};

inline Batch make_batch(const std::vector<int32_t>& inputs, const std::vector<int32_t>& targets,
                        int64_t length) {
    Batch batch{std::ssize(inputs) / length, length, inputs, targets};
    for (int64_t i = 0; i < std::ssize(inputs); ++i) batch.positions.push_back(int32_t(i % length));
    return batch;
}

// Random inputs, and targets of which none is masked.
inline Batch random_batch(const Config& config, int64_t rows, int64_t length, unsigned seed = 0) {
    std::mt19937 random(seed);
    std::vector<int32_t> inputs(rows * length), targets(rows * length);
    for (auto* tokens : {&inputs, &targets})
        for (int32_t& token : *tokens) token = int32_t(random() % config.vocab);
    return make_batch(inputs, targets, length);
}

// Between them, these two make every choice that a block offers.
inline Config small_gpt2() {
    return {.family = Family::gpt2,
            .vocab = 37,
            .context = 320,
            .layers = 2,
            .width = 64,
            .hidden = 96,
            .heads = 1,
            .qkv_bias = true,
            .out_bias = true,
            .mlp_bias = true,
            .init_deviation = 0.1f};
}

inline Config small_qwen3() {
    return {.family = Family::qwen3,
            .vocab = 37,
            .context = 320,
            .layers = 2,
            .width = 64,
            .hidden = 96,
            .heads = 4,
            .kv_heads = 2,
            .head_size = 32,
            .tied = false,
            .init_deviation = 0.1f};
}

inline FlatValues seeded_values(const Config& config) { return random_values(ParameterTable(config), 1); }

inline std::vector<float> all_values(const ParameterTable& table, const FlatValues& values) {
    std::vector<float> all(table.size());
    values(0, all);
    return all;
}

// Zero only if they are equal, and infinite if the sizes differ or a NaN is found.
inline double relative_error(std::span<const float> found, std::span<const float> expected) {
    if (found.size() != expected.size()) return INFINITY;
    double difference = 0, size = 0;
    for (size_t i = 0; i < found.size(); ++i) {
        difference += std::pow(double(found[i]) - expected[i], 2);
        size += std::pow(double(expected[i]), 2);
    }
    return std::isnan(difference) ? INFINITY : difference == 0 ? 0 : std::sqrt(difference / size);
}
