// What the op table leaves out: the CPU's streams, its exponential, and the host optimizer's exactness.
#include <gtest/gtest.h>

#include <algorithm>

#include "dev/tests/op_trial.h"

namespace {

TEST(CpuBackend, EventsOrderWorkBetweenStreams) {
    const auto cpu = open_cpu();
    Trial trial(*cpu, Type::f32);
    const Tensor source = trial.input(trial.normal(300, 1000));
    const Tensor middle = trial.output(300, 1000), end = trial.output(300, 1000);
    for (int round = 0; round < 20; ++round) {
        const Tensor from = round % 2 ? source : trial.input(trial.normal(300, 1000));
        const Event start = cpu->record();
        cpu->copy(middle, from, Stream::upload);
        cpu->wait(Stream::download, cpu->record(Stream::upload));
        cpu->run(CopyRows{middle, end}, Stream::download);
        const Event done = cpu->record(Stream::download);
        cpu->wait(Stream::compute, done);
        ASSERT_TRUE(trial.read(end).data == trial.read(from).data) << "round " << round;
        EXPECT_GT(cpu->seconds_between(start, done), 0);
    }
}

TEST(CpuBackend, AnErrorOnAnotherStreamReachesWhoeverWaits) {
    const auto cpu = open_cpu();
    Trial trial(*cpu, Type::f32);
    cpu->run(CopyRows{trial.output(2, 8), trial.output(1, 8), trial.integers({2})}, Stream::upload);
    EXPECT_THROW(cpu->finish_all(), std::runtime_error);
}

TEST(CpuBackend, RefusesAWorkspaceOpOnAnotherStream) {
    const auto cpu = open_cpu();
    float value = 0;
    const Tensor one{&value, Type::f32, 1, 1};
    EXPECT_THROW(cpu->run(Sum{one, false, one}, Stream::upload), std::runtime_error);
}

// Shards, buckets and threads all cut the range, and a resumed run may cut it elsewhere.
TEST(CpuBackend, AdamWGivesTheSameBitsHoweverItsRangeIsCut) {
    const auto cpu = open_cpu();
    constexpr int64_t size = 300007;
    const auto update = [&](Trial& trial, int64_t piece) {
        const auto state = [&](float mean) {
            return trial.variable(trial.normal(1, size, 1, mean), Type::f32);
        };
        const Tensor gradients = state(0), master = state(0), mean = state(0), variance = state(3);
        const Tensor weights = trial.output(1, size);
        const Tensor squared_norm = trial.input({1, 1, {7}}, Type::f32);
        for (int64_t first = 0; first < size; first += piece) {
            const auto cut = [&](Tensor whole) {
                return whole.col_range(first, std::min(piece, size - first));
            };
            trial.run(AdamW{{0.01f, 0.9f, 0.95f, 1e-8f, 0.1f},
                            3,
                            squared_norm,
                            1,
                            cut(gradients),
                            cut(master),
                            cut(mean),
                            cut(variance),
                            cut(weights)});
        }
        for (const Tensor result : {master, mean, variance, weights}) trial.expect("state", result);
    };
    Trial whole(*cpu, Type::bf16);
    update(whole, size);
    for (const int64_t piece : {1, 37, 200001}) {
        Trial pieces(*cpu, Type::bf16);
        update(pieces, piece);
        EXPECT_EQ(pieces.bits_changed_since(whole), "") << "pieces of " << piece;
    }
}

TEST(CpuBackend, MomentsWithoutGradientsDecayAllTheWayToZero) {
    const auto cpu = open_cpu();
    Trial trial(*cpu, Type::f32);
    const auto one = [&](float value) { return trial.variable({1, 1, {value}}); };
    const AdamW op{{0.01f, 0.9f, 0.95f, 1e-8f, 0}, 0, one(1), 1, one(0), one(1), one(-1), one(1)};
    for (int step = 0; step < 3000; ++step) cpu->run(op);
    EXPECT_EQ(trial.read(op.mean)(0, 0), 0);
    EXPECT_EQ(trial.read(op.variance)(0, 0), 0);
}

TEST(Exponential, IsAccurateOverItsWholeRange) {
    for (int step = -87000; step <= 88000; ++step) {
        const float x = float(step) / 1000;
        ASSERT_NEAR(exponential(x) / std::exp(double(x)), 1, 2e-7) << x;
    }
    EXPECT_EQ(exponential(0), 1);
    EXPECT_EQ(exponential(-1e30f), 0);
    EXPECT_EQ(exponential(-INFINITY), 0);
    EXPECT_EQ(exponential(1e30f), exponential(88));
    EXPECT_TRUE(std::isnan(exponential(NAN)));
}

}  // namespace
