// Opening presets, configs, Hugging Face folders and llm.c model files.
#include <array>
#include <ranges>
#include <set>

#include "gpt/files.h"
#include "gpt/model/json_fields.h"
#include "gpt/model/model_files.h"
#include "gpt/model/safetensors.h"

using nlohmann::json;

namespace {

// Mapped weight files, and their tensors under the names that the parameter table's parts have.
struct StoredModel {
    std::vector<MappedFile> files;
    std::map<std::string, StoredTensor> tensors;
    bool transposes = true;  // the parts that Hugging Face does
};

// Elements from `first` on, of the transpose of `stored`.
void read_transposed(const StoredTensor& stored, int64_t first, std::span<float> values) {
    const int64_t cols = stored.shape[0], rows = stored.shape[1], count = std::ssize(values);
    const int64_t first_row = first / cols;
    std::vector<float> column(ceil_div(first + count, cols) - first_row);
    for (int64_t col = 0; col < cols; ++col) {
        stored.read(col * rows + first_row, column);
        int64_t index = first_row * cols + col - first;
        for (const float value : column) {
            if (index >= 0 && index < count) values[index] = value;
            index += cols;
        }
    }
}

FlatValues stored_values(const ParameterTable& table, StoredModel model) {
    return flatten(table, [stored = std::make_shared<StoredModel>(std::move(model))](
                              const Parameter& parameter, int64_t first, std::span<float> values) {
        for (const Parameter::Part& part : parameter.parts) {
            const int64_t count = std::clamp<int64_t>(part.size - first, 0, std::ssize(values));
            const StoredTensor& tensor = stored->tensors.at(part.name);
            if (count > 0 && part.transposed && stored->transposes)
                read_transposed(tensor, first, values.first(count));
            else if (count > 0)
                tensor.read(first, values.first(count));
            values = values.subspan(count);
            first = std::max<int64_t>(first - part.size, 0);
        }
    });
}

std::set<fs::path> weight_files(const fs::path& folder) {
    const fs::path single = folder / "model.safetensors", index = folder / "model.safetensors.index.json";
    if (fs::exists(single)) return {single};
    require(
        fs::exists(index) || !fs::exists(folder / "pytorch_model.bin"), folder.string(),
        " holds its weights as a Python pickle; save them as safetensors with transformers' save_pretrained");
    require(fs::exists(index), folder.string(),
            " has no model.safetensors; download it, or train from scratch with --model ",
            (folder / "config.json").string());
    const JsonFields shards = JsonFields(read_json(index), index).object("weight_map");
    std::set<fs::path> paths;
    for (const auto& entry : shards.fields.items()) {
        const fs::path name = shards.text(entry.key());
        require(name == name.filename(), index.string(), " names ", name,
                ", outside its folder; download it again");
        paths.insert(folder / name);
    }
    return paths;
}

// Tables that old versions of transformers saved with the weights, though they are not learned.
bool is_constant(const std::string& name) {
    return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
           name.ends_with(".rotary_emb.inv_freq");
}

FlatValues open_safetensors(const fs::path& folder, const Config& config) {
    const std::string origin = folder.string();
    StoredModel model;
    std::map<std::string, StoredTensor> unused;
    for (const fs::path& path : weight_files(folder))
        unused.merge(parse_safetensors(model.files.emplace_back(path).bytes(), path));

    const ParameterTable table(config);
    for (const Parameter& parameter : table.parameters) {
        for (const Parameter::Part& part : parameter.parts) {
            auto found = unused.extract(part.name);
            if (!found)
                found = unused.extract(part.name.substr(part.name.find('.') + 1));  // saved without its head
            require(bool(found), origin, " lacks the tensor ", part.name,
                    " that its config.json calls for; download it again");
            const StoredTensor& tensor = model.tensors[part.name] = found.mapped();
            require(tensor.is_float(), origin, " stores ", part.name, " as ", json(tensor.dtype),
                    "; use weights in FP32, BF16 or FP16");
            require(tensor.shape == part.shape, origin, " stores ", part.name, " as ", json(tensor.shape),
                    ", but its config.json calls for ", json(part.shape),
                    "; use the config that came with the weights");
        }
    }

    // A tied head may be stored a second time. One that was trained apart differs from its first rows on.
    if (const auto head = unused.extract("lm_head.weight")) {
        const Parameter& tokens = *std::ranges::find(table.parameters, &Modules::tokens, &Parameter::module);
        require(head.mapped().bytes.substr(0, 1 << 16) ==
                    model.tensors[tokens.parts[0].name].bytes.substr(0, 1 << 16),
                origin,
                " stores a head that differs from its embedding; set tie_word_embeddings to false in its "
                "config.json");
    }
    for (const auto& [name, tensor] : unused)
        require(is_constant(name), origin, " has a tensor ", json(name),
                " that its config.json gives no place; use a plain causal language model");
    return stored_values(table, std::move(model));
}

ModelSource open_config(const fs::path& path) {
    ModelSource source{.folder = path.has_parent_path() ? path.parent_path() : "."};
    const std::string text = read_file(path);
    refuse_failed_download(path, text);
    source.config = parse_config(text, path, &source.notes);
    return source;
}

// Fails, with the way to its model, if a path that holds none is a run's folder, its model/ or a checkpoint.
void refuse_part_of_run(const fs::path& path) {
    require(!fs::exists(path / "model/config.json"), path.string(), " is a run's folder; its model is ",
            (path / "model").string());
    const fs::path folder = (path / "").parent_path(),
                   run = folder.filename() == "model" ? folder.parent_path() : folder;
    require(!fs::exists(run / "checkpoints") && !fs::exists(path / "checkpoint.json"), path.string(),
            " holds no exported model; to export a run's newest checkpoint, repeat its command with "
            "--resume, and --steps set to that checkpoint's step");
}

ModelSource open_folder(const fs::path& folder, Weights weights) {
    const fs::path config = folder / "config.json", generation = folder / "generation_config.json";
    if (!fs::exists(config)) refuse_part_of_run(folder);
    require(fs::exists(config), folder.string(), " has no config.json; give a Hugging Face model's folder");
    ModelSource source = open_config(config);
    std::vector<int32_t>& ends = source.config.end_tokens;
    if (fs::exists(generation))
        for (const int32_t token :
             JsonFields(read_json(generation), generation).tokens("eos_token_id", source.config.vocab))
            if (!std::ranges::contains(ends, token)) ends.push_back(token);
    source.weights = [](int64_t, std::span<float>) { fail("internal error: the weights are unopened"); };
    if (weights == Weights::mapped) source.weights = open_safetensors(folder, source.config);
    return source;
}

// After 256 words of header come GPT-2's tensors in this order, each with all its layers together.
constexpr std::array llmc_order = {"tokens.weight",       "positions.weight", "attention_norm.weight",
                                   "attention_norm.bias", "qkv.weight",       "qkv.bias",
                                   "out.weight",          "out.bias",         "mlp_norm.weight",
                                   "mlp_norm.bias",       "up.weight",        "up.bias",
                                   "down.weight",         "down.bias",        "final_norm.weight",
                                   "final_norm.bias"};

ModelSource open_llmc(const fs::path& path) {
    struct Header {
        int32_t magic, version, context, vocab, layers, heads, width, padded_vocab;
    } header{};
    const std::string origin = path.string();
    StoredModel model{.transposes = false};
    const std::string_view file = model.files.emplace_back(path).bytes();
    file.copy(reinterpret_cast<char*>(&header), sizeof header);
    refuse_failed_download(path, file.substr(0, 1024));
    require(header.magic == 20240326, origin,
            " is not an llm.c model file; for a Hugging Face model, give its folder");
    require(header.version == 3 || header.version == 5, origin, " is an llm.c model of version ",
            header.version, "; export it again as version 3 (FP32) or 5 (BF16)");
    require(header.padded_vocab >= header.vocab, origin, " has a damaged header; download it again");

    const json fields = {{"model_type", "gpt2"},       {"n_positions", header.context},
                         {"vocab_size", header.vocab}, {"n_layer", header.layers},
                         {"n_head", header.heads},     {"n_embd", header.width},
                         {"bos_token_id", 50256},      {"eos_token_id", 50256}};
    const Config config = parse_config(fields.dump(), origin);
    const ParameterTable table(config);
    const bool fp32 = header.version == 3;
    size_t offset = 256 * sizeof(int32_t);
    for (const char* name : llmc_order) {
        for (const Parameter& parameter : table.parameters | std::views::reverse) {
            if (!parameter.name.ends_with(name)) continue;
            const int64_t rows = parameter.module == &Modules::tokens ? header.padded_vocab : parameter.rows;
            const size_t bytes = rows * parameter.cols * (fp32 ? 4 : 2);
            require(offset + bytes <= file.size(), origin, " is cut short; download it again");
            model.tensors[parameter.parts[0].name] = {fp32 ? "F32" : "BF16", {}, file.substr(offset, bytes)};
            offset += bytes;
        }
    }
    require(offset == file.size(), origin, " is longer than its header says; download it again");
    return {.config = config, .weights = stored_values(table, std::move(model))};
}

// A folder wins over a preset of the same name, so that random weights never replace downloaded ones.
ModelSource open_any(const std::string& name, Weights weights) {
    const std::optional<Config> preset = find_preset(name);
    if (preset && !fs::exists(fs::path(name) / "config.json")) return {*preset};
    if (fs::is_directory(name)) return open_folder(name, weights);
    if (fs::exists(name)) return name.ends_with(".json") ? open_config(name) : open_llmc(name);
    refuse_part_of_run(name);
    std::string names;
    for (const std::string& preset_name : preset_names()) names += " " + preset_name;
    fail("there is no model ", name,
         "; give a downloaded Hugging Face folder, a config.json, an llm.c model file, or a preset:", names);
}

}  // namespace

ModelSource open_model(const std::string& name, int64_t length, Weights weights) {
    ModelSource source = open_any(name, weights);
    const int64_t context = source.config.context;
    if (length <= context) return source;
    if (source.pretrained()) {
        require(source.config.rotary(), name, " has learned only ", context, " positions; use --seq ",
                context, " or less");
        source.notes.push_back(concat(name, " was made for ", context, " positions, and rows have ", length));
    }
    source.config.context = length;
    check_config(source.config, name);
    return source;
}
