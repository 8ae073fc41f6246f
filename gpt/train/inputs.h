// What the command line names, opened and checked: the model with its tokenizer, and the data.
// For --dry-run, weights are left unopened and a large corpus stands in for the data.
#pragma once

#include "gpt/model/model_files.h"
#include "gpt/text/dataset.h"
#include "gpt/text/hellaswag.h"
#include "gpt/train/options.h"
#include "gpt/train/ranks.h"

// Prints a line of progress on the first rank.
void say(const Ranks& ranks, const std::string& line);

struct Inputs {
    ModelSource model;
    std::optional<Tokenizer> tokenizer;
    std::string no_tokenizer_reason;
    int64_t seq = 0;
    std::string date;  // that chat templates see: the same on every rank, and after a resume

    std::optional<Dataset> train, val;
    std::optional<HellaSwag> hellaswag;

    // `seq` is zero for the default, and `date` is empty for today's.
    Inputs(const Options& options, int64_t seq, const Ranks& ranks, const std::string& date = "");

    const Tokenizer& required_tokenizer() const;
    int64_t hellaswag_length() const;

    // Fills a folder with a Hugging Face model, and the tokenizer and the chat template that training used.
    void export_to(const fs::path& folder, const FlatValues& weights) const;

private:
    void open_tokenizer(const Options& options);
    void open_data(const Options& options, bool seq_given, const Ranks& ranks);

    fs::path tokenizer_folder_;
};
