#include "gpt/text/input.h"

#include <fcntl.h>
#include <glob.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <cerrno>
#include <set>
#include <system_error>

#include "gpt/text/shard.h"
#include "kernels/error.h"

namespace {

std::vector<fs::path> match_glob(const std::string& pattern) {
    if (pattern == "-" || fs::exists(pattern)) return {pattern};
    glob_t found{};
    glob(pattern.c_str(), GLOB_NOSORT | GLOB_BRACE | GLOB_TILDE, nullptr, &found);
    std::vector<fs::path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
    require(!paths.empty(), "no file matches ", pattern, ": check the path");
    std::ranges::sort(paths);
    return paths;
}

std::vector<fs::path> list_folder(const fs::path& folder) {
    std::vector<fs::path> files, shards;
    std::set<fs::path> entered{fs::canonical(folder)};  // links may lead to a folder twice, or in a circle
    for (fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink);
         entry != end(entry); ++entry) {
        if (entry->path().filename().string().starts_with('.') ||
            (entry->is_directory() && !entered.insert(fs::canonical(*entry)).second)) {
            entry.disable_recursion_pending();
        } else if (!entry->is_directory()) {
            (is_shard(entry->path()) ? shards : files).push_back(entry->path());
        }
    }
    const auto any_named = [&](const char* part) {
        return std::ranges::any_of(shards,
                                   [&](const fs::path& path) { return path.stem().string().contains(part); });
    };
    require(!any_named("train") || !any_named("val"), folder.string(),
            " holds both training and validation shards: name them apart, as in --train '",
            (folder / "*train*").string(), "' --val '", (folder / "*val*").string(), "'");
    if (!shards.empty() && !files.empty()) {
        fail(folder.string(), " holds both shards and other files, such as ", files[0].string(),
             ": choose with a glob, as in '", (folder / "*").string(), shards[0].extension().string(), "'");
    }
    if (!shards.empty()) files = shards;
    require(!files.empty(), "the folder ", folder.string(), " holds no files: check the path");
    std::ranges::sort(files);
    return files;
}

}  // namespace

std::vector<fs::path> find_files(const std::vector<std::string>& sources) {
    std::vector<fs::path> files;
    std::set<fs::path> seen;
    const auto add = [&](const fs::path& file) {
        if (seen.insert(fs::absolute(file).lexically_normal()).second) files.push_back(file);
    };
    for (const std::string& source : sources) {
        for (const fs::path& match : match_glob(source)) {
            if (match != "-" && fs::is_directory(match))
                std::ranges::for_each(list_folder(match), add);
            else
                add(match);
        }
    }
    return files;
}

// zlib reads gzip and passes anything else through, so zstd sits on top of it.
struct InputStream::State {
    std::string name;
    std::unique_ptr<gzFile_s, int (*)(gzFile)> file{nullptr, gzclose};
    std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> zstd{nullptr, ZSTD_freeDCtx};
    std::string ahead;  // read from `file`, and not yet used from `used` on
    size_t used = 0;
    bool inside_frame = false;

    [[noreturn]] void damaged(const char* cause) const {
        fail(name, " is damaged or cut short (", cause, "): download or compress it again");
    }

    size_t read_file(char* out, size_t count) const {
        const size_t size = gzfread(out, 1, count, file.get());
        int status = Z_OK;
        gzerror(file.get(), &status);
        if (status == Z_ERRNO) fail("cannot read ", name, ": ", std::generic_category().message(errno));
        if (status != Z_OK) damaged(status == Z_BUF_ERROR ? "the gzip stream ends early" : zError(status));
        return size;
    }

    void read_ahead(size_t count) {
        ahead.resize(count);
        ahead.resize(read_file(ahead.data(), count));
        used = 0;
    }

    size_t read_plain(char* out, size_t count) {
        const size_t copied = ahead.copy(out, count, used);
        used += copied;
        return copied + read_file(out + copied, count - copied);
    }

    size_t read_zstd(char* out, size_t count) {
        ZSTD_outBuffer output{out, count, 0};
        while (output.pos < count) {
            if (used == ahead.size()) read_ahead(ZSTD_DStreamInSize());
            if (ahead.empty() && !inside_frame) break;
            ZSTD_inBuffer input{ahead.data(), ahead.size(), used};
            const size_t before = output.pos, status = ZSTD_decompressStream(zstd.get(), &output, &input);
            if (ZSTD_isError(status)) damaged(ZSTD_getErrorName(status));
            inside_frame = status != 0;
            if (ahead.empty() && inside_frame && output.pos == before) damaged("the zstd stream ends early");
            used = input.pos;
        }
        return output.pos;
    }
};

InputStream::InputStream(const fs::path& path) : state_(std::make_unique<State>()) {
    state_->name = path == "-" ? "standard input" : path.string();
    state_->file.reset(path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rbe"));
    if (!state_->file) fail("cannot open ", name(), ": ", std::generic_category().message(errno));
    gzbuffer(state_->file.get(), 1 << 16);
    state_->read_ahead(4);
    const auto magic = uint32_t(header_word(state_->ahead, 0));
    if (magic == ZSTD_MAGICNUMBER || (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START) {
        state_->zstd.reset(ZSTD_createDCtx());
        ZSTD_DCtx_setParameter(state_->zstd.get(), ZSTD_d_windowLogMax, 31);  // what `zstd --long=31` writes
    }
}

InputStream::~InputStream() = default;

const std::string& InputStream::name() const { return state_->name; }

bool InputStream::read(size_t count, std::string& out) {
    // In steps, so that a small file does not pay for clearing a large buffer.
    for (size_t step = 1 << 14; count > 0; step *= 4) {
        const size_t first = out.size(), wanted = std::min(count, step);
        out.resize(first + wanted);
        const size_t size =
            state_->zstd ? state_->read_zstd(&out[first], wanted) : state_->read_plain(&out[first], wanted);
        out.resize(first + size);
        if (size < wanted) return false;
        count -= size;
    }
    return true;
}
