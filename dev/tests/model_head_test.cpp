// The tiled head alone, where its numbers or its sizes are extreme.
#include "dev/tests/model_rig.h"

namespace {

struct HeadCase {
    int64_t rows, width, vocab;
    std::vector<float> x, weight;  // the weight without its padding
    std::vector<int32_t> targets;
};

struct HeadResult {
    std::vector<float> losses, dx, dweight;
};

HeadResult run_head(Backend& backend, Type type, const HeadCase& in, int64_t tile) {
    const int64_t padded = round_up(in.vocab, 128);
    Arena arena(backend, (tile * padded * size_of(type)) + 32 * (in.rows + padded) * in.width + (1 << 20));
    const auto upload = [&](std::vector<float> values, int64_t rows, Type to) {
        values.resize(rows * in.width);
        const Tensor flat = arena.take(to, 1, rows * in.width);
        upload_values(
            backend,
            [&](int64_t first, std::span<float> part) {
                std::copy_n(&values[first], part.size(), part.begin());
            },
            flat);
        return flat.reshaped(rows, in.width);
    };
    const Head head{.x = upload(in.x, in.rows, type),
                    .weight = upload(in.weight, padded, type),
                    .vocab = in.vocab,
                    .targets = arena.take(Type::i32, 1, in.rows),
                    .losses = arena.take(Type::f32, 1, in.rows),
                    .tile = tile,
                    .dx = upload({}, in.rows, type),
                    .dweight = upload({}, padded, Type::f32)};
    Staging staging;
    staging.upload(backend, in.targets, head.targets);
    head_loss({backend, arena}, head);

    const Tensor dx = arena.take(Type::f32, in.rows, in.width);
    backend.run(CopyRows{head.dx, dx});
    return {read(backend, head.losses), read(backend, dx),
            read(backend, head.dweight.row_range(0, in.vocab))};
}

HeadResult by_formula(const HeadCase& in) {
    HeadResult result{{}, std::vector<float>(in.x.size()), std::vector<float>(in.weight.size())};
    for (int64_t row = 0; row < in.rows; ++row) {
        std::vector<double> odds(in.vocab);
        const float* x = &in.x[row * in.width];
        for (int64_t token = 0; token < in.vocab; ++token)
            odds[token] = std::exp(std::inner_product(x, x + in.width, &in.weight[token * in.width], 0.0));
        const double total = std::accumulate(odds.begin(), odds.end(), 0.0);
        result.losses.push_back(float(std::log(total / odds[in.targets[row]])));
        for (int64_t token = 0; token < in.vocab; ++token) {
            const auto dlogit = float(odds[token] / total - (token == in.targets[row]));
            for (int64_t i = 0; i < in.width; ++i) {
                result.dx[row * in.width + i] += dlogit * in.weight[token * in.width + i];
                result.dweight[token * in.width + i] += dlogit * x[i];
            }
        }
    }
    return result;
}

class TiledHead : public PlatformTest {};

// The weight is the identity, so each row of x is its own logits. Every number is exact in BF16.
TEST_P(TiledHead, TakesExtremeLogits) {
    struct Row {
        float target, rival, rest;
    };
    for (const Row row : {Row{100, 99, -100},
                          {-100, 100, 0},
                          {0, 100, 99},
                          {-100, -100, -100},
                          {100, 100, 100},
                          {13.375f, 0, 0}}) {
        SCOPED_TRACE(
            concat("the target's logit is ", row.target, ", a rival's ", row.rival, ", the rest ", row.rest));
        HeadCase in{.rows = 3,
                    .width = 64,
                    .vocab = 64,
                    .x = std::vector(3 * 64, row.rest),
                    .weight = std::vector(64 * 64, 0.0f),
                    .targets = {0, 31, 63}};
        for (int i = 0; i < 64; ++i) in.weight[i * 64 + i] = 1;
        for (int i = 0; i < 3; ++i) {
            in.x[i * 64 + in.targets[i]] = row.target;
            in.x[i * 64 + 7] = row.rival;
        }
        const HeadResult found = run_head(*backend, type, in, 2), expected = by_formula(in);
        const double tolerance = type == Type::f32 ? 1e-4 : 1.0 / 64;
        for (int i = 0; i < 3; ++i) EXPECT_NEAR(found.losses[i], expected.losses[i], 1e-4);
        EXPECT_LE(relative_error(found.dx, expected.dx), tolerance);
        EXPECT_LE(relative_error(found.dweight, expected.dweight), tolerance);
    }
}

ON_EVERY_PLATFORM(TiledHead);

TEST(HugeTile, HoldsMoreThan2To31Logits_cuda) {
    if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
    HeadCase in{.rows = 45056, .width = 64, .vocab = 50257};
    std::mt19937 random(0);
    const auto draw = [&] { return float(int(random() % 65) - 32) / 64; };
    std::generate_n(std::back_inserter(in.x), in.rows * in.width, draw);
    std::generate_n(std::back_inserter(in.weight), in.vocab * in.width, draw);
    std::generate_n(std::back_inserter(in.targets), in.rows, [&] { return int32_t(random() % in.vocab); });

    const auto gpu = open_cuda();
    const HeadResult found = run_head(*gpu, Type::bf16, in, in.rows),
                     tiled = run_head(*gpu, Type::bf16, in, 2048);
    EXPECT_LE(relative_error(found.losses, tiled.losses), 1e-4);
    EXPECT_LE(relative_error(found.dx, tiled.dx), 1.0 / 128);
    EXPECT_LE(relative_error(found.dweight, tiled.dweight), 1.0 / 128);
}

}  // namespace
