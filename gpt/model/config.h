// A model's shape, and the few choices that tell one family from another.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/ops.h"

// By Hugging Face's `model_type`: SmolLM2 is a Llama, and Qwen2.5 a Qwen2.
enum class Family : uint8_t { gpt2, llama, qwen2, qwen3 };

// Rotary frequencies, and how they are slowed down for a longer context than the model first had.
struct Rope {
    enum class Scaling : uint8_t { none, llama3, yarn };

    double theta = 10000;
    Scaling scaling = Scaling::none;
    double factor = 1;
    int64_t original_context = 0;
    // Pairs that turn fewer times than `slow_turns` in the original context are slowed by the whole factor,
    // and those that turn more than `fast_turns` not at all.
    double slow_turns = 0, fast_turns = 0;
    double amplitude = 1;  // multiplies cosines and sines

    bool operator==(const Rope&) const = default;
};

struct Config {
    Family family = Family::gpt2;
    int64_t vocab = 0, context = 0;
    int64_t layers = 0, width = 0, hidden = 0;
    int64_t heads = 0, kv_heads = heads, head_size = heads ? width / heads : 0;
    bool tied = true;  // the head is the embedding
    bool qkv_bias = false, out_bias = false, mlp_bias = false;
    float epsilon = 1e-5f;
    float init_deviation = 0.02f;
    Rope rope = {};
    std::optional<int32_t> begin_token = {};
    std::vector<int32_t> end_tokens = {};  // generation stops at any of them

    NormKind norm() const { return family == Family::gpt2 ? NormKind::layer : NormKind::rms; }
    Activation activation() const { return family == Family::gpt2 ? Activation::gelu : Activation::swiglu; }
    bool rotary() const { return family != Family::gpt2; }  // otherwise positions are learned
    bool qk_norm() const { return family == Family::qwen3; }

    int64_t padded_vocab() const { return round_up(vocab, 128); }
    int64_t query_width() const { return heads * head_size; }
    int64_t kv_width() const { return kv_heads * head_size; }
    int64_t qk_width() const { return query_width() + kv_width(); }
    int64_t qkv_width() const { return qk_width() + kv_width(); }
    int64_t up_width() const { return is_gated(activation()) ? 2 * hidden : hidden; }

    // Forward and backward, for a token in a row of `length`. Recomputation is not counted.
    double training_flops(int64_t length) const;

    bool operator==(const Config&) const = default;
};

std::vector<std::string> preset_names();
std::optional<Config> find_preset(std::string_view name);

// Refuses a shape that the kernels cannot run. `origin` names it in the message.
void check_config(const Config& config, const std::string& origin);
void check_tokens(const Config& config, std::span<const int32_t> tokens);

// To and from the text of a Hugging Face config.json. A feature that is not implemented is refused by name;
// one that is left out on purpose adds a line for the user to `notes`.
std::string config_json(const Config& config);
Config parse_config(std::string_view text, const std::string& origin,
                    std::vector<std::string>* notes = nullptr);

// FP32 [positions, head_size], as Rotary::angles.
std::vector<float> rotary_angles(const Config& config, int64_t positions);
