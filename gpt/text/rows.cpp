#include "gpt/text/rows.h"

#include <algorithm>
#include <map>

#include "gpt/random.h"
#include "gpt/words.h"
#include "kernels/error.h"

Batch padding_batch(int64_t rows, int64_t length, bool has_documents) {
    const size_t size = rows * length;
    Batch batch{rows,         length,
                Tokens(size), Tokens(size, masked_target),
                Tokens(size), Tokens(has_documents ? 2 * size : 0)};
    for (int64_t row = 0; row < rows; row++) RowView(batch, row).mark_document(0, length);
    return batch;
}

RowView::RowView(Batch& batch, int64_t row) {
    const auto part = [&](std::span<int32_t> all) {
        const size_t size = all.size() / batch.rows;
        return all.subspan(row * size, size);
    };
    inputs = part(batch.inputs);
    targets = part(batch.targets);
    positions = part(batch.positions);
    documents = part(batch.documents);
}

void RowView::mark_document(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; i++) {
        positions[i] = int32_t(i - begin);
        if (documents.empty()) continue;
        documents[2 * i] = int32_t(begin);
        documents[2 * i + 1] = int32_t(end);
    }
}

void RowSource::add_to_checksum(std::string_view bytes) { checksum = crc_of(bytes, checksum); }

StreamRows::StreamRows(const std::vector<fs::path>& shards, std::string text, Layout layout)
    : layout_(std::move(layout)), text_(std::move(text)) {
    // Start-up reads this many tokens of the shards, however large they are.
    constexpr int64_t sampled_tokens = 1 << 24;
    const int64_t length = layout_.length;
    has_documents = !layout_.document_starts.empty();
    int64_t tokens = 0, short_shards = 0;
    for (const fs::path& path : shards) {
        const TokenView shard = parse_shard(path, files_.emplace_back(path).bytes());
        add_stream(shard, (shard.size() - 1) / length, sampled_tokens / std::ssize(shards));
        tokens += shard.size();
        short_shards += shard.size() <= length;
    }
    const TokenView text_tokens{"the text", text_, shard_width(layout_.vocabulary)};
    add_stream(text_tokens, (text_tokens.size() - 2 + length) / length, text_tokens.size());
    tokens += text_tokens.size();

    require(rows > 0, shards.empty() ? "the text" : shards[0].string(),
            shards.size() > 1 ? " and the other shards are" : " is", " too short for one row of ", length,
            " tokens and their targets: lower --seq, or add data");
    summary = concat(counted(tokens, "token"), " in ", counted(rows, "row"), " of ", length);
    if (short_shards > 0)
        summary += concat("; skipped ", counted(short_shards, "shard"), " shorter than one row");
}

// Checks and fingerprints both ends of the stream, which for a short one is all of it.
void StreamRows::add_stream(const TokenView& tokens, int64_t row_count, int64_t tokens_to_check) {
    const int64_t size = tokens.size(), head = std::min(size, tokens_to_check / 2);
    const int64_t tail = std::max(head, size - (tokens_to_check - head));
    Tokens block(1 << 14);
    for (const auto& [begin, end] : {std::pair<int64_t, int64_t>{0, head}, {tail, size}}) {
        for (int64_t at = begin; at < end; at += std::ssize(block)) {
            tokens.read(at, std::span(block).first(std::min(std::ssize(block), end - at)),
                        layout_.vocabulary);
        }
        add_to_checksum(tokens.bytes.substr(begin * tokens.width, (end - begin) * tokens.width));
    }
    add_to_checksum(bytes_of(std::array{size}));
    if (row_count <= 0) return;
    streams_.push_back({tokens, rows});
    rows += row_count;
}

const StreamRows::Stream& StreamRows::stream_of(int64_t row) const {
    return *(std::ranges::upper_bound(streams_, row, {}, &Stream::first_row) - 1);
}

int64_t StreamRows::count_targets(int64_t row) const {
    const Stream& stream = stream_of(row);
    return std::min(layout_.length, stream.tokens.size() - 1 - (row - stream.first_row) * layout_.length);
}

void StreamRows::fill(int64_t row, const RowView& out) const {
    const Stream& stream = stream_of(row);
    const int64_t first = (row - stream.first_row) * layout_.length, count = count_targets(row);
    stream.tokens.read(first, out.inputs.first(count), layout_.vocabulary);
    stream.tokens.read(first + 1, out.targets.first(count), layout_.vocabulary);
    if (!has_documents) return;
    int64_t begin = 0;
    for (int64_t i = 1; i <= count; i++) {
        if (i < count && !std::ranges::contains(layout_.document_starts, out.inputs[i])) continue;
        out.mark_document(begin, i);
        begin = i;
    }
    out.mark_document(count, layout_.length);
}

namespace {

// An example's last token is a target only.
int64_t width_of(const Example& example) { return std::ssize(example.tokens) - 1; }

// Keeps what fits in a row, up to the last target.
void trim(Example& example, int64_t length) {
    size_t size = std::min<size_t>(example.tokens.size(), length + 1);
    while (size > 0 && !example.trained[size - 1]) size--;
    example.tokens.resize(size);
    example.trained.resize(size);
}

}  // namespace

PackedRows::PackedRows(std::vector<Example> examples, int64_t length) {
    const int64_t total = std::ssize(examples);
    int64_t unanswered = 0, cut = 0, out_of_reach = 0, longest = 0;
    for (Example& example : examples) {
        trim(example, std::ssize(example.tokens));
        const int64_t width = width_of(example);
        longest = std::max(longest, width);
        trim(example, length);
        if (width < 1) unanswered++;
        if (width > length) (width_of(example) < 1 ? out_of_reach : cut)++;
    }
    std::erase_if(examples, [](const Example& example) { return width_of(example) < 1; });
    require(unanswered < total, "none of the ", counted(total, "chat"),
            " has an answer to train on: give each an assistant message or a completion");
    require(!examples.empty(), "no chat's answer begins within a row of ", length,
            " tokens: raise --seq, to ", longest, " for all to fit");

    // Best fit, longest first: each example goes to the fullest row that has room for it.
    std::ranges::stable_sort(examples, std::greater(), width_of);
    std::vector<Row> packed;
    std::multimap<int64_t, size_t> rows_by_room;
    int64_t tokens = 0, targets = 0;
    for (Example& example : examples) {
        const int64_t width = width_of(example),
                      trained = std::count(example.trained.begin() + 1, example.trained.end(), true);
        auto best = rows_by_room.lower_bound(width);
        if (best == rows_by_room.end()) {
            best = rows_by_room.emplace(length, packed.size());
            packed.emplace_back();
        }
        const auto [room, index] = *best;
        rows_by_room.erase(best);
        rows_by_room.emplace(room - width, index);
        add_to_checksum(bytes_of(example.tokens));
        add_to_checksum(std::string(example.trained.begin(), example.trained.end()));
        packed[index].examples.push_back(std::move(example));
        packed[index].targets += trained;
        tokens += width;
        targets += trained;
    }
    // Packing sorts the rows by length. Mix them, so that the held-out ones are a fair sample.
    rows = std::ssize(packed);
    for (int64_t row = 0; row < rows; row++) rows_.push_back(std::move(packed[permute(row, rows, 0)]));

    has_documents = true;
    summary = concat(counted(std::ssize(examples), "chat"), " with ", counted(tokens, "token"), " and ",
                     counted(targets, "target"), " in ", counted(rows, "row"), " of ", length, ", ",
                     100 * tokens / (rows * length), "% full");
    if (unanswered > 0) summary += concat("; skipped ", counted(unanswered, "chat"), " with no answer");
    if (cut > 0) summary += concat("; cut the end off ", counted(cut, "chat"), " longer than a row");
    if (out_of_reach > 0)
        summary += concat("; skipped ", counted(out_of_reach, "chat"), " with a prompt longer than a row");
    if (longest > length) summary += concat(" (--seq ", longest, " fits all)");
}

void PackedRows::fill(int64_t row, const RowView& out) const {
    int64_t begin = 0;
    for (const Example& example : rows_[row].examples) {
        const int64_t width = width_of(example);
        for (int64_t i = 0; i < width; i++) {
            out.inputs[begin + i] = example.tokens[i];
            out.targets[begin + i] = example.trained[i + 1] ? example.tokens[i + 1] : masked_target;
        }
        out.mark_document(begin, begin + width);
        begin += width;
    }
    out.mark_document(begin, std::ssize(out.inputs));
}
