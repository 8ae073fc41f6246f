// Config to and from Hugging Face's config.json, in the spellings of transformers 4 and 5.
#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "gpt/files.h"
#include "gpt/model/config.h"
#include "gpt/model/json_fields.h"

using nlohmann::json;

namespace {

// In the order of Family.
constexpr std::array model_types = {"gpt2", "llama", "qwen2", "qwen3"};
constexpr std::array architectures = {"GPT2LMHeadModel", "LlamaForCausalLM", "Qwen2ForCausalLM",
                                      "Qwen3ForCausalLM"};

void read_gpt2(const JsonFields& fields, Config& config) {
    fields.allow_only("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
    fields.allow_only("scale_attn_weights", {true});
    fields.allow_only("scale_attn_by_inverse_layer_idx", {false});
    config.vocab = fields.integer("vocab_size", 50257);
    config.context = fields.integer("max_position_embeddings", fields.integer("n_positions", 1024));
    config.layers = fields.integer("num_hidden_layers", fields.integer("n_layer", 12));
    config.width = fields.integer("hidden_size", fields.integer("n_embd", 768));
    config.hidden = fields.integer("n_inner", 4 * config.width);
    config.heads = config.kv_heads = fields.integer("num_attention_heads", fields.integer("n_head", 12));
    require(config.heads > 0 && config.width % config.heads == 0, fields.origin,
            ": n_head must divide n_embd");
    config.head_size = config.width / config.heads;
    config.qkv_bias = config.out_bias = config.mlp_bias = true;
    config.epsilon = float(fields.positive("layer_norm_epsilon", 1e-5));
}

Rope read_rope(const JsonFields& top, int64_t context) {
    const JsonFields fields = top.object(top.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
    const char* type_key = fields.has("rope_type") ? "rope_type" : "type";
    fields.allow_only(type_key, {"default", "llama3", "yarn"});
    for (const JsonFields& place : {top, fields}) place.allow_only("partial_rotary_factor", {1});
    top.allow_only("rope_interleaved", {false});

    Rope rope{.theta = fields.positive("rope_theta", top.positive("rope_theta", 10000))};
    const std::string type = fields.text(type_key, "default");
    if (type == "default") return rope;
    rope.original_context = top.integer("original_max_position_embeddings",
                                        fields.integer("original_max_position_embeddings", context));
    rope.factor = fields.positive("factor");
    if (type == "llama3") {
        rope.scaling = Rope::Scaling::llama3;
        rope.slow_turns = fields.positive("low_freq_factor");
        rope.fast_turns = fields.positive("high_freq_factor");
    } else {
        fields.allow_only("truncate", {true});
        fields.allow_only("mscale_all_dim", {0});
        rope.scaling = Rope::Scaling::yarn;
        rope.slow_turns = fields.positive("beta_slow", 1);
        rope.fast_turns = fields.positive("beta_fast", 32);
        rope.amplitude = fields.positive("attention_factor", 1 + 0.1 * std::log(std::max(rope.factor, 1.0)));
    }
    require(rope.original_context > 0 && rope.slow_turns < rope.fast_turns, top.origin,
            ": the RoPE scaling needs a positive original context, and a low bound below its high one");
    return rope;
}

// Llama, and the Qwens that descend from it.
void read_llama(const JsonFields& fields, Config& config) {
    const bool llama = config.family == Family::llama, qwen2 = config.family == Family::qwen2;
    fields.allow_only("hidden_act", {"silu", "swish"});
    config.vocab = fields.integer("vocab_size");
    config.context = fields.integer("max_position_embeddings", llama ? 2048 : 32768);
    config.layers = fields.integer("num_hidden_layers");
    config.width = fields.integer("hidden_size");
    config.hidden = fields.integer("intermediate_size");
    config.heads = fields.integer("num_attention_heads");
    config.kv_heads = fields.integer("num_key_value_heads", config.heads);
    config.head_size = fields.integer(
        "head_dim", config.qk_norm() ? 128 : config.width / std::max<int64_t>(config.heads, 1));
    config.out_bias = !qwen2 && fields.flag("attention_bias", false);
    config.qkv_bias = qwen2 || config.out_bias;
    config.mlp_bias = llama && fields.flag("mlp_bias", false);
    config.epsilon = float(fields.positive("rms_norm_eps", 1e-6));
    config.rope = read_rope(fields, config.context);

    if (!llama && fields.integer("max_window_layers", 28) < config.layers)
        fields.allow_only("use_sliding_window", {false});
    if (fields.has("layer_types"))
        for (const json& type : fields.fields.at("layer_types"))
            require(type == "full_attention", fields.origin, ": layer_types has ", type,
                    ", which is not implemented; use a model with full attention");
}

// The double that prints as the float does: 1e-05, rather than 9.999999747378752e-06.
double decimal(float value) {
    std::array<char, 32> digits{};
    std::to_chars(digits.data(), &digits.back(), value);
    return std::stod(digits.data());
}

// transformers 4 ignores `rope_parameters`, whereas both versions read this spelling.
json rope_scaling(const Rope& rope) {
    if (rope.scaling == Rope::Scaling::none) return nullptr;
    json scaling = {{"factor", rope.factor}, {"original_max_position_embeddings", rope.original_context}};
    if (rope.scaling == Rope::Scaling::llama3)
        scaling.update({{"rope_type", "llama3"},
                        {"low_freq_factor", rope.slow_turns},
                        {"high_freq_factor", rope.fast_turns}});
    else
        scaling.update({{"rope_type", "yarn"},
                        {"beta_slow", rope.slow_turns},
                        {"beta_fast", rope.fast_turns},
                        {"attention_factor", rope.amplitude}});
    return scaling;
}

}  // namespace

Config parse_config(std::string_view text, const std::string& origin, std::vector<std::string>* notes) {
    const JsonFields fields(parse_json(text, origin), origin);
    const std::string type = fields.text("model_type");
    fields.allow_only("model_type", {model_types.begin(), model_types.end()});
    for (const char* key : {"quantization_config", "auto_map", "pruned_heads"}) fields.allow_only(key, {});
    fields.allow_only("add_cross_attention", {false});
    fields.allow_only("is_causal", {true});

    Config config{.family = Family(std::ranges::find(model_types, type) - model_types.begin())};
    const bool gpt2 = config.family == Family::gpt2;
    (gpt2 ? read_gpt2 : read_llama)(fields, config);
    config.tied = fields.flag("tie_word_embeddings", gpt2);
    config.init_deviation = float(fields.positive("initializer_range", 0.02));
    check_config(config, origin);

    config.end_tokens = fields.tokens("eos_token_id", config.vocab);
    for (const int32_t token : fields.tokens("bos_token_id", config.vocab)) config.begin_token = token;

    const auto drops = [&](const char* key) { return fields.number(key, gpt2 ? 0.1 : 0) > 0; };
    if (notes && (gpt2 ? drops("attn_pdrop") || drops("embd_pdrop") || drops("resid_pdrop")
                       : drops("attention_dropout")))
        notes->push_back(origin + " asks for dropout; training runs without it");
    return config;
}

std::string config_json(const Config& config) {
    json fields = {{"model_type", model_types[int(config.family)]},
                   {"architectures", json::array({architectures[int(config.family)]})},
                   {"torch_dtype", "float32"},
                   {"vocab_size", config.vocab},
                   {"tie_word_embeddings", config.tied},
                   {"initializer_range", decimal(config.init_deviation)}};
    fields.update(special_token_fields(config));
    if (config.family == Family::gpt2) {
        fields.update({{"n_positions", config.context},
                       {"n_layer", config.layers},
                       {"n_embd", config.width},
                       {"n_inner", config.hidden},
                       {"n_head", config.heads},
                       {"activation_function", "gelu_new"},
                       {"layer_norm_epsilon", decimal(config.epsilon)},
                       {"attn_pdrop", 0.0},
                       {"embd_pdrop", 0.0},
                       {"resid_pdrop", 0.0}});
    } else {
        fields.update({{"max_position_embeddings", config.context},
                       {"num_hidden_layers", config.layers},
                       {"hidden_size", config.width},
                       {"intermediate_size", config.hidden},
                       {"num_attention_heads", config.heads},
                       {"num_key_value_heads", config.kv_heads},
                       {"head_dim", config.head_size},
                       {"hidden_act", "silu"},
                       {"rms_norm_eps", decimal(config.epsilon)},
                       {"rope_theta", config.rope.theta},
                       {"rope_scaling", rope_scaling(config.rope)}});
        if (config.family != Family::qwen2) fields["attention_bias"] = config.out_bias;
        if (config.family == Family::llama) fields["mlp_bias"] = config.mlp_bias;
    }
    return fields.dump(2) + "\n";
}

json special_token_fields(const Config& config) {
    json fields = {{"bos_token_id", nullptr}, {"eos_token_id", nullptr}};
    if (config.begin_token) fields["bos_token_id"] = *config.begin_token;
    if (config.end_tokens.size() == 1) fields["eos_token_id"] = config.end_tokens[0];
    if (config.end_tokens.size() > 1) fields["eos_token_id"] = config.end_tokens;
    return fields;
}
