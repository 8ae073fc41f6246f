// Whole passes in FP8, against BF16 and against each other. test_gpt holds them to PyTorch.
#include "dev/tests/model_rig.h"
#include "gpt/model/fp8_survey.h"

namespace {

using Sublayers = std::vector<int64_t>;

class Fp8Pass : public PlatformTest {
protected:
    std::vector<float> gradients(const Config& config, const std::vector<Batch>& batches, Tiling tiling = {},
                                 const Sublayers& spared = {}, const FlatValues& values = {}) {
        Rig rig(*backend, type, config, values ? values : seeded_values(config), tiling);
        rig.use_fp8();
        rig.scales = rig.scales.without(spared);
        rig.mean_loss_and_gradients(batches);
        return rig.read(rig.gradients);
    }

    static void expect_near(const Config& config, std::span<const float> found,
                            std::span<const float> expected, double tolerance) {
        for (const Parameter& parameter : ParameterTable(config).parameters) {
            const auto part = [&](auto all) { return all.subspan(parameter.offset, parameter.size()); };
            // Where roundings are independent, a short vector's error varies by chance.
            const double chance = tolerance == fp8_rounding ? 1 + 3 / std::sqrt(double(parameter.size())) : 1;
            EXPECT_LE(relative_error(part(found), part(expected)), tolerance * chance) << parameter.name;
        }
    }

    // Rounding to E5M2 errs by about 5%, and a gradient meets up to a dozen roundings.
    static constexpr double fp8_rounding = 0.25;
    static constexpr double alike = 1.0 / 32;  // the same roundings, of sums in another order
    static constexpr int64_t whole = 1 << 20;  // a tile
    const Sublayers all = {0, 1, 2, 3, 4};
};

// The same weights, with each element of one parameter changed.
FlatValues edited(const Config& config, const FlatValues& values, const std::string& name,
                  const std::function<float(int64_t col, float value)>& edit) {
    const ParameterTable table(config);
    const Parameter parameter = *std::ranges::find(table.parameters, name, &Parameter::name);
    return [=](int64_t first, std::span<float> part) {
        values(first, part);
        for (int64_t i = 0; i < std::ssize(part); ++i)
            if (const int64_t at = first + i - parameter.offset; at >= 0 && at < parameter.size())
                part[i] = edit(at % parameter.cols, part[i]);
    };
}

std::vector<Batch> whole_and_masked(const Config& config, int64_t rows, int64_t length) {
    Batch masked = random_batch(config, rows, length, 1);
    std::fill_n(masked.targets.begin() + 10, 39, masked_target);
    return {random_batch(config, rows, length), masked};
}

TEST_P(Fp8Pass, TilesAndRecomputeRoundAlike) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        const std::vector<Batch> batches = whole_and_masked(config, 6, 200);
        const std::vector<float> expected = gradients(config, batches, {Recompute::none, whole, whole});
        for (const int64_t tile : {160, 272, 1120, 1200}) {
            SCOPED_TRACE(tile);
            expect_near(config, gradients(config, batches, {Recompute::mlp, tile, tile}), expected, alike);
        }
        // An MLP's output then overwrites its input, and cuBLASLt rounds such a sum differently.
        expect_near(config, gradients(config, batches, {Recompute::block, whole, whole}), expected,
                    GetParam().cuda ? fp8_rounding : alike);
    }
}

// Below 64 rows Hopper rounds an MLP's product to BF16 before its activation. One such rounding is enough to
// deal the FP8 roundings after it anew.
TEST_P(Fp8Pass, TilesMayBeOfAnySize) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        const std::vector<Batch> batches = whole_and_masked(config, 3, 45);  // 96 of 135 rows count
        const std::vector<float> expected = gradients(config, batches, {Recompute::none, whole, whole});
        for (const int64_t tile : {1, 17, 96, 97, 128, 134, 135}) {
            SCOPED_TRACE(tile);
            expect_near(config, gradients(config, batches, {Recompute::mlp, tile, whole}), expected, alike);
            expect_near(config, gradients(config, batches, {Recompute(tile % 3), tile, tile}), expected,
                        GetParam().cuda ? fp8_rounding : alike);
        }
    }
}

TEST_P(Fp8Pass, AnySublayersMayStayInBf16) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        const Batch batch = random_batch(config, 3, 100);
        Rig bf16(*backend, type, config, seeded_values(config));
        bf16.mean_loss_and_gradients({batch});
        const std::vector<float> expected = bf16.read(bf16.gradients);
        for (int bits = 0; bits < 1 << all.size(); ++bits) {
            SCOPED_TRACE(bits);
            Sublayers spared = all;
            std::erase_if(spared, [&](int64_t sublayer) { return bits >> sublayer & 1; });
            const std::vector<float> found = gradients(config, {batch}, {Recompute(bits % 3)}, spared);
            expect_near(config, found, expected, spared == all ? alike : fp8_rounding);
        }
    }
}

TEST_P(Fp8Pass, ZerosStayExact) {
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        Batch batch = random_batch(config, 3, 100);
        FlatValues values = seeded_values(config);
        for (const char* name : {"blocks.0.out.weight", "blocks.1.down.weight"})
            values = edited(config, values, name, [](int64_t, float) { return 0.0f; });
        expect_near(config, gradients(config, {batch}, {}, {}, values),
                    gradients(config, {batch}, {}, all, values), fp8_rounding);

        std::ranges::fill(batch.targets, masked_target);
        EXPECT_EQ(gradients(config, {batch}), std::vector<float>(ParameterTable(config).size()));
    }
}

// A gain that is 2^20 times too large, before a column that is as much too small, changes nothing in BF16.
TEST_P(Fp8Pass, TheSurveyFindsPlantedOutliers) {
    const Config config = small_qwen3();
    const auto survey = [&](const std::vector<std::pair<std::string, std::string>>& planted) {
        const auto times = [](float factor) {
            return [=](int64_t col, float value) { return col == 7 ? factor * value : value; };
        };
        FlatValues values = seeded_values(config);
        for (const auto& [gain, weight] : planted)
            values = edited(config, edited(config, values, gain, times(0x1p20f)), weight, times(0x1p-20f));
        Rig rig(*backend, type, config, values);
        return survey_fp8(rig.model, random_batch(config, 4, 128)).bf16_sublayers;
    };
    EXPECT_EQ(survey({}), Sublayers());
    EXPECT_EQ(survey({{"blocks.0.attention_norm.weight", "blocks.0.qkv.weight"}}), Sublayers{0});
    EXPECT_EQ(
        survey({{"blocks.0.mlp_norm.weight", "blocks.0.up.weight"}, {"final_norm.weight", "head.weight"}}),
        (Sublayers{1, 4}));
}

INSTANTIATE_TEST_SUITE_P(, Fp8Pass, testing::ValuesIn(fp8_platforms), testing::PrintToStringParamName());

}  // namespace
