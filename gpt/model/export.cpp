// Writing a Hugging Face folder.
#include "gpt/files.h"
#include "gpt/model/json_fields.h"
#include "gpt/model/model_files.h"
#include "gpt/model/safetensors.h"

using nlohmann::json;

namespace {

void transpose(std::span<const float> matrix, int64_t cols, std::vector<float>& result) {
    constexpr int64_t band = 16;  // a cache line of each row at a time
    const int64_t rows = std::ssize(matrix) / cols;
    result.resize(matrix.size());
#pragma omp parallel for
    for (int64_t first = 0; first < cols; first += band)
        for (int64_t row = 0; row < rows; ++row)
            for (int64_t col = first; col < std::min(first + band, cols); ++col)
                result[col * rows + row] = matrix[row * cols + col];
}

void write_weights(const fs::path& path, const ParameterTable& table, const FlatValues& values) {
    std::vector<NamedShape> shapes;
    for (const Parameter& parameter : table.parameters)
        for (const Parameter::Part& part : parameter.parts) shapes.push_back({part.name, part.shape});
    AtomicFile file(path);
    file.write(safetensors_header(shapes));

    // Parts lie end to end in the file as they do in a parameter, and a transposed one is the only one.
    std::vector<float> elements, transposed;
    for (const Parameter& parameter : table.parameters) {
        elements.resize(parameter.unpadded_size());
        values(parameter.offset, elements);
        if (parameter.parts[0].transposed) transpose(elements, parameter.cols, transposed);
        file.write(bytes_of(parameter.parts[0].transposed ? transposed : elements));
    }
    file.commit();
}

void copy_tokenizer(const fs::path& tokenizer, const fs::path& source, const fs::path& folder) {
    for (const char* name :
         {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
          "vocab.json", "merges.txt", "tokenizer.model", "chat_template.jinja"})
        if (fs::exists(source / name)) write_file(folder / name, read_file(source / name));
    if (fs::is_regular_file(tokenizer)) write_file(folder / "tokenizer.json", read_file(tokenizer));

    // Without this, transformers would split text as the model's family does, not as the tokenizer says.
    if (fs::exists(folder / "tokenizer.json") && !fs::exists(folder / "tokenizer_config.json"))
        write_file(folder / "tokenizer_config.json",
                   json{{"tokenizer_class", "PreTrainedTokenizerFast"}}.dump(2) + "\n");
}

}  // namespace

void export_model(const fs::path& folder, const Config& config, const FlatValues& values,
                  const fs::path& tokenizer) {
    fs::create_directories(folder);
    write_weights(folder / "model.safetensors", ParameterTable(config), values);

    json generation = json::object();
    if (!tokenizer.empty()) {
        const fs::path source = fs::is_directory(tokenizer) ? tokenizer : tokenizer.parent_path();
        copy_tokenizer(tokenizer, source, folder);
        const fs::path settings = source / "generation_config.json";
        if (fs::exists(settings)) generation = JsonFields(read_json(settings), settings).fields;
    }
    generation.update(special_token_fields(config));
    write_file(folder / "generation_config.json", generation.dump(2) + "\n");

    // Last, so that a folder with a config is whole.
    write_file(folder / "config.json", config_json(config));
    sync_folder(folder);
}
