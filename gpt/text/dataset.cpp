#include "gpt/text/dataset.h"

#include <algorithm>

#include "gpt/random.h"
#include "gpt/text/documents.h"
#include "gpt/text/input.h"
#include "gpt/text/rows.h"
#include "gpt/text/tokenizer_files.h"
#include "gpt/words.h"

namespace {

// All that the files other than shards hold.
struct Texts {
    std::string ids;
    std::vector<Example> examples;
    DocumentCounts counts;
    std::string first_text_file, first_chat_file;
    std::optional<ChatFormat> chat_format;
};

Texts read_texts(const std::vector<fs::path>& files, const DataOptions& options) {
    Texts texts;
    if (files.empty()) return texts;
    if (!options.tokenizer)
        fail(files[0].string(), " is text, which needs a tokenizer: ", options.no_tokenizer_reason);
    const auto check_ids = [&](const Tokens& tokens, const std::string& file) {
        const int32_t largest = tokens.empty() ? 0 : std::ranges::max(tokens);
        if (largest < options.vocabulary) return;
        fail(file, " has a token with id ", largest, ", outside the model's vocabulary of ",
             options.vocabulary, ": use this model's own tokenizer");
    };
    DocumentReader reader{*options.tokenizer, options.text_field, options.chat_template, options.date};
    texts.counts = reader.read(files, [&](Tokenized& part) {
        if (texts.ids.empty()) texts.first_text_file = part.file;
        if (texts.examples.empty()) texts.first_chat_file = part.file;
        check_ids(part.tokens, part.file);
        append_ids(part.tokens, shard_width(options.vocabulary), texts.ids);
        for (Example& example : part.examples) {
            check_ids(example.tokens, part.file);
            texts.examples.push_back(std::move(example));
        }
    });
    require(!texts.ids.empty() || !texts.examples.empty(),
            files[0] == "-" ? "standard input" : files[0].string(),
            " holds no text: check the file, or leave it out");
    texts.chat_format = reader.chat_format;
    return texts;
}

// llm.c's Llama 3 shards begin their documents with begin-of-text, and all others with end-of-text.
std::vector<int32_t> document_starts(const DataOptions& options) {
    if (!options.document_mask) return {};
    if (options.tokenizer)
        return {options.tokenizer->end_of_text(), options.tokenizer->files().begin_of_text};
    require(options.end_of_text >= 0, "--document-mask needs the end-of-text token: pass --tokenizer");
    return {options.end_of_text};
}

// Rows grow until every chat fits. With few chats they shrink instead, so that an epoch has many steps.
int64_t chat_row_length(const std::vector<Example>& examples, const DataOptions& options) {
    constexpr int64_t enough_rows = 200, shortest_row = 256;
    int64_t length = options.length, longest = 0, tokens = 0;
    for (const Example& example : examples) {
        longest = std::max(longest, std::ssize(example.tokens));
        tokens += std::ssize(example.tokens);
    }
    while (length < std::min(longest, options.longest_chat_row))
        length = std::min(2 * length, options.longest_chat_row);
    while (tokens / length < enough_rows && length / 2 >= std::max(shortest_row, 2 * longest)) length /= 2;
    return length;
}

struct ZeroRows : RowSource {
    int64_t length = 0;

    void fill(int64_t /*row*/, const RowView& out) const override { std::ranges::fill(out.targets, 0); }
    int64_t count_targets(int64_t /*row*/) const override { return length; }
};

}  // namespace

Dataset::Dataset(const std::vector<std::string>& sources, const DataOptions& options)
    : length_(options.length) {
    require(length_ > 0, "a row needs at least one token: raise --seq");
    std::vector<fs::path> shards, others;
    for (const fs::path& file : find_files(sources)) (is_shard(file) ? shards : others).push_back(file);
    Texts texts = read_texts(others, options);

    std::shared_ptr<RowSource> source;
    if (texts.examples.empty()) {
        source = std::make_shared<StreamRows>(
            shards, std::move(texts.ids),
            StreamRows::Layout{length_, options.vocabulary, document_starts(options)});
    } else {
        require(shards.empty() && texts.ids.empty(), texts.first_chat_file, " holds chats and ",
                shards.empty() ? texts.first_text_file : shards[0].string(),
                " holds plain text: give one kind only");
        if (options.longest_chat_row > 0) length_ = chat_row_length(texts.examples, options);
        source = std::make_shared<PackedRows>(std::move(texts.examples), length_);
    }
    chat_format_ = texts.chat_format;
    source->summary =
        concat(counted(std::ssize(shards) + std::ssize(others), "file"), ", ", source->summary,
               texts.counts.dropped_note(), chat_format_ ? "; " + chat_format_->description() : "");
    rows_ = source->rows;
    source_ = source;
}

Dataset Dataset::stand_in(int64_t length) {
    const auto source = std::make_shared<ZeroRows>();
    Dataset dataset;
    dataset.source_ = source;
    dataset.length_ = source->length = length;
    dataset.rows_ = source->rows = (int64_t(1) << 40) / length;
    return dataset;
}

bool Dataset::has_documents() const { return source_->has_documents; }

std::string Dataset::fingerprint() const {
    return concat(rows_, " rows of ", length_, has_documents() ? " with documents apart" : "", ", checksum ",
                  std::hex, source_->checksum);
}

std::string Dataset::summary() const { return source_->summary; }

// The last twentieth, up to about a million tokens. At least two rows, as a text's last may be nearly empty.
std::optional<Dataset> Dataset::hold_out() {
    if (rows_ < 10) return std::nullopt;
    Dataset held = *this;
    held.rows_ = std::max<int64_t>(2, std::min(rows_ / 20, (1 << 20) / length_));
    rows_ -= held.rows_;
    held.first_row_ = first_row_ + rows_;
    return held;
}

std::vector<int64_t> Dataset::shuffled_rows(uint64_t seed, int64_t first, int64_t count) const {
    std::vector<int64_t> rows;
    for (int64_t index = first; index < first + count; index++) {
        const uint64_t epoch = index / rows_;
        rows.push_back(permute(index % rows_, rows_, random_bits(random_bits(seed, 0) + epoch, 0)));
    }
    return rows;
}

std::vector<int64_t> Dataset::ordered_rows(int64_t first, int64_t count) const {
    std::vector<int64_t> rows;
    for (int64_t row = first; row < first + count; row++) rows.push_back(row < rows_ ? row : no_row);
    return rows;
}

Batch Dataset::batch(std::span<const int64_t> rows) const {
    Batch batch = padding_batch(std::ssize(rows), length_, has_documents());
    for (int64_t i = 0; i < batch.rows; i++) {
        if (rows[i] != no_row) source_->fill(first_row_ + rows[i], RowView(batch, i));
    }
    return batch;
}

int64_t Dataset::count_targets(std::span<const int64_t> rows) const {
    int64_t count = 0;
    for (const int64_t row : rows) count += row == no_row ? 0 : source_->count_targets(first_row_ + row);
    return count;
}

int64_t count_target_bytes(const Batch& batch, const Tokenizer& tokenizer) {
    int64_t count = 0;
    for (const int32_t target : batch.targets) count += std::ssize(tokenizer.bytes(target));
    return count;
}
