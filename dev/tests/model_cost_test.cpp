// What passes cost in memory and arithmetic on a GPU, from dry runs of the real code.
#include "dev/tests/model_rig.h"
#include "gpt/model/idle_backend.h"

namespace {

constexpr double gib = 1 << 30;

struct DryRun : StageOwner {
    IdleBackend idle{{.is_gpu = true}};
    double flops = 0, fp8_flops = 0;  // of matmuls
    int64_t copied = 0;               // elements, by CopyRows
    TappedBackend backend{idle, [this](Op& op) { count(op); }};
    Arena arena, elsewhere;
    Model model;

    explicit DryRun(const Config& config, Tiling tiling = {})
        : model(backend, arena, config, elsewhere.take(Type::bf16, 1, ParameterTable(config).size()), 1024,
                tiling) {}

    DryRun& train(const Batch& batch) {
        model.train(batch, 1, elsewhere.take(Type::f32, 1, 1), *this);
        return *this;
    }
    DryRun& train_in_fp8(const Batch& batch, int passes = 1) {
        const Scales scales(model.device(), model.config());
        RoundedWeights rounded = model.take_rounded_weights(scales);
        for (int pass = 0; pass < passes; ++pass)
            model.train(batch, 1, elsewhere.take(Type::f32, 1, 1), *this, scales, &rounded);
        return *this;
    }
    DryRun& evaluate(const Batch& batch) {
        model.evaluate(batch, elsewhere.take(Type::f32, 1, 1));
        return *this;
    }
    double peak_gib() const { return double(arena.peak()) / gib; }

    void count(const Op& op) {
        const auto multiply = [&](Tensor a, int64_t cols) {
            (is_fp8(a.type) ? fp8_flops : flops) += 2.0 * double(a.size() * cols);
        };
        if (auto* matmul = std::get_if<Matmul>(&op)) multiply(matmul->a.values, matmul->b.cols());
        if (auto* both = std::get_if<ProjectedAttentionBackward>(&op)) count(both->projection);
        if (auto* head = std::get_if<LogitsLoss>(&op)) multiply(head->x, head->weight.rows);
        if (auto* copy = std::get_if<CopyRows>(&op)) copied += copy->from.size();
    }

    void await_weights(int) override {}
    Tensor open_gradients(int stage) override {
        return elsewhere.take(Type::f32, 1, model.table().stages[stage].size());
    }
    void finish_gradients(int) override {}
};

class Cost : public testing::Test {
protected:
    const Config config = *find_preset("gpt2-124m");
    const Batch batch = random_batch(config, 64, 1024);
    const double rows = 65536;
    const double head_flops = 2 * rows * 768 * 50304;
    const double attention_flops = 12 * 2 * rows * 768 * 4 * 768,
                 up_flops = attention_flops;  // projections only
    const double forward_flops = attention_flops + 2 * up_flops + head_flops;
};

TEST_F(Cost, Gpt2TrainsWithin10GiB) {
    const double state = 18.0 * double(ParameterTable(config).size()) / gib;
    EXPECT_LT(state + DryRun(config).train(batch).peak_gib(), 9.7);
    EXPECT_LT(state + DryRun(config, {Recompute::block}).train(batch).peak_gib(), 4.5);
    EXPECT_LT(DryRun(config).evaluate(batch).peak_gib(), 0.6);
}

TEST_F(Cost, OnlyWhatEachModeNamesIsRecomputed) {
    EXPECT_EQ(DryRun(config).evaluate(batch).flops, forward_flops);
    EXPECT_EQ(DryRun(config, {Recompute::none}).train(batch).flops, 3 * forward_flops);
    EXPECT_EQ(DryRun(config, {Recompute::mlp}).train(batch).flops, 3 * forward_flops + up_flops);
    EXPECT_EQ(DryRun(config, {Recompute::block}).train(batch).flops,
              3 * forward_flops + up_flops + attention_flops);
}

TEST_F(Cost, Fp8TakesEveryMatmulAndRoundsOnlyWeightsInAPassOfTheirOwn) {
    DryRun run(config);
    run.train_in_fp8(batch, 2);
    EXPECT_EQ(run.flops, 0);
    EXPECT_EQ(run.fp8_flops, 2 * (3 * forward_flops + up_flops));
    const int64_t weights = 12 * 12 * 768 * 768 + 50304 * 768;
    EXPECT_EQ(run.copied, weights + 2 * DryRun(config).train(batch).copied);
}

TEST_F(Cost, Fp8StaysLean) {
    const auto total_gib = [](const Config& shape, int64_t count) {
        DryRun run(shape);
        return 18.0 * double(ParameterTable(shape).size()) / gib +
               run.train_in_fp8(random_batch(shape, count, 1024)).peak_gib();
    };
    EXPECT_LT(total_gib(config, 64), 10.2);
    EXPECT_LT(total_gib(*find_preset("gpt2-1.5b"), 16), 42.1);
}

TEST_F(Cost, MaskedRowsCostTheHeadNothing) {
    Batch masked = batch;
    std::fill_n(masked.targets.begin(), 65536 / 2, masked_target);
    EXPECT_EQ(DryRun(config).train(masked).flops, DryRun(config).train(batch).flops - 3 * head_flops / 2);
}

TEST_F(Cost, MemoryGrowsWithTheBatchAndIgnoresItsContents) {
    for (const char* preset : {"gpt2-124m", "qwen3-0.6b"}) {
        const Config shape = *find_preset(preset);
        double smaller = 0;
        for (int64_t count = 1; count <= 40; ++count) {
            Batch plain = random_batch(shape, count, 1000), packed = plain;
            std::fill(packed.targets.begin() + count, packed.targets.end(), masked_target);
            packed.documents.resize(2 * packed.inputs.size());
            const double peak = DryRun(shape, {Recompute::block}).train(plain).peak_gib();
            EXPECT_EQ(DryRun(shape, {Recompute::block}).train(packed).peak_gib(), peak);
            EXPECT_GT(peak, std::exchange(smaller, peak));
        }
    }
}

}  // namespace
