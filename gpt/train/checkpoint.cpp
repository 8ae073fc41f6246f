#include "gpt/train/checkpoint.h"

#include <format>
#include <future>
#include <nlohmann/json.hpp>

#include "gpt/model/safetensors.h"

using nlohmann::json;

// These names are the file format. A later version may add to them, but must go on reading these.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progress, step, updates, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fp8State, bf16_sublayers, peaks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Recipe, seq, step_tokens, steps, seed, schedule, warmup, lr, final_lr,
                                   weight_decay, clip, beta1, beta2, optimizer, short_steps, momentum,
                                   embedding_rate, head_rate, vector_rate, residual_rate)

namespace {

constexpr int format_version = 2;

// Format 1 knew only AdamW, with one rate for all parameters.
json upgraded(json record) {
    if (record.at("version") == 1)
        record.at("recipe").update({{"optimizer", "adamw"},
                                    {"short_steps", 0},
                                    {"momentum", 0.0},
                                    {"embedding_rate", 1.0},
                                    {"head_rate", 1.0},
                                    {"vector_rate", 1.0},
                                    {"residual_rate", 1.0}});
    return record;
}

// The table, less the parameters that do not have this kind of state.
ParameterTable stored_table(const RunIdentity& run, size_t kind) {
    ParameterTable table(run.config);
    if (run.recipe.muon() && kind >= muon_state_kinds)
        std::erase_if(table.parameters,
                      [](const Parameter& parameter) { return !parameter.projections.empty(); });
    return table;
}

// checkpoint.json opens with the checksum of all that follows, in a field of fixed width.
std::string seal(std::string_view rest) { return std::format(R"({{"crc32": "{:08x}",)", crc_of(rest)); }

fs::path state_file(const fs::path& folder, size_t kind) {
    return folder / concat(state_names[kind], ".safetensors");
}

std::vector<int64_t> stored_shape(const Parameter& parameter) {
    return {parameter.unpadded_size() / parameter.cols, parameter.cols};
}

[[noreturn]] void fail_damaged(const fs::path& file, const std::string& how) {
    fail(file.string(), " is damaged (", how, "): restore it, or remove ", file.parent_path().string(),
         " to resume from the checkpoint before");
}

Fp8State parse_fp8(const json& fields, const fs::path& path) {
    const auto is_peak = [](const json& peak) {
        return peak >= 0 && peak <= std::numeric_limits<float>::max();
    };
    if (!std::ranges::all_of(fields.at("bf16_sublayers"), &json::is_number_unsigned) ||
        !std::ranges::all_of(fields.at("peaks"), is_peak))
        fail_damaged(path, "an FP8 value is out of range");
    return fields;
}

FlatValues map_state(const fs::path& path, uint32_t expected, const ParameterTable& table) {
    if (!fs::exists(path)) fail_damaged(path, "it is missing");
    const auto file = std::make_shared<const MappedFile>(path);
    if (crc_of(file->bytes()) != expected) fail_damaged(path, "its checksum is wrong");
    const std::map<std::string, StoredTensor> tensors = parse_safetensors(file->bytes(), path.string());
    for (const Parameter& parameter : table.parameters) {
        const auto found = tensors.find(parameter.name);
        if (found == tensors.end() || found->second.dtype != "F32" ||
            found->second.shape != stored_shape(parameter))
            fail_damaged(path, "it lacks " + parameter.name);
    }
    return flatten(table,
                   [file, tensors](const Parameter& parameter, int64_t first, std::span<float> values) {
                       tensors.at(parameter.name).read(first, values);
                   });
}

uint32_t write_state(const fs::path& path, const ParameterTable& table, const FlatValues& values) {
    AtomicFile file(path);
    uint32_t sum = 0;
    const auto write = [&](std::string_view bytes) {
        sum = crc_of(bytes, sum);
        file.write(bytes);
    };
    std::vector<NamedShape> shapes;
    shapes.reserve(table.parameters.size());
    for (const Parameter& parameter : table.parameters)
        shapes.push_back({parameter.name, stored_shape(parameter)});
    write(safetensors_header(shapes));
    std::vector<float> part;
    for (const Parameter& parameter : table.parameters)
        for (int64_t done = 0; done < parameter.unpadded_size(); done += std::ssize(part)) {
            part.resize(std::min<int64_t>(parameter.unpadded_size() - done, 1 << 20));
            values(parameter.offset + done, part);
            write(bytes_of(part));
        }
    file.commit();
    return sum;
}

}  // namespace

void write_checkpoint(const fs::path& folder, const RunIdentity& run, const Progress& progress,
                      const StateValues& state) {
    std::array<std::future<uint32_t>, state_names.size()> written;
    for (size_t kind = 0; kind < state.size(); ++kind)
        written[kind] = std::async(std::launch::async, write_state, state_file(folder, kind),
                                   stored_table(run, kind), state[kind]);

    json record = {{"version", format_version}, {"progress", progress},
                   {"recipe", run.recipe},      {"config", json::parse(config_json(run.config))},
                   {"data", run.data},          {"date", run.date}};
    if (progress.fp8) record["fp8"] = *progress.fp8;
    if (!run.plan.empty()) record["plan"] = json::parse(run.plan);
    for (size_t kind = 0; kind < state.size(); ++kind)
        record["checksums"][state_names[kind]] = written[kind].get();
    const std::string rest = record.dump(1).substr(1) + "\n";
    write_file(folder / "checkpoint.json", seal(rest) + rest);
}

Checkpoint read_checkpoint(const fs::path& folder) {
    const fs::path path = folder / "checkpoint.json";
    if (!fs::exists(path)) fail_damaged(path, "it is missing");
    return parse_checkpoint(read_file(path), folder);
}

Checkpoint parse_checkpoint(std::string_view text, const fs::path& folder) {
    const fs::path path = folder / "checkpoint.json";
    if (!text.starts_with(seal(text.substr(std::min(seal("").size(), text.size())))))
        fail_damaged(path, "its checksum is wrong");
    json record = parse_json(text, path.string());
    try {
        require(record.at("version") <= format_version, path.string(), " has format version ",
                record.at("version"), ": resume it with the newer train_gpt that wrote it");
        record = upgraded(record);
        // Converting a huge fraction to an integer is undefined, so counts must be written as integers.
        json blank = {{"progress", Progress()}, {"recipe", Recipe()}};
        for (const auto& name : state_names) blank["checksums"][name] = 0;
        for (const char* part : {"progress", "recipe", "checksums"})
            for (const auto& [key, value] : record.at(part).items())
                if (value.is_number_float() && blank.at(part).value(key, json()).is_number_integer())
                    fail_damaged(path, "a count is not a whole number");
        Checkpoint checkpoint{
            folder,
            {parse_config(record.at("config").dump(), path.string()), record.at("recipe"), record.at("data"),
             record.value("date", ""), record.value("plan", json()).dump()},
            record.at("progress")};
        for (size_t kind = 0; kind < state_names.size(); ++kind)
            checkpoint.checksums[kind] = record.at("checksums").at(state_names[kind]);
        if (record.contains("fp8")) checkpoint.progress.fp8 = parse_fp8(record["fp8"], path);
        const Recipe& recipe = checkpoint.run.recipe;
        if (recipe.seq < 1 || recipe.step_tokens < 1 || checkpoint.progress.step < 0)
            fail_damaged(path, "a count is out of range");
        return checkpoint;
    } catch (const json::exception& error) {
        fail_damaged(path, error.what());
    }
}

void Checkpoint::check_continued_by(const RunIdentity& now) const {
    const auto same = [&](const std::string& what, const auto& then, const auto& asked) {
        require(then == asked, folder.string(), " was trained with ", what, " ", then, ", not ", asked,
                ": resume with the run's own flags, or start a new run in another --out");
    };
    same("--seq", run.recipe.seq, now.recipe.seq);
    same("--step-tokens", run.recipe.step_tokens, now.recipe.step_tokens);
    same("--optimizer", run.recipe.optimizer, now.recipe.optimizer);
    same("--seed", run.recipe.seed, now.recipe.seed);
    const json then = json::parse(config_json(run.config)), asked = json::parse(config_json(now.config));
    for (const json* config : {&then, &asked})
        for (const auto& [key, value] : config->items())
            same("a model whose " + key + " is", then.value(key, json()), asked.value(key, json()));
    same("other data:", run.data, now.data);
    require(progress.step <= now.recipe.steps, folder.string(), " is already past step ", now.recipe.steps,
            ": ask for more --steps");
}

StateValues Checkpoint::state() const {
    std::array<std::future<FlatValues>, state_names.size()> mapped;
    for (size_t kind = 0; kind < mapped.size(); ++kind)
        mapped[kind] = std::async(std::launch::async, map_state, state_file(folder, kind), checksums[kind],
                                  stored_table(run, kind));
    return {mapped[0].get(), mapped[1].get(), mapped[2].get()};
}
