// Presets, the parameter table, and values on their way into and out of files.
#include <unistd.h>

#include "dev/tests/model_rig.h"
#include "gpt/files.h"
#include "gpt/model/model_files.h"
#include "gpt/model/safetensors.h"

namespace {

TEST(Presets, HaveThePublishedSizes) {
    const std::map<std::string, int64_t> counts = {
        {"gpt2-124m", 124'439'808},      {"gpt2-350m", 354'823'168},     {"gpt2-774m", 774'030'080},
        {"gpt2-1.5b", 1'557'611'200},    {"smollm2-135m", 134'515'008},  {"smollm2-360m", 361'821'120},
        {"smollm2-1.7b", 1'711'376'384}, {"llama2-7b", 6'738'415'616},   {"llama3.2-1b", 1'235'814'400},
        {"llama3.2-3b", 3'212'749'824},  {"llama3.1-8b", 8'030'261'248}, {"qwen2.5-0.5b", 494'032'768},
        {"qwen2.5-1.5b", 1'543'714'304}, {"qwen2.5-3b", 3'085'938'688},  {"qwen2.5-7b", 7'615'616'512},
        {"qwen3-0.6b", 596'049'920},     {"qwen3-1.7b", 1'720'574'976},  {"qwen3-4b", 4'022'468'096},
        {"qwen3-8b", 8'190'735'360},     {"qwen3-160m", 162'151'680},    {"qwen3-124m", 123'554'304}};
    for (const auto& [name, count] : counts)
        EXPECT_EQ(ParameterTable(*find_preset(name)).count(), count) << name;
}

TEST(Presets, SurviveConfigJson) {
    for (const std::string& name : preset_names()) {
        Config config = *find_preset(name);
        EXPECT_TRUE(parse_config(config_json(config), name) == config) << name;
        config.epsilon = std::nextafter(config.epsilon, 1.0f);
        EXPECT_TRUE(parse_config(config_json(config), name) == config) << name;
    }
}

TEST(Presets, GetAsManyPositionsAsRowsNeed) {
    EXPECT_EQ(open_model("gpt2-124m", 64).config.context, 1024);
    EXPECT_EQ(open_model("gpt2-124m", 32768).config.context, 32768);
}

TEST(RandomValues, HaveTheStatedMeanAndDeviation) {
    const ParameterTable table(small_gpt2());
    const std::vector<float> values = all_values(table, random_values(table, 0));
    for (const Parameter& parameter : table.parameters) {
        const auto count = double(parameter.unpadded_size());
        double sum = 0, squares = 0;
        for (const float value : std::span(values).subspan(parameter.offset, parameter.unpadded_size())) {
            sum += value - parameter.init_mean;
            squares += std::pow(value - parameter.init_mean, 2);
        }
        const double tolerance = 4 * parameter.init_deviation / std::sqrt(count);
        EXPECT_NEAR(sum / count, 0, tolerance) << parameter.name;
        EXPECT_NEAR(std::sqrt(squares / count), parameter.init_deviation, tolerance) << parameter.name;
    }
    EXPECT_GT(relative_error(all_values(table, random_values(table, 1)), values), 0.5);
}

// Ranks read only their own shares, which cut parameters anywhere.
TEST(FlatValues, AreTheSameInAnyRangeAndAfterAnExport) {
    const fs::path folder = fs::path(testing::TempDir()) / concat("exported_", getpid());
    std::mt19937 random(0);
    for (const Config& config : {small_gpt2(), small_qwen3()}) {
        const ParameterTable table(config);
        std::vector<float> expected = all_values(table, seeded_values(config));
        expected.resize(2 * expected.size());
        export_model(folder, config, seeded_values(config));
        const ModelSource exported = open_model(folder);
        EXPECT_TRUE(exported.config == config);
        for (int trial = 0; trial < 200; ++trial) {
            const int64_t first = int64_t(random()) % table.size();
            std::vector<float> part(random() % (trial % 2 ? 200 : table.size()), NAN);
            (trial % 4 < 2 ? exported.weights : seeded_values(config))(first, part);
            ASSERT_TRUE(std::equal(part.begin(), part.end(), expected.begin() + first)) << first;
        }
    }
    fs::remove_all(folder);
}

TEST(Safetensors, ReadsEveryKindOfFp16) {
    const std::vector<uint16_t> bits = {0x0000, 0x3c00, 0xc100, 0x7bff, 0x0400,
                                        0x0001, 0x83ff, 0xfc00, 0x7e00};
    std::vector<float> values(bits.size());
    StoredTensor{"F16", {9}, bytes_of(bits)}.read(0, values);
    EXPECT_TRUE(std::isnan(values.back()));
    values.pop_back();
    EXPECT_EQ(values, (std::vector<float>{0, 1, -2.5, 65504, 0x1p-14, 0x1p-24, -0x3ffp-24, -INFINITY}));
}

TEST(Safetensors, RefusesAFileCutAnywhere) {
    const std::string file = safetensors_header({{"a", {2, 3}}, {"b", {1}}}) + std::string(28, 0);
    EXPECT_EQ(parse_safetensors(file, "file").at("a").bytes.size(), 24);
    for (size_t size = 0; size < file.size(); ++size)
        EXPECT_THROW(parse_safetensors(file.substr(0, size), "file"), std::runtime_error) << size;
}

}  // namespace
