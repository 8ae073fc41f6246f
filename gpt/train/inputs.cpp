#include "gpt/train/inputs.h"

#include <algorithm>
#include <iostream>

#include "gpt/text/tokenizer_files.h"

void say(const Ranks& ranks, const std::string& line) {
    if (ranks.rank() == 0) std::cerr << line + "\n";
}

Inputs::Inputs(const Options& options, int64_t seq, const Ranks& ranks, const std::string& date)
    : model(open_model(options.model, seq, options.dry_run ? Weights::unopened : Weights::mapped)),
      seq(seq ? seq : std::min<int64_t>(model.config.context, model.pretrained() ? 2048 : 1024)),
      date(ranks.exchange(date.empty() ? current_date() : date)[0]) {
    require(model.pretrained() || options.command == Command::train, "'", options.model,
            "' has no weights: pass --model with a trained model's folder, such as run/model");
    if (!options.dry_run || !model.pretrained()) open_tokenizer(options);  // it may set the vocabulary
    say(ranks, concat("model: ", options.model, ", ", ParameterTable(model.config).count(), " parameters, ",
                      model.pretrained() ? "from its weights" : "from scratch"));
    for (const std::string& note : model.notes)
        if (options.command != Command::sample) say(ranks, "note: " + note);
    if (!options.dry_run) {
        open_data(options, seq != 0, ranks);
        return;
    }
    train = Dataset::stand_in(this->seq);
    if (options.val_every != 0) val = train;
}

void Inputs::open_tokenizer(const Options& options) {
    Config& config = model.config;
    const Tokenizer bytes("bytes");
    no_tokenizer_reason = "pass --tokenizer with a tokenizer.json, its folder, or 'bytes'";
    if (options.tokenizer.empty()) tokenizer_folder_ = model.folder;  // also of a kind that we cannot read
    if (!options.tokenizer.empty()) {
        tokenizer.emplace(options.tokenizer);
        if (options.tokenizer != "bytes") tokenizer_folder_ = own_folder(options.tokenizer);
    } else if (!model.folder.empty() && fs::exists(model.folder / "tokenizer.json")) {
        try {
            tokenizer.emplace(model.folder.string());
        } catch (const std::runtime_error& error) {  // token shards still work
            no_tokenizer_reason = error.what();
        }
    } else if (config.vocab == bytes.size()) {
        tokenizer = bytes;
    }
    if (!tokenizer) return;

    if (!model.pretrained() && !options.tokenizer.empty()) {
        const bool preset = find_preset(options.model).has_value();
        config.vocab = std::max<int64_t>(tokenizer->size(), preset ? 0 : config.vocab);
        config.begin_token = tokenizer->end_of_text();
        config.end_tokens = {tokenizer->end_of_text()};
    }
    require(tokenizer->size() <= config.vocab, "the tokenizer has ", tokenizer->size(),
            " tokens but the model only ", config.vocab,
            ": pass --tokenizer with the one that the model was trained with");
}

void Inputs::open_data(const Options& options, bool seq_given, const Ranks& ranks) {
    const Config& config = model.config;
    DataOptions data{seq,
                     config.vocab,
                     tokenizer,
                     no_tokenizer_reason,
                     options.text_field,
                     options.chat_template,
                     options.document_mask,
                     config.end_tokens.empty() ? -1 : config.end_tokens[0],
                     seq_given ? 0 : std::min<int64_t>(config.context, 8192),
                     date};
    const auto is_pipe = [](const std::string& source) {
        std::error_code not_a_path;
        return source == "-" || fs::is_fifo(source, not_a_path);
    };
    const auto open = [&](const std::vector<std::string>& sources,
                          const char* use) -> std::optional<Dataset> {
        if (sources.empty()) return std::nullopt;
        require(ranks.size() == 1 || std::ranges::none_of(sources, is_pipe),
                "several ranks cannot share standard input or a pipe: save the data to a file");
        Dataset dataset(sources, data);
        seq = data.length = dataset.length();
        data.longest_chat_row = 0;  // validation takes the rows of training
        for (const std::string& other : ranks.exchange(dataset.fingerprint()))
            require(other == dataset.fingerprint(), "the ranks found different files under ", sources[0],
                    ": give every machine the same data");
        say(ranks, concat(use, ": ", dataset.summary()));
        return dataset;
    };
    train = open(options.train, "train");
    val = open(options.val, "val");
    if (train && !val && options.val_every != 0) {
        val = train->hold_out();
        say(ranks, val ? concat("val: no --val, so ", val->rows(), " of those rows are held out")
                       : "val: no --val, and too few rows to hold any out");
    }
    if (!options.hellaswag.empty()) hellaswag.emplace(options.hellaswag, config.vocab, tokenizer);
}

const Tokenizer& Inputs::required_tokenizer() const {
    require(tokenizer.has_value(), "sampling needs a tokenizer: ", no_tokenizer_reason);
    return *tokenizer;
}

int64_t Inputs::hellaswag_length() const {
    return hellaswag ? std::min(hellaswag->longest_row(), model.config.context) : 0;
}

void Inputs::export_to(const fs::path& folder, const FlatValues& weights) const {
    const std::optional<ChatFormat>& chat = train->chat_format();
    Config config = model.config;
    if (chat && !std::ranges::contains(config.end_tokens, chat->end_of_turn()))
        config.end_tokens.push_back(chat->end_of_turn());
    auto files = tokenizer ? tokenizer->files().contents : find_tokenizer_files(tokenizer_folder_);
    if (chat) files["chat_template.jinja"] = chat->source();
    for (const auto& [name, contents] : files) write_file(folder / name, contents);
    export_model(folder, config, weights, tokenizer_folder_);
}
