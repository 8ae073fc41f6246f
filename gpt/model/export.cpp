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

}  // namespace

void export_model(const fs::path& folder, const Config& config, const FlatValues& values,
                  const fs::path& settings_folder) {
    fs::create_directories(folder);
    write_weights(folder / "model.safetensors", ParameterTable(config), values);

    json generation = json::object();
    const fs::path settings = settings_folder / "generation_config.json";
    if (!settings_folder.empty() && fs::exists(settings))
        generation = JsonFields(read_json(settings), settings).fields;
    generation.update(special_token_fields(config));
    write_file(folder / "generation_config.json", generation.dump(2) + "\n");

    // Last, so that a folder with a config is whole.
    write_file(folder / "config.json", config_json(config));
    sync_folder(folder);
}
