// The command line. Whatever is optional here has a default that depends on the model, the data or the card.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

enum class Command : uint8_t { train, eval, sample, tokenize };

// The flags that decide what a run computes. See Recipe.
struct RecipeFlags {
    std::optional<int64_t> seq, step_tokens, steps, warmup, short_steps, seed;
    std::optional<double> epochs, lr, final_lr, weight_decay, clip, beta1, beta2;
    std::optional<std::string> schedule, optimizer;
};

// The flags that decide how it is computed, which changes results only by rounding. The planner settles
// whichever are absent. See Plan.
struct PlanFlags {
    std::optional<double> memory;  // GiB
    std::optional<int64_t> batch, head_tile, mlp_tile;
    std::optional<std::string> recompute, sum_on;
    std::optional<double> bucket_mib, offload_share;
    bool offload = false, no_offload = false;
};

struct SampleFlags {
    std::optional<std::string> prompt, system;
    int64_t tokens = 256, top_k = 0;
    double temperature = 1, top_p = 1;
    bool chat = false;
    std::vector<std::string> stop;
};

struct Options {
    Command command = Command::train;
    std::string model, tokenizer, out;
    std::string device, precision;
    int64_t ranks = 0;

    std::vector<std::string> train, val;  // `tokenize` keeps its documents in `train`
    std::string hellaswag, text_field = "text", chat_template;
    bool document_mask = false;
    int64_t shard_tokens = 100'000'000, val_tokens = 0;

    RecipeFlags recipe;
    PlanFlags plan;
    SampleFlags sample;

    std::optional<int64_t> val_every, val_batches, checkpoint_every;
    int64_t sample_every = 0, keep = 3, keep_every = 0;
    bool resume = false, dry_run = false;
};

// Returns nothing if it has answered --help or --version.
std::optional<Options> parse_options(int argc, char** argv);
