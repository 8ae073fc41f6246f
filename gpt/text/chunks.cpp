#include "gpt/text/chunks.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "gpt/text/unicode.h"
#include "kernels/error.h"

namespace {

constexpr size_t chunk_bytes = 1 << 20;
constexpr size_t longest_json_line = size_t(2) << 30;

fs::path lower_case_extension(const fs::path& path) {
    std::string extension = path.extension();
    for (char& c : extension) c = char(std::tolower(uint8_t(c)));
    return extension;
}

}  // namespace

ChunkReader::ChunkReader(std::vector<fs::path> files, Tokenizer tokenizer, std::string text_field)
    : files_(std::move(files)), tokenizer_(std::move(tokenizer)), text_field_(std::move(text_field)) {}

std::optional<Chunk> ChunkReader::next() {
    if (stream_) read_more(chunk_bytes);
    while (rest_.bytes.empty()) {
        if (next_file_ == files_.size()) return std::nullopt;
        open(files_[next_file_++]);
    }
    const size_t cut = find_cut();
    Chunk chunk = std::move(rest_);
    const auto lines = std::count(chunk.bytes.data(), chunk.bytes.data() + cut, '\n');
    rest_ = {chunk.file, chunk.first_line + lines, chunk.json_lines, false, chunk.bytes.substr(cut)};
    chunk.bytes.resize(cut);
    return chunk;
}

void ChunkReader::open(const fs::path& path) {
    fs::path extension = lower_case_extension(path);
    const bool compressed = extension == ".gz" || extension == ".zst" || extension == ".zstd";
    if (compressed) extension = lower_case_extension(path.stem());

    rest_ = {};
    rest_.file = stream_.emplace(path).name();
    read_more(chunk_bytes);
    if (rest_.bytes.starts_with("\xEF\xBB\xBF")) rest_.bytes.erase(0, 3);  // a byte-order mark
    require(extension != ".parquet" && extension != ".arrow", rest_.file,
            " is a Parquet or Arrow file, which is not supported: convert it to JSON Lines, as "
            "data/fineweb.py does");
    require(extension != ".bin" && extension != ".npy", rest_.file,
            " is a compressed shard: decompress it first");
    rest_.json_lines = holds_json_lines(extension);
    // A web page is fair text under its own name, but not under the name of a data file.
    if (rest_.json_lines || extension == ".txt" || (compressed && extension.empty())) {
        refuse_failed_download(rest_.file, rest_.bytes);
    }
}

void ChunkReader::read_more(size_t count) {
    if (stream_ && !stream_->read(count, rest_.bytes)) stream_.reset();
}

// By the name if it tells, else by whether the first line is a record.
bool ChunkReader::holds_json_lines(const fs::path& extension) {
    if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") return true;
    std::string_view line = strip_left(rest_.bytes);
    if (!line.starts_with('{')) return false;
    if (extension.empty()) return strip_left(line.substr(1)).starts_with('"');
    const auto record = nlohmann::json::parse(line.substr(0, line.find('\n')), nullptr, false);
    return record.contains(text_field_) || record.contains("messages") || record.contains("prompt");
}

// Reads on until `rest_` has a place to cut, or holds the end of the file.
size_t ChunkReader::find_cut() {
    const std::string& bytes = rest_.bytes;
    for (size_t searched = 0; stream_; read_more(chunk_bytes)) {
        const std::string_view fresh = std::string_view(bytes).substr(searched);
        // A line's end may be CRLF, which is cut before the CR or not at all.
        const size_t cut = rest_.json_lines ? fresh.rfind('\n') + 1 : tokenizer_.last_safe_cut(fresh);
        if (cut > 0) return searched + cut;
        searched = bytes.size();
        require(searched <= longest_json_line, rest_.file, ", line ", rest_.first_line,
                " is longer than 2 GiB: split the record, or pass its text as a text file");
        if (!rest_.json_lines && searched > longest_piece) {
            size_t forced = searched - 4;
            while (forced > searched - 8 && (continues_character(bytes[forced]) || bytes[forced - 1] == '\r'))
                forced--;
            return forced;
        }
    }
    return bytes.size();
}
