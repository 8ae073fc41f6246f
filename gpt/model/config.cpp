#include "gpt/model/config.h"

#include <algorithm>
#include <numbers>

namespace {

// The published shapes. A family's function adds what its members share.
struct Shape {
    int64_t layers, width, heads, kv_heads, hidden;
    bool tied;
};

Config shaped(Family family, int64_t vocab, int64_t context, Shape shape, int32_t begin_token,
              int32_t end_token) {
    return {.family = family,
            .vocab = vocab,
            .context = context,
            .layers = shape.layers,
            .width = shape.width,
            .hidden = shape.hidden,
            .heads = shape.heads,
            .kv_heads = shape.kv_heads,
            .tied = shape.tied,
            .begin_token = begin_token,
            .end_tokens = {end_token}};
}

Config gpt2(int64_t layers, int64_t width, int64_t heads) {
    Config config =
        shaped(Family::gpt2, 50257, 1024, {layers, width, heads, heads, 4 * width, true}, 50256, 50256);
    config.qkv_bias = config.out_bias = config.mlp_bias = true;
    return config;
}

Config smollm2(Shape shape, double theta) {
    Config config = shaped(Family::llama, 49152, 8192, shape, 0, 0);
    config.rope.theta = theta;
    return config;
}

Config llama3(Shape shape, double factor) {
    Config config = shaped(Family::llama, 128256, 131072, shape, 128000, 128001);
    config.rope = {500000, Rope::Scaling::llama3, factor, 8192, 1, 4};
    return config;
}

Config qwen(Family family, Shape shape, int64_t vocab = 151936) {
    Config config = shaped(family, vocab, 32768, shape, 151643, 151643);
    config.epsilon = 1e-6f;
    config.rope.theta = 1000000;
    config.qkv_bias = family == Family::qwen2;
    if (family == Family::qwen3) config.head_size = 128;
    return config;
}

// Not a published model: GPT-2 124M's depth, width and vocabulary with Qwen3's block.
Config small_qwen3(bool tied) {
    Config config = shaped(Family::qwen3, 50257, 1024, {12, 768, 6, 6, 2048, tied}, 50256, 50256);
    config.epsilon = 1e-6f;
    return config;
}

std::vector<std::pair<std::string, Config>> presets() {
    return {
        {"tiny", shaped(Family::llama, 257, 256, {2, 128, 2, 2, 256, true}, 256, 256)},
        {"gpt2-124m", gpt2(12, 768, 12)},
        {"gpt2-350m", gpt2(24, 1024, 16)},
        {"gpt2-774m", gpt2(36, 1280, 20)},
        {"gpt2-1.5b", gpt2(48, 1600, 25)},
        {"gpt2-2.7b", gpt2(32, 2560, 20)},
        {"smollm2-135m", smollm2({30, 576, 9, 3, 1536, true}, 100000)},
        {"smollm2-360m", smollm2({32, 960, 15, 5, 2560, true}, 100000)},
        {"smollm2-1.7b", smollm2({24, 2048, 32, 32, 8192, true}, 130000)},
        {"llama2-7b", shaped(Family::llama, 32000, 4096, {32, 4096, 32, 32, 11008, false}, 1, 2)},
        {"llama3.2-1b", llama3({16, 2048, 32, 8, 8192, true}, 32)},
        {"llama3.2-3b", llama3({28, 3072, 24, 8, 8192, true}, 32)},
        {"llama3.1-8b", llama3({32, 4096, 32, 8, 14336, false}, 8)},
        {"qwen2.5-0.5b", qwen(Family::qwen2, {24, 896, 14, 2, 4864, true})},
        {"qwen2.5-1.5b", qwen(Family::qwen2, {28, 1536, 12, 2, 8960, true})},
        {"qwen2.5-3b", qwen(Family::qwen2, {36, 2048, 16, 2, 11008, true})},
        {"qwen2.5-7b", qwen(Family::qwen2, {28, 3584, 28, 4, 18944, false}, 152064)},
        {"qwen3-124m", small_qwen3(true)},
        {"qwen3-160m", small_qwen3(false)},
        {"qwen3-0.6b", qwen(Family::qwen3, {28, 1024, 16, 8, 3072, true})},
        {"qwen3-1.7b", qwen(Family::qwen3, {28, 2048, 16, 8, 6144, true})},
        {"qwen3-4b", qwen(Family::qwen3, {36, 2560, 32, 8, 9728, true})},
        {"qwen3-8b", qwen(Family::qwen3, {36, 4096, 32, 8, 12288, false})},
    };
}

// How much of a pair's own frequency is kept, from 0 (wholly slowed) to 1.
double kept_share(const Rope& rope, int64_t head_size, int64_t pair, double frequency) {
    const double first_turns = double(rope.original_context) / (2 * std::numbers::pi);
    switch (rope.scaling) {
    case Rope::Scaling::llama3:  // blends by the number of turns
        return std::clamp((first_turns * frequency - rope.slow_turns) / (rope.fast_turns - rope.slow_turns),
                          0.0, 1.0);
    case Rope::Scaling::yarn: {  // blends by the pair's index
        const auto pair_with = [&](double turns) {
            return double(head_size) / 2 * std::log(first_turns / turns) / std::log(rope.theta);
        };
        const double fast = std::max(std::floor(pair_with(rope.fast_turns)), 0.0);
        const double slow = std::min(std::ceil(pair_with(rope.slow_turns)), double(head_size - 1));
        return 1 - std::clamp((double(pair) - fast) / (slow == fast ? 0.001 : slow - fast), 0.0, 1.0);
    }
    default:
        return 1;
    }
}

}  // namespace

std::vector<std::string> preset_names() {
    std::vector<std::string> names;
    for (const auto& [name, config] : presets()) names.push_back(name);
    return names;
}

std::optional<Config> find_preset(std::string_view name) {
    for (const auto& [preset_name, config] : presets())
        if (preset_name == name) return config;
    return {};
}

void check_config(const Config& config, const std::string& origin) {
    const auto check = [&](const char* what, int64_t value, int64_t multiple, int64_t limit) {
        require(value >= 1 && value <= limit, origin, ": the ", what, " is ", value,
                "; it must be from 1 to ", limit);
        require(value % multiple == 0, origin, ": the ", what, " is ", value, "; it must be a multiple of ",
                multiple);
    };
    check("vocabulary size", config.vocab, 1, 1 << 24);
    check("context length", config.context, 1, 1 << 24);
    check("number of layers", config.layers, 1, 1024);
    check("width", config.width, 8, 1 << 16);
    check("MLP's width", config.hidden, 8, 1 << 20);
    check("number of key/value heads", config.kv_heads, 1, 1024);
    check("number of heads", config.heads, config.kv_heads, 1024);
    check("head size", config.head_size, 8, 128);
}

void check_tokens(const Config& config, std::span<const int32_t> tokens) {
    for (const int32_t token : tokens)
        require(token >= 0 && token < config.vocab, "token ", token, " is outside the model's vocabulary of ",
                config.vocab, "; use the model's own tokenizer");
}

// Two operations for each weight that a token meets in a matmul, and twice that in backward. Attention counts
// as the whole square, as llm.c and the PaLM paper count it.
double Config::training_flops(int64_t length) const {
    const int64_t block =
        width * (qkv_width() + query_width() + up_width() + hidden) + 2 * length * query_width();
    return 6.0 * double(layers * block + vocab * width);
}

std::vector<float> rotary_angles(const Config& config, int64_t positions) {
    const Rope& rope = config.rope;
    const int64_t pairs = config.head_size / 2;
    std::vector<float> frequencies(pairs), angles(positions * config.head_size);
    for (int64_t pair = 0; pair < pairs; ++pair) {
        const double frequency = std::pow(rope.theta, -double(pair) / double(pairs));
        const double kept = kept_share(rope, config.head_size, pair, frequency);
        frequencies[pair] = float(frequency * (kept + (1 - kept) / rope.factor));
    }
#pragma omp parallel for
    for (int64_t position = 0; position < positions; ++position) {
        float* row = &angles[position * config.head_size];
        for (int64_t pair = 0; pair < pairs; ++pair) {
            const float angle =
                float(position) * frequencies[pair];  // FP32, as the published models were trained
            row[pair] = float(rope.amplitude) * std::cos(angle);
            row[pairs + pair] = float(rope.amplitude) * std::sin(angle);
        }
    }
    return angles;
}
