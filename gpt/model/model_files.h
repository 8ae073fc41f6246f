// Where models come from, and where they go.
#pragma once

#include <filesystem>

#include "gpt/model/parameters.h"

struct ModelSource {
    Config config;                   // the vocabulary and special tokens may be changed if not `pretrained`
    std::filesystem::path folder;    // where its tokenizer may be; empty for a preset or an llm.c file
    std::vector<std::string> notes;  // lines to show the user
    FlatValues weights;              // absent if the model starts from scratch

    bool pretrained() const { return bool(weights); }
    FlatValues starting_values(uint64_t seed) const {
        return weights ? weights : random_values(ParameterTable(config), seed);
    }
};

// A folder whose weights stay `unopened` needs only its config.json.
enum class Weights : bool { unopened, mapped };

// `name` is a preset, a config.json, a Hugging Face folder or an llm.c model file. Weights are mapped and
// their shapes checked, but not read. A model from scratch is given at least `length` positions; a trained
// one that has learned fewer is refused.
ModelSource open_model(const std::string& name, int64_t length = 0, Weights weights = Weights::mapped);

// Writes a folder that `from_pretrained` loads, asking `values` for one parameter at a time, in the table's
// order. The generation settings in `settings_folder`, if there are any, come along.
void export_model(const std::filesystem::path& folder, const Config& config, const FlatValues& values,
                  const std::filesystem::path& settings_folder = {});
