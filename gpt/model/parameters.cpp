#include "gpt/model/parameters.h"

#include <algorithm>

namespace {

// A module's row in the table. Hugging Face may keep it as several, one below the other.
struct Row {
    struct Source {
        const char* name;
        int64_t outputs;
    };
    enum Kind : uint8_t {
        norm,        // starts at one, and does not decay
        lookup,      // a row for each token or position
        projection,  //
        residual     // a projection into the residual stream, which starts smaller in a deeper model
    };

    const char* name;
    Module Modules::* module;
    Kind kind;
    int64_t inputs;
    bool has_bias;
    const char* gpt2_name;
    std::vector<Source> sources;  // the other families' names
};

// clang-format off
std::vector<Row> head_rows(const Config& c) {
    std::vector<Row> rows = {
        {"final_norm", &Modules::final_norm, Row::norm, 1, c.norm() == NormKind::layer, "transformer.ln_f", {{"model.norm", c.width}}}};
    if (!c.tied) rows.push_back(
        {"head", &Modules::head, Row::lookup, c.width, false, "lm_head", {{"lm_head", c.vocab}}});
    return rows;
}

std::vector<Row> block_rows(const Config& c) {
    const bool norm_bias = c.norm() == NormKind::layer;
    std::vector<Row::Source> up = {{"mlp.up_proj", c.hidden}};
    if (is_gated(c.activation())) up.insert(up.begin(), {"mlp.gate_proj", c.hidden});
    std::vector<Row> rows = {
        {"down", &Modules::down, Row::residual, c.hidden, c.mlp_bias, "mlp.c_proj",
         {{"mlp.down_proj", c.width}}},
        {"up", &Modules::up, Row::projection, c.width, c.mlp_bias, "mlp.c_fc",
         up},
        {"mlp_norm", &Modules::mlp_norm, Row::norm, 1, norm_bias, "ln_2",
         {{"post_attention_layernorm", c.width}}},
        {"out", &Modules::out, Row::residual, c.query_width(), c.out_bias, "attn.c_proj",
         {{"self_attn.o_proj", c.width}}},
        {"qkv", &Modules::qkv, Row::projection, c.width, c.qkv_bias, "attn.c_attn",
         {{"self_attn.q_proj", c.query_width()}, {"self_attn.k_proj", c.kv_width()},
          {"self_attn.v_proj", c.kv_width()}}},
        {"attention_norm", &Modules::attention_norm, Row::norm, 1, norm_bias, "ln_1",
         {{"input_layernorm", c.width}}}};
    if (c.qk_norm()) rows.insert(rows.end(), {
        {"query_norm", &Modules::query_norm, Row::norm, 1, false, "", {{"self_attn.q_norm", c.head_size}}},
        {"key_norm", &Modules::key_norm, Row::norm, 1, false, "", {{"self_attn.k_norm", c.head_size}}}});
    return rows;
}

std::vector<Row> embedding_rows(const Config& c) {
    std::vector<Row> rows = {
        {"tokens", &Modules::tokens, Row::lookup, c.width, false, "transformer.wte", {{"model.embed_tokens", c.vocab}}}};
    if (!c.rotary()) rows.push_back(
        {"positions", &Modules::positions, Row::lookup, c.width, false, "transformer.wpe", {{"", c.context}}});
    return rows;
}
// clang-format on

// A row's weight or bias, as yet without a place. The prefixes go before our name and Hugging Face's.
Parameter describe(const Config& config, const Row& row, Tensor Module::* member, const std::string& prefix,
                   const std::string& stored_prefix) {
    const bool bias = member == &Module::bias, matrix = !bias && row.kind != Row::norm;
    const bool gpt2 = config.family == Family::gpt2, transposed = gpt2 && matrix && row.kind != Row::lookup;
    const char* suffix = bias ? ".bias" : ".weight";
    Parameter parameter{
        .name = prefix + row.name + suffix, .decays = matrix, .module = row.module, .member = member};

    int64_t outputs = 0;
    for (const Row::Source& source : row.sources) {
        outputs += source.outputs;
        if (matrix && row.kind != Row::lookup)
            parameter.projections.push_back({source.outputs, row.inputs, row.kind == Row::residual});
    }
    for (const auto [name, rows] : gpt2 ? std::vector<Row::Source>{{row.gpt2_name, outputs}} : row.sources) {
        std::vector<int64_t> shape = {rows};
        if (matrix) shape.insert(transposed ? shape.begin() : shape.end(), row.inputs);
        parameter.parts.push_back(
            {stored_prefix + name + suffix, matrix ? rows * row.inputs : rows, shape, transposed});
    }

    const bool by_token = row.module == &Modules::tokens || row.module == &Modules::head;
    parameter.rows = by_token ? config.padded_vocab() : matrix ? outputs : 1;
    parameter.cols = matrix ? row.inputs : outputs;
    parameter.init_mean = !bias && row.kind == Row::norm ? 1 : 0;
    parameter.init_deviation = matrix ? config.init_deviation : 0;
    if (row.kind == Row::residual) parameter.init_deviation /= std::sqrt(2 * float(config.layers));
    return parameter;
}

void add_stage(ParameterTable& table, const Config& config, const std::vector<Row>& rows,
               const std::string& prefix = "", const std::string& stored_prefix = "") {
    std::vector<Parameter> members;
    for (const Row& row : rows) {
        members.push_back(describe(config, row, &Module::weight, prefix, stored_prefix));
        if (row.has_bias) members.push_back(describe(config, row, &Module::bias, prefix, stored_prefix));
    }
    std::ranges::stable_partition(members, &Parameter::decays);

    const int64_t begin = table.stages.empty() ? 0 : table.size();
    Stage stage{begin, begin, begin};
    for (Parameter& parameter : members) {
        parameter.stage = int(table.stages.size());
        parameter.offset = stage.end;
        stage.end += round_up(parameter.size(), ParameterTable::alignment);
        if (parameter.decays) stage.decay_end = stage.end;
        table.parameters.push_back(std::move(parameter));
    }
    table.stages.push_back(stage);
}

}  // namespace

ParameterTable::ParameterTable(const Config& config) {
    const char* stored_blocks = config.family == Family::gpt2 ? "transformer.h." : "model.layers.";
    add_stage(*this, config, head_rows(config));
    for (int64_t layer = config.layers - 1; layer >= 0; --layer)
        add_stage(*this, config, block_rows(config), concat("blocks.", layer, "."),
                  concat(stored_blocks, layer, "."));
    add_stage(*this, config, embedding_rows(config));
}

int64_t Parameter::unpadded_size() const {
    int64_t total = 0;
    for (const Part& part : parts) total += part.size;
    return total;
}

int64_t ParameterTable::count() const {
    int64_t total = 0;
    for (const Parameter& parameter : parameters) total += parameter.unpadded_size();
    return total;
}

Modules ParameterTable::modules(int stage, Tensor slice) const {
    Modules views;
    for (const Parameter& parameter : std::ranges::equal_range(parameters, stage, {}, &Parameter::stage)) {
        const Tensor flat = slice.col_range(parameter.offset - stages[stage].begin, parameter.size());
        views.*parameter.module.*parameter.member = flat.reshaped(parameter.rows, parameter.cols);
    }
    return views;
}
