// The step's bookkeeping: buckets, the ring, offload, and the events between streams. Real ranks are in
// test_sharding.py.
#include "gpt/train/trainer.h"

#include <gmock/gmock.h>

#include <random>
#include <ranges>

#include "dev/forwarding_backend.h"
#include "gpt/files.h"
#include "gpt/model/generate.h"
#include "gpt/train/replay.h"
#include "gpt/train/run_folder.h"
#include "gpt/train/run_log.h"

namespace {

using testing::ElementsAreArray;

Config small_config(bool tied) {
    return {.vocab = 250,
            .context = 32,
            .layers = 5,
            .width = 64,
            .hidden = 128,
            .heads = 2,
            .tied = tied,
            .qkv_bias = true,
            .out_bias = true,
            .mlp_bias = true};
}

Batch random_batch(std::mt19937& random) {
    Batch batch{.rows = 2, .length = 32};
    for (int32_t i = 0; i < batch.rows * batch.length; ++i) {
        batch.inputs.push_back(int32_t(random() % 250));
        batch.targets.push_back(int32_t(random() % 250));
        batch.positions.push_back(i % 32);
    }
    return batch;
}

// Makes one stream late: before each thing that it does, it has to make a large copy.
class HeldBack : public ForwardingBackend {
public:
    HeldBack(Backend& inner, Stream late)
        : ForwardingBackend(inner),
          late_(late),
          device_(inner, bytes),
          pinned_(inner, bytes, Memory::pinned),
          to_(device_.take(Type::i32, 1, bytes / 4)),
          from_(pinned_.take(Type::i32, 1, bytes / 4)) {}

    void run(const Op& op, Stream stream) override { delay(stream), inner_.run(op, stream); }
    void copy(Tensor to, Tensor from, Stream stream) override {
        delay(stream), inner_.copy(to, from, stream);
    }

private:
    void delay(Stream stream) {
        if (stream == late_) inner_.copy(to_, from_, stream);
    }

    static constexpr int64_t bytes = 4 << 20;
    Stream late_;
    Arena device_, pinned_;
    Tensor to_, from_;
};

// Stands for a second rank. Its sums and weights are nonsense, but it reads and writes what a real collective
// would, on the same stream, so a missing event changes the result.
class Twin : public Collectives {
public:
    explicit Twin(Backend& backend) : backend_(backend) {}
    int rank() const override { return 0; }
    int size() const override { return 2; }
    void reduce_scatter(Tensor whole) override { move_half(whole, 1), reduced += whole.size(); }
    void all_gather(Tensor whole) override { move_half(whole, 0); }
    void all_reduce(Tensor values) override { move_half(values, 1); }
    void reduce(Tensor values, int) override { reduce_scatter(values); }
    void broadcast(Tensor values, int) override { all_gather(values); }

    int64_t reduced = 0;

private:
    void move_half(Tensor whole, int64_t from) {
        const int64_t half = whole.size() / 2;
        whole = whole.reshaped(1, whole.size());
        backend_.copy(whole.col_range((1 - from) * half, half), whole.col_range(from * half, half),
                      Stream::collective);
    }

    Backend& backend_;
};

// A trainer whose memory starts out full of NaN, so that whatever reads an unused part of it shows.
struct Rig {
    Config config;
    Plan plan;
    std::unique_ptr<Backend> host = open_cpu();
    Arenas arenas;
    Trainer trainer;
    std::mt19937 random{1};

    Rig(Backend& backend, Collectives& collectives, const Config& config, const Plan& plan)
        : config(config),
          plan(plan),
          arenas{poisoned(backend, Memory::device), poisoned(backend, Memory::pinned),
                 poisoned(backend, Memory::pinned)},
          trainer({backend, *host, collectives}, arenas, config, plan) {
        trainer.optimizer().load({random_values(ParameterTable(config), 1)}, 0);
    }

    static Arena poisoned(Backend& backend, Memory where) {
        std::vector<float> nans(2 << 20, NAN);
        Arena arena(backend, std::ssize(nans) * 4, where);
        const Arena::Scope scope(arena);
        backend.copy(arena.take(Type::f32, 1, std::ssize(nans)),
                     {nans.data(), Type::f32, 1, std::ssize(nans)});
        backend.finish_all();
        return arena;
    }

    // Other ranks' targets dilute the gradient.
    StepResult step(float clip = 0.5f, int64_t dilution = 1) {
        StepData data{.targets = plan.micro_batches * 64 * dilution};
        for (int i = 0; i < plan.micro_batches; ++i) data.micro_batches.push_back(random_batch(random));
        return trainer.step(data, {{1e-3f, 0.9f, 0.95f, 1e-8f, 0.1f}}, clip);
    }

    std::vector<float> state(size_t kind) {
        std::vector<float> flat(ParameterTable(config).size());
        trainer.optimizer().collect(kind, flat);
        return flat;
    }

    // The weights after some steps, followed by those steps' losses.
    std::vector<float> outcome(int steps) {
        std::vector<float> losses(steps);
        for (float& loss : losses) loss = step().loss;
        std::vector<float> result = state(0);
        result.append_range(losses);
        return result;
    }
};

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
    double error = 0, size = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
        error += std::pow(double(actual[i]) - expected[i], 2);
        size += std::pow(double(expected[i]), 2);
    }
    return std::sqrt(error / size);
}

class TrainerTest : public testing::TestWithParam<std::string> {
protected:
    void SetUp() override {
        if (cuda && (!cuda_device_count() || (fp8 && !describe_cuda().has_fp8))) GTEST_SKIP() << "no GPU";
        backend = cuda ? open_cuda() : open_cpu();
        alone = Ranks().connect(*backend);
    }

    Plan plain(int64_t micro_batches) const {
        return {.type = cuda || fp8 ? Type::bf16 : Type::f32,
                .batch = 2,
                .micro_batches = micro_batches,
                .context = 32,
                .fp8 = fp8};
    }

    // No offload, then the sum on the device, then the sum on the host.
    std::vector<Plan> plans(int64_t micro_batches) const {
        std::vector<Plan> plans(3, plain(micro_batches));
        for (Plan& plan : plans) plan.bucket_size = 12'000, plan.streamed_share = 0.5;
        plans[1].offload = plans[2].offload = true;
        plans[2].ring = micro_batches > 1 ? 3 : 2;
        return plans;
    }

    const bool cuda = GetParam().starts_with("cuda"), fp8 = GetParam().ends_with("fp8");
    std::unique_ptr<Backend> backend;
    std::unique_ptr<Collectives> alone;
};

// After one step the mean is a tenth of the clipped gradient, which makes it the thing to compare.
TEST_P(TrainerTest, BucketsOfAnySizeGiveTheSameGradient) {
    const Config config = small_config(true);
    Rig reference(*backend, *alone, config, plain(1));
    const StepResult expected = reference.step();
    ASSERT_GT(expected.grad_norm, 0.5f);

    const int64_t matrix = config.width * config.hidden, block = ParameterTable(config).stages[1].size();
    for (const int64_t size : {matrix - 8, matrix - 1, matrix, matrix + 1, block - 8, int64_t(200)})
        for (Plan plan : plans(1)) {
            plan.bucket_size = size;
            Rig rig(*backend, *alone, config, plan);
            const StepResult result = rig.step();
            EXPECT_EQ(result.loss, expected.loss);
            EXPECT_NEAR(result.grad_norm / expected.grad_norm, 1, 1e-5);
            EXPECT_LT(relative_error(rig.state(1), reference.state(1)), 1e-5) << size;
            EXPECT_LT(relative_error(rig.state(0), reference.state(0)), 1e-6) << size;
        }
}

TEST_P(TrainerTest, OffloadCountsEveryMicroBatch) {
    for (const bool tied : {true, false}) {
        Rig reference(*backend, *alone, small_config(tied), plain(3));
        reference.step(0);
        for (Plan plan : plans(3))
            for (const double share : {0.0, 0.4, 1.0}) {
                plan.streamed_share = share;
                Rig rig(*backend, *alone, small_config(tied), plan);
                rig.step(0);
                EXPECT_LT(relative_error(rig.state(1), reference.state(1)), 1e-6);
                EXPECT_LT(relative_error(rig.state(2), reference.state(2)), 1e-6);
            }
    }
}

TEST_P(TrainerTest, StreamingEverythingGivesTheSameBitsAsNoOffload) {
    std::vector<std::vector<float>> weights;
    for (Plan plan : plans(3)) {
        plan.streamed_share = 1;
        weights.push_back(Rig(*backend, *alone, small_config(true), plan).outcome(3));
    }
    EXPECT_TRUE(weights[1] == weights[0]);
    EXPECT_TRUE(weights[2] == weights[0]);
}

TEST_P(TrainerTest, AStreamThatIsHeldBackChangesNoBit) {
    for (const int64_t micro_batches : {1, 3})
        for (const Plan& plan : plans(micro_batches)) {
            const auto weights = [&](Backend& on) {
                Twin twin(on);
                return Rig(on, twin, small_config(micro_batches == 1), plan).outcome(3);
            };
            const std::vector<float> expected = weights(*backend);
            for (const Stream late :
                 {Stream::compute, Stream::collective, Stream::upload, Stream::download}) {
                if (late == Stream::compute && !cuda) continue;  // it is the calling thread
                HeldBack held(*backend, late);
                EXPECT_TRUE(weights(held) == expected)
                    << "stream " << int(late) << ", offload " << plan.offload << ", ring " << plan.ring;
            }
        }
}

struct GraphCounter : ForwardingBackend {
    using ForwardingBackend::ForwardingBackend;
    int built = 0, launched = 0;

    std::function<void()> capture(std::function<void()> work) override {
        ++built;
        return [this, graph = inner_.capture(std::move(work))] { ++launched, graph(); };
    }
};

TEST_P(TrainerTest, ReplayingChangesNoBit) {
    for (const bool muon : {false, true})
        for (const int64_t micro_batches : {1, 4}) {
            Plan plan = plain(micro_batches);
            plan.muon = muon;
            GraphCounter graphs(*backend);
            ReplayingBackend replaying(graphs);
            Rig rig(replaying, *alone, small_config(true), plan),
                reference(*backend, *alone, rig.config, plan);
            EXPECT_TRUE(rig.outcome(4) == reference.outcome(4));

            // By now every pass is one graph. With Muon, so is each shape's orthogonalisation.
            graphs.built = graphs.launched = 0;
            EXPECT_EQ(rig.step().loss, reference.step().loss);
            EXPECT_EQ(graphs.built, 0);
            EXPECT_EQ(graphs.launched > micro_batches, muon);
            EXPECT_GE(graphs.launched, micro_batches);

            // A pass that differs only in its loss's scale is not that graph.
            EXPECT_EQ(rig.step(0, 2).grad_norm, reference.step(0, 2).grad_norm);
            EXPECT_TRUE(rig.outcome(1) == reference.outcome(1));
        }
}

TEST_P(TrainerTest, ARunTooLongForAGraphIsStillQueuedWhole) {
    Arena arena(*backend, 1 << 10);
    const Tensor one = arena.take(Type::f32, 1, 1), total = arena.take(Type::f32, 1, 1);
    float value = 1;
    const Tensor on_host{&value, Type::f32, 1, 1};
    ReplayingBackend replaying(*backend);
    replaying.copy(one, on_host, Stream::compute);
    replaying.run(Zero{total}, Stream::compute);
    for (int round = 0; round < 5; ++round) {
        replaying.finish_all();
        for (int i = 0; i < 5000; ++i) replaying.run(Sum{one, false, total}, Stream::compute);
    }
    replaying.copy(on_host, total, Stream::compute);
    replaying.finish_all();
    EXPECT_EQ(value, 25'000);
}

TEST_P(TrainerTest, GenerationBetweenReplayedStepsGivesTheSameText) {
    const auto texts = [&](Backend& on) {
        Rig rig(on, *alone, small_config(true), plain(1));
        std::vector<int32_t> tokens;
        for (int step = 0; step < 5; ++step) {
            rig.step();
            Generator(rig.trainer.updated_model(), 32)
                .generate(std::vector{1, 2, 3}, 6, {},
                          [&](int32_t token) { return tokens.push_back(token), true; });
        }
        return tokens;
    };
    ReplayingBackend replaying(*backend);
    EXPECT_EQ(texts(replaying), texts(*backend));
}

TEST_P(TrainerTest, EachGradientIsReducedOnceAStepAndNothingElseIs) {
    for (const Plan& plan : {plans(3)[0], plans(3)[1], plans(1)[2]}) {
        Twin twin(*backend);
        Rig rig(*backend, twin, small_config(true), plan);
        rig.step();  // in FP8 this one calibrates too
        twin.reduced = 0;
        rig.step();
        EXPECT_EQ(twin.reduced, ParameterTable(rig.config).size());
    }
}

TEST_P(TrainerTest, AStepThatIsNotFiniteLeavesNoTrace) {
    for (const Plan& plan : plans(1)) {
        Rig rig(*backend, *alone, small_config(false), plan), reference(*backend, *alone, rig.config, plan);
        const ParameterTable table(rig.config);
        const auto poisoned = [&](int64_t first,
                                  std::span<float> values) {  // token 0's embedding is infinite
            random_values(table, 1)(first, values);
            const int64_t at = table.stages.back().begin - first;
            if (at >= 0 && at < std::ssize(values)) values[at] = INFINITY;
        };
        const auto step = [](Rig& on, int32_t token) {
            Batch batch = random_batch(on.random = std::mt19937(token));
            std::ranges::replace(batch.inputs, 0, 1);
            batch.inputs[5] = token;
            return on.trainer.step({{batch}, 64}, {{1e-3f, 0.9f, 0.95f, 1e-8f, 0.1f}}, 1).finite();
        };
        for (Rig* each : {&rig, &reference}) each->trainer.optimizer().load({poisoned}, 0);

        EXPECT_THAT((std::vector{step(rig, 0), step(rig, 1), step(rig, 0), step(rig, 2)}),
                    ElementsAreArray({false, true, false, true}));
        EXPECT_TRUE(step(reference, 1) && step(reference, 2));
        EXPECT_EQ(rig.trainer.optimizer().updates(), 2);
        for (size_t kind = 0; kind < state_names.size(); ++kind)
            EXPECT_TRUE(bytes_of(rig.state(kind)) == bytes_of(reference.state(kind)));
    }
}

TEST_P(TrainerTest, AStepWithoutTargetsChangesNothing) {
    Rig rig(*backend, *alone, small_config(true), plain(1));
    rig.step();
    const std::vector<float> before = rig.state(0);
    Batch batch = random_batch(rig.random);
    std::ranges::fill(batch.targets, masked_target);
    EXPECT_EQ(rig.trainer.step({{batch}, 0}, {{1e-3f, 0.9f, 0.95f, 1e-8f, 0.1f}}, 1).loss, 0);
    EXPECT_EQ(rig.trainer.optimizer().updates(), 1);
    EXPECT_TRUE(rig.state(0) == before);
}

TEST_P(TrainerTest, SavingInPlaceWritesTheSameCheckpointAsFromACopy) {
    const auto saved = [&](const Plan& plan, Saving saving) {
        const Options options{.model = "tiny",
                              .out = concat(testing::TempDir(), "saving_", std::random_device()())};
        const Ranks one;
        Rig rig(*backend, *alone, small_config(true), plan);
        RunFolder folder(options, one);
        folder.claim(saving);
        rig.step();
        folder.save_checkpoint(
            rig.trainer.optimizer(),
            {rig.config, {.seq = 32, .step_tokens = 64, .optimizer = plan.muon ? "muon" : "adamw"}},
            {.step = 1});
        rig.outcome(1);
        folder.check_saved(true);
        const Checkpoint checkpoint = newest_checkpoint(options.out).value();
        fs::remove_all(options.out);
        return checkpoint.checksums;
    };
    for (const bool muon : {false, true}) {
        Plan plan = plans(1)[2];
        plan.muon = muon;
        EXPECT_EQ(saved(plan, Saving::in_place), saved(plan, Saving::from_copy));
    }
}

INSTANTIATE_TEST_SUITE_P(On, TrainerTest, testing::Values("cpu", "cuda", "cpu_fp8", "cuda_fp8"),
                         [](const auto& info) { return info.param; });

using Fp8TrainerTest = TrainerTest;

TEST_P(Fp8TrainerTest, OnlyAStepThatMissesItsScalesIsRedone) {
    for (Plan plan : plans(2)) {
        Rig rig(*backend, *alone, small_config(true), plan);
        plan.fp8 = false;
        Rig bf16(*backend, *alone, rig.config, plan);
        // The gradient doubles, grows a thousandfold, stays, and shrinks a millionfold.
        for (const auto& [dilution, redone] :
             {std::pair{2000, false}, {1000, false}, {1, true}, {1, false}, {1'000'000, true}}) {
            SCOPED_TRACE(dilution);
            const StepResult found = rig.step(0, dilution), expected = bf16.step(0, dilution);
            EXPECT_EQ(found.redone > 0, redone);
            EXPECT_NEAR(found.loss / expected.loss, 1, 0.002);
            EXPECT_NEAR(found.grad_norm / expected.grad_norm, 1, 0.03);
        }
        EXPECT_EQ(rig.trainer.optimizer().updates(), 5);
        EXPECT_LT(relative_error(rig.state(1), bf16.state(1)), 0.2);
    }
}

// Keeps the peaks that each attempt at a step leaves.
struct PeakRecorder : ForwardingBackend {
    using ForwardingBackend::ForwardingBackend;
    std::vector<std::vector<float>> peaks;

    void run(const Op& op, Stream stream) override {
        inner_.run(op, stream);
        const auto* rescale = std::get_if<Rescale>(&op);
        if (!rescale) return;
        const int64_t count = rescale->peaks.cols;
        inner_.copy({peaks.emplace_back(count).data(), Type::f32, 1, count}, rescale->peaks, stream);
        inner_.finish_all();
    }
};

TEST_P(Fp8TrainerTest, ARedoneStepHasTheBitsOfOneThatFittedAtOnce) {
    for (const Plan& plan : plans(2)) {
        PeakRecorder recorder(*backend);
        Rig rig(recorder, *alone, small_config(true), plan), reference(*backend, *alone, rig.config, plan);
        rig.step(0, 1000), reference.step(0, 1000);
        ASSERT_GT(rig.step().redone, 0);
        reference.trainer.load_fp8_peaks(recorder.peaks.end()[-2]);
        ASSERT_EQ(reference.step().redone, 0);
        EXPECT_TRUE(rig.outcome(1) == reference.outcome(1));
    }
}

INSTANTIATE_TEST_SUITE_P(On, Fp8TrainerTest, testing::Values("cpu_fp8", "cuda_fp8"),
                         [](const auto& info) { return info.param; });

TEST(RunLog, SaysThatAStepHadNoTargets) {
    const fs::path folder = fs::path(testing::TempDir()) / concat("run_log_", std::random_device()());
    fs::create_directory(folder);
    const RunIdentity run{small_config(true), {.seq = 32, .step_tokens = 32, .steps = 1}};
    const Ranks alone;
    RunLog(folder, run, {}, 0, 0, alone).step({.step = 1}, {}, 1);
    EXPECT_THAT(read_file(folder / "log.jsonl"), testing::HasSubstr(R"("skipped":"no targets")"));
    fs::remove_all(folder);
}

TEST(Buckets, SharesCoverEveryElementOnce) {
    const ParameterTable table(small_config(true));
    for (const int ranks : {1, 2, 3, 7, 64})
        for (const int64_t size : {1, 1000, 1 << 22}) {
            std::vector<int> owners(table.size());
            for (int rank = 0; rank < ranks; ++rank) {
                int64_t owned = 0;
                const auto buckets = cut_buckets(table, size, false, rank, ranks);
                for (const Bucket& bucket : buckets | std::views::join) {
                    owned += bucket.share.size;
                    if (rank && bucket.replicated()) continue;
                    for (int64_t i = 0; i < bucket.share.size; ++i) ++owners[bucket.share.begin + i];
                }
                EXPECT_LE(owned, table.size() / ranks + std::ssize(buckets) * 8 * ranks);
            }
            EXPECT_EQ(std::ranges::count(owners, 1), table.size()) << ranks << " ranks, size " << size;
        }
}

TEST(Layout, TheStreamedShareIsWhatWasAskedFor) {
    const Config config = *find_preset("gpt2-2.7b");
    for (const int ring : {0, 2})
        for (const double share : {0.0, 0.05, 0.35, 1.0}) {
            Arenas counting;
            const Layout layout(counting, config, {.offload = true, .streamed_share = share, .ring = ring}, 0,
                                1);
            int64_t streamed = 0;
            for (const Piece& piece : layout.pieces | std::views::join)
                if (piece.site == Site::streamed) streamed += piece.whole.size;
            EXPECT_NEAR(double(streamed) / double(layout.weights.size()), share, 0.002);
        }
}

}  // namespace
