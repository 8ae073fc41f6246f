// Generation against the pass that trains, and the sampler against the distribution that it should draw from.
#include "dev/forwarding_backend.h"
#include "dev/tests/model_rig.h"
#include "gpt/model/generate.h"

namespace {

using Text = std::vector<int32_t>;

Text continued(Model& model, Text text, int64_t count, const Sampling& sampling = {.temperature = 0}) {
    Generator(model, cache_for(model, std::ssize(text), count))
        .generate(Text(text), count, sampling, [&](int32_t token) {
            text.push_back(token);
            return true;
        });
    return text;
}

class Generation : public PlatformTest {};

TEST_P(Generation, GreedyTakesTheTokenOfLeastLoss) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        Rig rig(*backend, type, config, seeded_values(config));
        for (const int64_t prompt : {1, 7, 260}) {  // the last is fed in two pieces
            const Text text = continued(rig.model, random_batch(config, 1, prompt).inputs, 12);
            const Text inputs(text.begin(), text.end() - 1);
            const auto losses_of = [&](const Text& targets) {
                return rig.model.token_losses(make_batch(inputs, targets, std::ssize(inputs)));
            };
            const std::vector<float> chosen = losses_of({text.begin() + 1, text.end()});
            for (int32_t other = 0; other < config.vocab; ++other) {
                const std::vector<float> rival = losses_of(Text(inputs.size(), other));
                for (size_t i = prompt - 1; i < inputs.size(); ++i)
                    ASSERT_LE(chosen[i], rival[i] + (type == Type::f32 ? 1e-5 : 0.06)) << "at " << i;
            }
        }
    }
}

TEST_P(Generation, GoesOnFromTheNewerHalfOfAFullContext) {
    for (Config config : {small_gpt2(), small_qwen3()}) {
        config.context = 16;
        Rig rig(*backend, type, config, seeded_values(config));
        const Text prompt = random_batch(config, 1, 40).inputs;
        const Text text = continued(rig.model, prompt, 30);
        ASSERT_EQ(text.size(), 70);
        EXPECT_EQ(continued(rig.model, {&text[24], &text[40]}, 1).back(), text[40]);
        EXPECT_EQ(continued(rig.model, {&text[33], &text[41]}, 9), Text(&text[33], &text[50]));
    }
}

TEST_P(Generation, FollowsItsSeedAndStopsWhenTold) {
    const Config config = small_qwen3();
    Rig rig(*backend, type, config, seeded_values(config));
    const Text text = continued(rig.model, {1}, 100, {.seed = 5});
    EXPECT_EQ(continued(rig.model, {1}, 100, {.seed = 5}), text);
    EXPECT_NE(continued(rig.model, {1}, 100, {.seed = 6}), text);
    EXPECT_LT(std::ranges::max(text), config.vocab);  // though most of the logits are padding
    EXPECT_LT(std::ranges::max(continued(rig.model, {1}, 100, {.vocab = 10})), 10);

    int emitted = 0;
    Generator(rig.model, cache_for(rig.model, 101, INT64_MAX)).generate(text, INT64_MAX, {}, [&](int32_t) {
        return ++emitted < 3;
    });
    EXPECT_EQ(emitted, 3);
}

TEST_P(Generation, ComputesOnlyWhatDiffersFromTheLastText) {
    struct Counting : ForwardingBackend {
        using ForwardingBackend::ForwardingBackend;
        void run(const Op& op, Stream stream) override {
            if (const auto* embed = std::get_if<Embed>(&op)) rows += embed->out.rows;
            ForwardingBackend::run(op, stream);
        }
        int64_t rows = 0;
    } counting(*backend);
    const Config config = small_qwen3();
    Rig rig(counting, type, config, seeded_values(config));
    const Text first = random_batch(config, 1, 40).inputs;
    Text second = first;
    second[30] = (second[30] + 1) % config.vocab;
    const Text expected = continued(rig.model, second, 1);

    Generator generator(rig.model, 64);
    generator.generate(first, 5, {}, [](int32_t) { return true; });
    counting.rows = 0;
    generator.generate(Text(second), 1, {.temperature = 0}, [&](int32_t token) {
        second.push_back(token);
        return true;
    });
    EXPECT_EQ(counting.rows, 10);
    EXPECT_EQ(second, expected);
}

ON_EVERY_PLATFORM(Generation);

// Five likely tokens, far apart in a larger vocabulary.
TEST(SampleToken, DrawsFromWhatTheFiltersLeave) {
    const std::vector<double> odds = {0.1, 0.4, 0.05, 0.3, 0.15};
    const std::vector<std::pair<Sampling, std::vector<double>>> cases = {
        {{}, odds},
        {{.temperature = 0}, {0, 1, 0, 0, 0}},
        {{.temperature = 1e-30f}, {0, 1, 0, 0, 0}},
        {{.temperature = 0.5}, {0.01, 0.16, 0.0025, 0.09, 0.0225}},
        {{.top_k = 3}, {0, 0.4, 0, 0.3, 0.15}},
        {{.top_k = 1000000}, odds},
        {{.top_p = 0.9f}, {0.1, 0.4, 0, 0.3, 0.15}},
        {{.top_p = 0.5}, {0, 0.4, 0, 0.3, 0}},
        {{.top_p = 0}, {0, 1, 0, 0, 0}},
        {{.top_k = 3, .top_p = 0.8f}, {0, 0.4, 0, 0.3, 0}},
        {{.vocab = 700}, {0.1, 0.4, 0.05, 0, 0}}};
    for (const auto& [sampling, expected] : cases) {
        constexpr int draws = 10000;
        std::vector<int> counts(1201);
        for (int index = 0; index < draws; ++index) {
            std::vector<float> logits(counts.size(), -1000);
            for (size_t i = 0; i < odds.size(); ++i) logits[300 * i] = float(200 + std::log(odds[i]));
            ++counts.at(sample_token(logits, sampling, index));
        }
        const double total = std::accumulate(expected.begin(), expected.end(), 0.0);
        for (size_t token = 0; token < counts.size(); ++token) {
            const double mean = token % 300 ? 0 : draws * expected[token / 300] / total;
            EXPECT_NEAR(counts[token], mean, 4 * std::sqrt(mean)) << "token " << token;
        }
    }
}

TEST(SampleToken, RefusesLogitsThatAreNotNumbers) {
    for (const float temperature : {0.0f, 1.0f}) {
        std::vector<float> logits(100, NAN);
        EXPECT_THROW(sample_token(logits, {.temperature = temperature, .top_p = 0.5}, 0), std::runtime_error);
    }
}

}  // namespace
