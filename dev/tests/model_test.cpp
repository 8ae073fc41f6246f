// Whole passes against the plainest way to compute the same thing. test_gpt holds that way to PyTorch.
#include <set>

#include "dev/tests/model_rig.h"

namespace {

struct Result {
    float loss;
    std::vector<float> gradients;
};

constexpr Tiling untiled = {Recompute::none, 1 << 20, 1 << 20};

Result run(Backend& backend, Type type, const Config& config, const std::vector<Batch>& batches,
           Tiling tiling = {}) {
    Rig rig(backend, type, config, seeded_values(config), tiling);
    const float loss = rig.mean_loss_and_gradients(batches);
    return {loss, rig.read(rig.gradients)};
}

double error_in(const Parameter& parameter, const Result& found, const Result& expected) {
    return relative_error(std::span(found.gradients).subspan(parameter.offset, parameter.size()),
                          std::span(expected.gradients).subspan(parameter.offset, parameter.size()));
}

class Pass : public PlatformTest {
protected:
    Result run(const Config& config, const std::vector<Batch>& batches, Tiling tiling = {}) {
        return ::run(*backend, type, config, batches, tiling);
    }

    // BF16 has 8 bits, and its errors add up over a few dozen ops.
    void expect_match(const Config& config, const Result& found, const Result& expected) const {
        const double tolerance = type == Type::f32 ? 1e-5 : 1.0 / 32;
        EXPECT_NEAR(found.loss, expected.loss, expected.loss * tolerance / 8);
        for (const Parameter& parameter : ParameterTable(config).parameters)
            EXPECT_LE(error_in(parameter, found, expected), tolerance) << parameter.name;
    }
};

TEST_P(Pass, TileSizeChangesNothing) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        Batch masked = random_batch(config, 3, 15, 1);
        std::fill_n(masked.targets.begin() + 10, 9, masked_target);
        const std::vector<Batch> batches = {random_batch(config, 3, 15), masked};
        const Result expected = run(config, batches, untiled);
        for (const int64_t tile : {1, 35, 36, 37, 44, 45, 46}) {  // 45 rows, of which 36 count when masked
            SCOPED_TRACE(tile);
            expect_match(config, run(config, batches, {Recompute(tile % 3), tile, tile}), expected);
        }
    }
}

TEST_P(Pass, OneSevenAndNoTargetsAreAveragedAsEight) {
    const Config config = small_gpt2();
    Batch whole = random_batch(config, 3, 16);
    const std::vector<float> each =
        Rig(*backend, type, config, seeded_values(config)).model.token_losses(whole);
    float sum = 0;
    for (int i = 0; i < 48; ++i) {
        const bool counts = i == 5 || (i >= 20 && i < 27);
        sum += counts ? each[i] : 0;
        if (!counts) whole.targets[i] = masked_target;
    }
    std::vector<Batch> rows;
    for (const int first : {0, 16, 32})
        rows.push_back(make_batch({&whole.inputs[first], &whole.inputs[first] + 16},
                                  {&whole.targets[first], &whole.targets[first] + 16}, 16));

    const Result expected = {sum / 8, run(config, {whole}, untiled).gradients};
    expect_match(config, run(config, rows), expected);
    expect_match(config, run(config, {whole}, {.head_tile = 7}), expected);
}

TEST_P(Pass, NoTargetsGiveExactZeros) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        Batch batch = random_batch(config, 2, 16);
        Rig rig(*backend, type, config, seeded_values(config));
        rig.mean_loss_and_gradients({batch});  // dirties the arena
        std::ranges::fill(batch.targets, masked_target);
        EXPECT_EQ(rig.mean_loss_and_gradients({batch}), 0);
        EXPECT_EQ(std::ranges::count(rig.read(rig.gradients), 0.0f), rig.table.size());
        EXPECT_EQ(rig.model.token_losses(batch), std::vector<float>(32));
    }
}

TEST_P(Pass, ManyTilesAddNoError) {
    const Config config = small_qwen3();
    const Batch batch = random_batch(config, 8, 256);
    const Result exact = ::run(*open_cpu(), Type::f32, config, {batch}, untiled);
    const Result one = run(config, {batch}, untiled), many = run(config, {batch}, {Recompute::mlp, 8, 8});
    for (const Parameter& parameter : ParameterTable(config).parameters) {
        if (!parameter.decays) continue;  // a short vector's error is mostly chance
        EXPECT_LE(error_in(parameter, many, exact), std::max(1.1 * error_in(parameter, one, exact), 2e-6))
            << parameter.name;
    }
}

TEST_P(Pass, PaddingHasNoProbabilityAndNoGradient) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        const Batch batch = random_batch(config, 2, 16);
        Rig blank(*backend, type, config,
                  [](int64_t, std::span<float> values) { std::ranges::fill(values, 0); });
        EXPECT_NEAR(blank.mean_loss_and_gradients({batch}), std::log(37), 1e-4);

        std::vector<float> gradients = run(config, {batch}).gradients;
        for (const Parameter& parameter : blank.table.parameters)
            std::fill_n(gradients.begin() + parameter.offset, parameter.unpadded_size(), 0);
        EXPECT_EQ(std::ranges::count(gradients, 0.0f), blank.table.size());
    }
}

TEST_P(Pass, OneRowOf1000AtWidth1600) {
    Config config = *find_preset("gpt2-1.5b");
    config.vocab = 300;
    config.layers = 1;
    config.hidden = 64;
    const Batch batch = random_batch(config, 1, 1000);
    static const Result expected = ::run(*open_cpu(), Type::f32, config, {batch}, untiled);
    expect_match(config, run(config, {batch}, {Recompute::mlp, 384, 384}), expected);
}

TEST_P(Pass, PackedDocumentsAreAsIfAlone) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        std::vector<Batch> alone;
        Batch packed{.rows = 2, .length = 200};
        for (const int32_t length : {1, 130, 69, 64, 136}) {
            const Batch& document = alone.emplace_back(random_batch(config, 1, length, length));
            const auto begin = int32_t(packed.inputs.size() % 200);
            for (const auto list : {&Batch::inputs, &Batch::targets, &Batch::positions})
                std::ranges::copy(document.*list, std::back_inserter(packed.*list));
            for (int32_t i = 0; i < length; ++i)
                packed.documents.insert(packed.documents.end(), {begin, begin + length});
        }
        expect_match(config, run(config, {packed}), run(config, alone));

        Rig rig(*backend, type, config, seeded_values(config));
        std::vector<float> each;
        for (const Batch& document : alone)
            std::ranges::copy(rig.model.token_losses(document), std::back_inserter(each));
        EXPECT_LE(relative_error(rig.model.token_losses(packed), each), type == Type::f32 ? 1e-6 : 1.0 / 128);
    }
}

TEST_P(Pass, RepeatsItsBitsWhateverRanInBetween) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        const Batch batch = random_batch(config, 3, 150);
        const Result first = run(config, {batch});
        Rig rig(*backend, type, config, seeded_values(config));
        rig.model.evaluate(random_batch(config, 5, 100, 1), rig.total);
        EXPECT_EQ(rig.mean_loss_and_gradients({batch}), first.loss);
        EXPECT_TRUE(rig.read(rig.gradients) == first.gradients);
    }
}

ON_EVERY_PLATFORM(Pass);

// Keeps a stage's weights as NaN until they are awaited, and its gradients only while they are open.
struct StrictOwner : StageOwner {
    Rig& rig;
    std::vector<float> finished = std::vector<float>(rig.table.size());
    std::vector<int> awaited, order;
    std::set<int> open;
    size_t most_open = 0;

    explicit StrictOwner(Rig& rig) : rig(rig) { std::fill_n(rig.weights.as<float>(), rig.table.size(), NAN); }

    std::span<float> part(Tensor flat, int stage) const {
        return {flat.as<float>() + rig.table.stages[stage].begin, size_t(rig.table.stages[stage].size())};
    }
    void await_weights(int stage) override {
        std::ranges::copy(part(rig.master, stage), part(rig.weights, stage).begin());
        awaited.push_back(stage);
    }
    Tensor open_gradients(int stage) override {
        EXPECT_TRUE(open.insert(stage).second);
        most_open = std::max(most_open, open.size());
        std::ranges::fill(part(rig.gradients, stage), 0);
        return rig.open_gradients(stage);
    }
    void finish_gradients(int stage) override {
        EXPECT_EQ(open.erase(stage), 1);
        std::ranges::copy(part(rig.gradients, stage), finished.begin() + rig.table.stages[stage].begin);
        order.push_back(stage);
    }
};

TEST(Stages, AreTouchedOnlyWhenTheirOwnerAllows) {
    const auto cpu = open_cpu();
    for (Config config : {small_gpt2(), small_qwen3()}) {
        config.layers = 3;
        const Batch batch = random_batch(config, 2, 16);
        Rig rig(*cpu, Type::f32, config, seeded_values(config));
        StrictOwner owner(rig);
        rig.model.train(batch, 1.0f / 32, rig.total, owner);
        EXPECT_TRUE(owner.finished == run(*cpu, Type::f32, config, {batch}).gradients);
        EXPECT_EQ(owner.awaited, (std::vector{4, 3, 2, 1, 0}));
        EXPECT_EQ(owner.order, (std::vector{0, 1, 2, 3, 4}));
        EXPECT_EQ(owner.most_open, config.tied ? 3 : 2);
    }
}

TEST(Batches, AreRefusedIfTheyWouldReachOutsideATable) {
    const auto cpu = open_cpu();
    const Config config = small_gpt2();
    Rig rig(*cpu, Type::f32, config, seeded_values(config));
    EXPECT_THROW(rig.model.token_losses(make_batch({37}, {0}, 1)), std::runtime_error);
    EXPECT_THROW(rig.model.token_losses(make_batch({0}, {37}, 1)), std::runtime_error);
    EXPECT_THROW(rig.model.token_losses(random_batch(config, 1, 321)), std::runtime_error);
}

}  // namespace
