#include "gpt/train/options.h"

#include <algorithm>
#include <map>

#include "gpt/train/flags.h"

namespace {

constexpr const char* usage = R"(Trains, evaluates and samples language models.

  train_gpt --model gpt2-124m --train 'fineweb/train_*.bin' --val fineweb/val.bin --out run
  train_gpt --model Qwen3-0.6B/ --train chats.jsonl --out run
  train_gpt --model gpt2-1.5b --train 'fineweb/train_*.bin' --out run --memory 12 --resume
  train_gpt --model qwen3-4b --seq 4096 --memory 24 --ranks 8 --dry-run
  train_gpt eval --model run/model --val held_out.txt
  train_gpt sample --model run/model --prompt 'Once upon'
  train_gpt tokenize --tokenizer Qwen3-0.6B/ --out shards docs/*.jsonl

Each command has its own --help. Defaults that follow from the model and the data are printed at the start.)";

constexpr int64_t million = 1'000'000, billion = 1'000'000'000;

void declare_model(Flags& flags, Options& options) {
    flags.group("Model");
    flags.text("e,model", "NAME", options.model,
               "A preset or a config.json to start from scratch; a Hugging Face folder or an llm.c file to "
               "start from its weights");
    flags.text("tokenizer", "PATH", options.tokenizer,
               "A tokenizer.json, its folder, or 'bytes' (default: the model's)");
    flags.choice("chat-template", "chatml, llama3, plain", options.chat_template, "Default: the tokenizer's");
    flags.choice("device", "cpu, cuda, cuda-portable", options.device, "Default: cuda if there is a GPU");
    flags.choice("precision", "bf16, fp8, fp32", options.precision,
                 "Default: bf16 on a GPU, fp32 on the CPU. fp8 is bf16 with FP8 matmuls in training");
}

void declare_text_field(Flags& flags, Options& options) {
    flags.text("text-field", "NAME", options.text_field, "Where JSON Lines keep their text (default: text)");
}

void declare_data(Flags& flags, Options& options) {
    flags.group("Data");
    if (options.command == Command::train)
        flags.list("i,train", "PATH", options.train,
                   "Token shards, text or JSON Lines: files, globs, folders, or - for standard input");
    flags.list("j,val", "PATH", options.val, "Data to validate on");
    flags.whole("m,val-batches", options.val_batches, 1, billion, "Validate on only this many batches");
    flags.text("hellaswag", "PATH", options.hellaswag, "Also score HellaSwag, from llm.c's file");
    declare_text_field(flags, options);
    flags.toggle("document-mask", options.document_mask, "Keep attention inside each document");
    flags.whole("t,seq", options.recipe.seq, 1, 16 * million, "Tokens in a row");
    flags.whole("b,batch", options.plan.batch, 1, million, "Rows in a micro-batch");
}

void declare_recipe(Flags& flags, RecipeFlags& recipe) {
    flags.group("Recipe");
    flags.whole("d,step-tokens", recipe.step_tokens, 1, 1 << 27, "Tokens in a step, over all ranks");
    flags.whole("x,steps", recipe.steps, 1, billion, "Length of the run in steps");
    flags.real("epochs", recipe.epochs, 1e-6, 1e6, "Length of the run in passes over the data");
    flags.whole("short-steps", recipe.short_steps, 0, billion,
                "Begin with so many steps of four times the rows, each cut to its first quarter");
    flags.choice("optimizer", "adamw, muon", recipe.optimizer,
                 "Muon takes the blocks' matrices, and leaves the rest to AdamW");
    flags.real("l,lr", recipe.lr, 0, 1000, "Peak learning rate");
    flags.whole("u,warmup", recipe.warmup, 0, billion, "Steps to reach it");
    flags.choice("k,schedule", "cosine, linear, constant, wsd, trapezoid", recipe.schedule,
                 "How it then falls");
    flags.real("q,final-lr", recipe.final_lr, 0, 1, "Where it ends, as a fraction of the peak");
    flags.real("c,weight-decay", recipe.weight_decay, 0, 1000, "On matrices and embeddings");
    flags.real("clip", recipe.clip, 0, 1e9, "Largest gradient norm; 0 for no clipping");
    flags.real("beta1", recipe.beta1, 0, 0.999999, "AdamW's decay of the mean");
    flags.real("beta2", recipe.beta2, 0, 0.999999, "AdamW's decay of the variance");
    flags.whole("seed", recipe.seed, 0, INT64_MAX, "Decides the first weights and the order of the data");
}

void declare_plan(Flags& flags, Options& options) {
    PlanFlags& plan = options.plan;
    flags.group("Memory and ranks");
    flags.whole("ranks", options.ranks, 1, 1024, "Start this many processes, one for each GPU");
    flags.real("memory", plan.memory, 1e-6, 1e6,
               "GiB that each rank may take of its GPU, for the fastest plan that fits (default: a lean "
               "plan, or what fits the card)");
    flags.whole("head-tile", plan.head_tile, 1, billion, "Rows in a tile of the loss head");
    flags.whole("mlp-tile", plan.mlp_tile, 1, billion, "Rows in a tile of the MLP");
    if (options.command != Command::train) return;
    flags.toggle("dry-run", options.dry_run, "Print the plan and stop; needs no GPU, weights or data");
    flags.choice("r,recompute", "none, mlp, block", plan.recompute,
                 "What backward redoes (default: mlp, or what fits)");
    flags.real("bucket-mib", plan.bucket_mib, 1e-6, 1e6, "Gradients reduced or copied at once (default: 16)");
    flags.toggle("offload", plan.offload, "Keep the optimizer's state in host memory (default: if it must)");
    flags.toggle("no-offload", plan.no_offload, "Keep it on the GPU");
    flags.real("offload-share", plan.offload_share, 0, 1,
               "The part of it that is streamed through the GPU for its update (default: 0.35)");
    flags.choice("sum-on", "device, host", plan.sum_on,
                 "Where offload keeps the sum of micro-batches (default: the faster)");
}

void declare_run(Flags& flags, Options& options) {
    flags.group("Run");
    flags.text("o,out", "PATH", options.out, "The run's folder; without it nothing is saved");
    flags.toggle("resume", options.resume, "Continue the run in --out, or start it if there is none");
    flags.whole("v,val-every", options.val_every, 0, billion, "Steps between validations; 0 for none");
    flags.whole("s,sample-every", options.sample_every, 0, billion, "Steps between samples (default: none)");
    flags.whole("n,checkpoint-every", options.checkpoint_every, 0, billion,
                "Steps between checkpoints; 0 for one only on a signal (default: every 15 minutes)");
    flags.whole("keep", options.keep, 1, billion, "Checkpoints to keep (default: 3)");
    flags.whole("keep-every", options.keep_every, 0, billion, "Also keep those at multiples of this step");
}

void declare_sampling(Flags& flags, SampleFlags& sample) {
    flags.group("Sampling");
    flags.text("prompt", "TEXT", sample.prompt, "What to continue or, with --chat, to answer");
    flags.whole("g,tokens", sample.tokens, 1, billion, "Most tokens to generate (default: 256)");
    flags.real("temperature", sample.temperature, 0, 1000, "0 is greedy (default: 1)");
    flags.whole("top-k", sample.top_k, 0, billion, "Draw from only this many tokens; 0 for all");
    flags.real("top-p", sample.top_p, 0, 1, "Draw from only this much of the probability");
    flags.list("stop", "TEXT", sample.stop, "Stop before this text; may be repeated");
    flags.toggle("chat", sample.chat, "Answer --prompt as an assistant, or else each line of standard input");
    flags.text("system", "TEXT", sample.system, "The chat's system message");
}

void declare_tokenize(Flags& flags, Options& options) {
    flags.group("Tokenize");
    flags.text("tokenizer", "PATH", options.tokenizer, "A tokenizer.json, its folder, or 'bytes'");
    flags.text("o,out", "PATH", options.out, "The folder for the shards");
    declare_text_field(flags, options);
    flags.whole("shard-tokens", options.shard_tokens, 1, 2 * billion,
                "Tokens in a shard (default: 100000000)");
    flags.whole("val-tokens", options.val_tokens, 0, 2 * billion,
                "Put the first so many in a validation shard");
}

// Rewrites what cxxopts would misread: llm.c's spellings, and the further files of a glob that the shell
// expanded.
Words normalize(const Words& words) {
    const std::map<std::string, Words> with_value = {{"-e d12", {"-e", "gpt2-124m"}},
                                                     {"-e d24", {"-e", "gpt2-350m"}},
                                                     {"-e d36", {"-e", "gpt2-774m"}},
                                                     {"-e d48", {"-e", "gpt2-1.5b"}},
                                                     {"-y 0", {}},
                                                     {"-y 1", {"--resume"}},
                                                     {"-r 0", {"-r", "none"}},
                                                     {"-r 1", {"-r", "mlp"}},
                                                     {"-r 2", {"-r", "block"}},
                                                     {"-h 0", {}},
                                                     {"-z 1", {}},
                                                     {"-w 1", {}}};
    const std::map<std::string, std::string> renamed = {{"-nk", "--keep"}, {"-nm", "--keep-every"}};
    const Words dropped = {"-sl", "-sg", "-ge", "-lg", "-pn", "-pr", "-pg",
                           "-pi", "-ps", "-pf", "-a",  "-f",  "-w",  "-z"};
    const Words lists = {"-i", "--train", "-j", "--val"}, free_text = {"--prompt", "--system", "--stop"};

    Words result;
    for (size_t i = 0; i < words.size(); ++i) {
        const std::string &word = words[i], pair = word + " " + (i + 1 < words.size() ? words[i + 1] : "");
        if (i > 0 && std::ranges::contains(free_text, words[i - 1])) {
            result.push_back(word);
            continue;
        }
        if (with_value.contains(pair)) {
            result.append_range(with_value.at(pair));
            ++i;
            continue;
        }
        require(pair != "-h 1", "llm.c's -h 1 is --hellaswag FILE here");
        require(!std::ranges::contains(dropped, word), "llm.c's ", word,
                " has no counterpart here: leave it out, and see docs/from-llmc.md");
        if (!word.starts_with('-') && result.size() >= 2 && std::ranges::contains(lists, result.end()[-2]))
            result.push_back(std::string(result.end()[-2]));
        result.push_back(renamed.contains(word) ? renamed.at(word) : word);
    }
    return result;
}

void check(const Options& options) {
    if (options.command == Command::tokenize) {
        require(!options.tokenizer.empty(), "pass --tokenizer with a tokenizer.json, its folder, or 'bytes'");
        require(!options.out.empty(), "pass --out with a folder for the shards");
        require(!options.train.empty(), "name the documents to tokenize, or - for standard input");
        return;
    }
    require(!options.model.empty(), "pass --model with a preset such as gpt2-124m, or a model's folder");
    require(options.command != Command::train || !options.train.empty() || options.dry_run,
            "pass --train with data to train on");
    require(options.command != Command::eval || !options.val.empty() || !options.hellaswag.empty(),
            "pass --val or --hellaswag with data to evaluate on");
    require(!std::ranges::contains(options.train, "-") || !std::ranges::contains(options.val, "-"),
            "--train and --val cannot both read standard input: leave out --val to hold out a part");
    require(!options.recipe.steps || !options.recipe.epochs, "pass --steps or --epochs, not both");
    require(!options.out.empty() || !(options.resume || options.checkpoint_every.value_or(0)),
            "checkpoints live in the run's folder: pass --out");
    require(options.plan.offload || options.plan.sum_on != "host", "--sum-on host needs --offload");
    require(!options.plan.offload || !options.plan.no_offload, "pass --offload or --no-offload, not both");
    require(options.sample.chat || !options.sample.system, "--system needs --chat");
}

}  // namespace

std::optional<Options> parse_options(int argc, char** argv) {
    const std::map<std::string, Command> commands = {{"train", Command::train},
                                                     {"eval", Command::eval},
                                                     {"sample", Command::sample},
                                                     {"tokenize", Command::tokenize}};
    Options options;
    Words words(argv + 1, argv + argc);
    std::string program = "train_gpt";
    if (!words.empty() && !words[0].starts_with('-')) {
        require(commands.contains(words[0]), "there is no command '", words[0],
                "': choose from train, eval, sample and tokenize");
        options.command = commands.at(words[0]);
        program += " " + words[0];
        words.erase(words.begin());
    }

    Flags flags(program, usage);
    const auto is = [&](Command command) { return options.command == command; };
    if (is(Command::tokenize)) declare_tokenize(flags, options);
    if (!is(Command::tokenize)) declare_model(flags, options);
    if (is(Command::train) || is(Command::eval)) declare_data(flags, options), declare_plan(flags, options);
    if (is(Command::train)) declare_recipe(flags, options.recipe), declare_run(flags, options);
    if (is(Command::train) || is(Command::sample)) declare_sampling(flags, options.sample);
    if (is(Command::sample))
        flags.whole("seed", options.recipe.seed, 0, INT64_MAX, "Default: a new one each time");

    const std::optional<Words> loose = flags.parse(normalize(words));
    if (!loose) return std::nullopt;
    if (is(Command::tokenize))
        options.train = *loose;
    else if (!loose->empty())
        fail("'", loose->front(), "' belongs to no flag: put quotes round a value with spaces");
    check(options);
    return options;
}
