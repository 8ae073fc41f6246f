// What --train and --val name, as numbered rows of tokens.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gpt/text/batch.h"
#include "gpt/text/chat.h"
#include "gpt/text/tokenizer.h"

struct DataOptions {
    int64_t length = 0;                  // tokens in a row
    int64_t vocabulary = 0;              // the model's, without padding: a larger id is an error
    std::optional<Tokenizer> tokenizer;  // token shards need none
    // Ends the error for text without a tokenizer, for example with why the model's own was refused.
    std::string no_tokenizer_reason = "pass --tokenizer with a tokenizer.json, or `bytes`";
    std::string text_field = "text";    // --text-field: where JSON Lines keep their text
    std::string chat_template;          // --chat-template: see ChatFormat
    bool document_mask = false;         // --document-mask: keep documents apart, as chats always are
    int32_t end_of_text = -1;           // the model's, for the document mask on shards without a tokenizer
    int64_t longest_chat_row = 0;       // if set, chats choose their own row length, up to this
    std::string date = current_date();  // for a chat template that writes it
};

// Stands for a row with no targets, which fills up a last batch.
constexpr int64_t no_row = -1;

class RowSource;

// Cheap to copy, and safe to read from several threads.
class Dataset {
public:
    // Each source is a file, a glob, a folder or "-" for standard input. Shards are mapped; text and chats
    // are tokenized into memory. Fails unless there is at least one row.
    Dataset(const std::vector<std::string>& sources, const DataOptions& options);

    // A trillion tokens of zero, every one a target, for a dry run.
    static Dataset stand_in(int64_t length);

    int64_t rows() const { return rows_; }
    int64_t length() const { return length_; }
    bool has_documents() const;  // whether batches carry `documents`

    // The format that conversations were rendered in, if there were any. Export it with the model.
    const std::optional<ChatFormat>& chat_format() const { return chat_format_; }

    // Differs between data sets, whatever their files are called. Shards are sampled, not read whole.
    std::string fingerprint() const;

    // One line: what was read, how many rows it makes, and anything that was cut or skipped.
    std::string summary() const;

    // Gives up a small part for validation. Returns nothing if there are too few rows to spare any.
    std::optional<Dataset> hold_out();

    // Rows `first` to `first + count` of the endless training order: every row once an epoch, shuffled anew
    // for each. A pure function of its arguments, so ranks and micro-batches can take any slice of it.
    std::vector<int64_t> shuffled_rows(uint64_t seed, int64_t first, int64_t count) const;

    // The same range in the order of the files, with `no_row` past the end.
    std::vector<int64_t> ordered_rows(int64_t first, int64_t count) const;

    // Fails with file, position and id on a token beyond the vocabulary. Opening checks that too, but only
    // a sample of large shards.
    Batch batch(std::span<const int64_t> rows) const;

    // The unmasked targets of `batch(rows)`, without reading it.
    int64_t count_targets(std::span<const int64_t> rows) const;

private:
    Dataset() = default;

    std::shared_ptr<const RowSource> source_;
    std::optional<ChatFormat> chat_format_;
    int64_t length_ = 0, first_row_ = 0, rows_ = 0;
};

// The bytes of text that a batch's targets stand for: the denominator of bits per byte.
int64_t count_target_bytes(const Batch& batch, const Tokenizer& tokenizer);
