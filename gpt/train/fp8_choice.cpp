#include "gpt/train/fp8_choice.h"

#include <format>
#include <nlohmann/json.hpp>

#include "gpt/model/fp8_survey.h"
#include "gpt/model/idle_backend.h"

namespace {

// Some of the first step's text, in which every token counts, prompts included.
Batch sample_of(const Job& job) {
    constexpr int64_t tokens = 256;
    const Dataset& data = *job.inputs.train;
    const int64_t count = std::min(ceil_div(tokens, job.recipe.seq), data.rows());
    const Batch rows = data.batch(data.shuffled_rows(job.recipe.seed, 0, count));
    Batch sample{rows.rows, std::min(tokens, rows.length)};
    for (int64_t row = 0; row < rows.rows; ++row) {
        for (int32_t i = 0; i < sample.length; ++i) {
            const int64_t at = row * rows.length + i;
            sample.inputs.push_back(rows.inputs[at]);
            sample.targets.push_back(i + 1 < rows.length ? rows.inputs[at + 1] : rows.targets[at]);
            sample.positions.push_back(i);
        }
    }
    return sample;
}

// This rehearses a pass in each type. A mixed one takes no more, since sublayers give their scratch back.
int64_t survey_bytes(const Config& config, const Batch& sample, const Hardware& hardware) {
    IdleBackend idle(hardware.device);
    Arena counting;
    Model model(idle, counting, config, counting.take(hardware.type, 1, ParameterTable(config).size()),
                sample.length);
    survey_fp8(model, sample);
    return counting.peak();
}

std::string describe(const Fp8Survey& survey, const Config& config) {
    std::string text = std::format("FP8 moves a token's loss by {:.3f}", survey.harm);
    if (survey.bf16_sublayers.empty()) return text;

    std::array<std::string, 3> spared;  // the layers of each kind
    for (const int64_t sublayer : survey.bf16_sublayers) {
        const bool head = sublayer + 1 == sublayer_count(config);
        std::string& list = spared[head ? 2 : sublayer % 2];
        if (list.empty()) list = head ? ", the head" : sublayer % 2 ? ", MLP" : ", attention";
        if (!head) list += concat(' ', sublayer / 2);
    }
    return std::format("{}, or by {:.3f} now that these stay in BF16:{}", text, survey.harm_left,
                       (spared[0] + spared[1] + spared[2]).substr(1));
}

}  // namespace

void choose_bf16_sublayers(Job& job, const std::optional<Checkpoint>& resumed, Backend& device,
                           const Hardware& hardware, const Ranks& ranks) {
    if (resumed ? resumed->progress.fp8.has_value() : !job.inputs.model.pretrained()) return;

    const Config& config = job.config();
    const Batch sample = sample_of(job);
    const int64_t bytes = survey_bytes(config, sample, hardware);
    if (bytes > hardware.arena_room()) return;  // nor will training fit, which the planner explains
    hardware.check_free(device, bytes, ranks);

    Fp8Survey survey;
    if (ranks.rank() == 0) {
        Arena arena(device, bytes);
        const Tensor weights = arena.take(hardware.type, 1, ParameterTable(config).size());
        upload_values(device, resumed ? resumed->state()[0] : job.inputs.model.weights, weights);
        Model model(device, arena, config, weights, sample.length);
        survey = survey_fp8(model, sample);
        say(ranks, describe(survey, config));
    }
    nlohmann::json::parse(ranks.exchange(nlohmann::json(survey.bf16_sublayers).dump())[0])
        .get_to(job.bf16_sublayers);
}
