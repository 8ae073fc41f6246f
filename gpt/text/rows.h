// The two ways in which tokens become rows: cut from a stream, or packed example by example.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "gpt/text/batch.h"
#include "gpt/text/chat.h"
#include "gpt/text/shard.h"

// Rows with no targets, each one document, for a RowSource to fill.
Batch padding_batch(int64_t rows, int64_t length, bool has_documents);

struct RowView {
    RowView(Batch& batch, int64_t row);

    std::span<int32_t> inputs, targets, positions, documents;

    void mark_document(int64_t begin, int64_t end) const;
};

class RowSource {
public:
    RowSource() = default;
    RowSource(const RowSource&) = delete;
    RowSource& operator=(const RowSource&) = delete;
    virtual ~RowSource() = default;

    virtual void fill(int64_t row, const RowView& out) const = 0;
    virtual int64_t count_targets(int64_t row) const = 0;

    int64_t rows = 0;
    bool has_documents = false;
    uint32_t checksum = 0;
    std::string summary;

protected:
    void add_to_checksum(std::string_view bytes);
};

// Row r of a stream is its tokens r * length to r * length + length; the last is a target only. A shard has
// whole rows only, as in llm.c. Text ends in a padded row, so that none of it is lost.
class StreamRows : public RowSource {
public:
    struct Layout {
        int64_t length, vocabulary;
        std::vector<int32_t> document_starts;  // tokens at which the document mask cuts; none for no mask
    };

    // `text` holds ids of `shard_width(vocabulary)` bytes.
    StreamRows(const std::vector<fs::path>& shards, std::string text, Layout layout);

    void fill(int64_t row, const RowView& out) const override;
    int64_t count_targets(int64_t row) const override;

private:
    struct Stream {
        TokenView tokens;
        int64_t first_row;
    };

    void add_stream(const TokenView& tokens, int64_t row_count, int64_t tokens_to_check);
    const Stream& stream_of(int64_t row) const;

    Layout layout_;
    std::vector<MappedFile> files_;
    std::string text_;
    std::vector<Stream> streams_;
};

// Whole examples side by side, each a document of its own.
class PackedRows : public RowSource {
public:
    PackedRows(std::vector<Example> examples, int64_t length);

    void fill(int64_t row, const RowView& out) const override;
    int64_t count_targets(int64_t row) const override { return rows_[row].targets; }

private:
    struct Row {
        std::vector<Example> examples;
        int64_t targets = 0;
    };

    std::vector<Row> rows_;
};
