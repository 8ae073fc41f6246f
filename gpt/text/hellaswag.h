// HellaSwag, from the file that llm.c and data/hellaswag.py write, or from the data set's own JSON Lines.
#pragma once

#include <span>
#include <vector>

#include "gpt/text/batch.h"
#include "gpt/text/tokenizer.h"

// Each example is a context with four endings, and takes four rows: example e has rows 4e to 4e + 3.
class HellaSwag {
public:
    static constexpr int64_t endings = 4;

    HellaSwag(const fs::path& path, int64_t vocabulary, const std::optional<Tokenizer>& tokenizer = {});

    int64_t examples() const { return int64_t(labels_.size()); }
    int64_t rows() const { return endings * examples(); }
    int64_t longest_row() const;

    // Any range of rows; those past the end have no targets. Only an ending's tokens are targets. A row
    // longer than `length` loses its start.
    Batch batch(int64_t first_row, int64_t count, int64_t length) const;

    // The share of examples whose right ending has the lowest loss. `row_losses` is [rows()].
    double accuracy(std::span<const float> row_losses) const;

private:
    void read_records(const fs::path& path, std::string_view contents, int64_t vocabulary);
    void read_lines(const fs::path& path, std::string_view contents, const Tokenizer& tokenizer);
    void add_row(Tokens context, const Tokens& ending);

    struct Row {
        std::vector<int32_t> tokens;  // context, then ending
        int64_t ending_length = 0;
    };
    std::vector<Row> rows_;
    std::vector<int> labels_;
};

// Each row's mean loss over its targets, from the losses [rows * length] of a batch's tokens.
std::vector<float> mean_row_losses(const Batch& batch, std::span<const float> token_losses);
