#include "gpt/text/tokenize.h"

#include <format>

#include "gpt/text/documents.h"
#include "gpt/text/input.h"
#include "gpt/text/shard.h"
#include "gpt/words.h"

namespace {

// Writes shards in a hidden folder, and moves them out only when all are whole: a glob never finds part of a
// corpus.
class ShardWriter {
public:
    ShardWriter(const TokenizeOptions& options, int64_t width) : options_(options), width_(width) {
        fs::remove_all(unfinished_);  // what a killed run left
        fs::create_directory(unfinished_);
    }
    ShardWriter(const ShardWriter&) = delete;
    ShardWriter& operator=(const ShardWriter&) = delete;

    ~ShardWriter() {
        std::error_code ignored;
        fs::remove_all(unfinished_, ignored);
    }

    void write(std::span<const int32_t> tokens) {
        while (!tokens.empty()) {
            if (!file_) open_next();
            const int64_t count = std::min<int64_t>(std::ssize(tokens), capacity_ - held_);
            std::string bytes;
            append_ids(tokens.first(count), width_, bytes);
            file_->write(bytes);
            tokens = tokens.subspan(count);
            held_ += count;
            if (held_ == capacity_) close();
        }
    }

    // Returns the number of shards.
    size_t finish() {
        close();
        for (const std::string& name : names_) fs::rename(unfinished_ / name, options_.out / name);
        sync_folder(options_.out);
        return names_.size();
    }

private:
    void open_next() {
        const bool has_val = options_.val_tokens > 0, val = has_val && names_.empty();
        names_.push_back(val ? "val_000000.bin" : std::format("train_{:06}.bin", names_.size() - has_val));
        capacity_ = val ? options_.val_tokens : options_.shard_tokens;
        held_ = 0;
        file_.emplace(unfinished_ / names_.back()).write(shard_header(width_, 0));
    }

    void close() {
        if (!file_) return;
        file_->write_at(0, shard_header(width_, int32_t(held_)));
        file_->commit();
        file_.reset();
    }

    const TokenizeOptions& options_;
    const fs::path unfinished_ = options_.out / ".unfinished_shards";
    int64_t width_, capacity_ = 0, held_ = 0;
    std::vector<std::string> names_;
    std::optional<AtomicFile> file_;
};

}  // namespace

std::string write_shards(const std::vector<std::string>& sources, const Tokenizer& tokenizer,
                         const TokenizeOptions& options) {
    require(options.shard_tokens > 0 && options.shard_tokens <= INT32_MAX,
            "--shard-tokens must be from 1 to ", INT32_MAX);
    require(options.val_tokens >= 0 && options.val_tokens <= INT32_MAX, "--val-tokens must be from 0 to ",
            INT32_MAX);
    const std::vector<fs::path> files = find_files(sources);
    for (const fs::path& file : files) {
        require(!is_shard(file), file.string(), " already holds tokens: pass it to --train as it is");
    }
    std::error_code error;
    fs::create_directories(options.out, error);
    require(!error, "cannot create the folder ", options.out.string(), " (", error.message(),
            "): choose another --out");
    const FolderLock lock(options.out, concat("another process is writing to ", options.out.string(),
                                              ": choose another --out"));
    for (const fs::path& file : fs::directory_iterator(options.out)) {
        require(file.extension() != ".bin", options.out.string(), " already holds shards, such as ",
                file.filename().string(), ": remove them, or choose another --out");
    }

    ShardWriter writer(options, shard_width(tokenizer.size()));
    int64_t tokens = 0;
    const DocumentCounts counts =
        DocumentReader{tokenizer, options.text_field, ""}.read(files, [&](Tokenized& part) {
            require(part.examples.empty(), part.file,
                    " holds chats, and shards cannot mark their answers: pass it to --train as it is");
            writer.write(part.tokens);
            tokens += std::ssize(part.tokens);
        });
    require(tokens > 0, "the input holds no text: check the files");
    require(tokens > options.val_tokens, "--val-tokens would take all ", tokens, " tokens: lower it");
    const size_t shards = writer.finish();
    return concat("wrote ", counted(tokens, "token"), " of ", counted(counts.documents, "document"), " to ",
                  counted(int64_t(shards), "shard"), " in ", options.out.string(), counts.dropped_note());
}
