#include "gpt/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "kernels/error.h"

namespace {

void check(bool succeeded, const char* action, const fs::path& path) {
    if (succeeded) return;
    const std::string reason = std::generic_category().message(errno);
    fail("cannot ", action, " ", path.string(), ": ", reason);
}

struct OpenFile {
    explicit OpenFile(const fs::path& path) : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
        check(descriptor >= 0, "open", path);
    }
    OpenFile(const OpenFile&) = delete;
    OpenFile& operator=(const OpenFile&) = delete;
    ~OpenFile() { close(descriptor); }

    int descriptor;
};

// Counts brackets outside strings, which is cheaper than a callback from the parser.
bool nests_deeper_than(std::string_view json, int limit) {
    int depth = 0;
    bool quoted = false;
    for (size_t i = 0; i < json.size() && depth <= limit; i++) {
        const char c = json[i];
        if (c == '\\') i++;
        if (c == '"') quoted = !quoted;
        if (!quoted) depth += int(c == '[' || c == '{') - int(c == ']' || c == '}');
    }
    return depth > limit;
}

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
    const OpenFile file(path);
    struct stat status{};
    check(fstat(file.descriptor, &status) == 0, "read", path);
    require(S_ISREG(status.st_mode), path.string(), " is a folder or a pipe: give the path of a file");
    if (status.st_size == 0) return;
    void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
    check(data != MAP_FAILED, "map", path);
    bytes_ = {static_cast<const char*>(data), size_t(status.st_size)};
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
}

MappedFile::~MappedFile() {
    if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

AtomicFile::AtomicFile(fs::path path)
    : path_(std::move(path)),
      temporary_(path_.parent_path() / concat(".", path_.filename().string(), ".", getpid(), ".partial")),
      descriptor_(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
    check(descriptor_ >= 0, "create", path_);
}

AtomicFile::~AtomicFile() {
    close(descriptor_);
    unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) { write_at(size_, bytes); }

void AtomicFile::write_at(int64_t offset, std::string_view bytes) {
    while (!bytes.empty()) {
        const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
        if (written < 0 && errno == EINTR) continue;
        check(written > 0, "write", path_);
        bytes.remove_prefix(written);
        offset += written;
    }
    size_ = std::max(size_, offset);
}

void AtomicFile::commit() {
    check(fsync(descriptor_) == 0, "write", path_);
    check(rename(temporary_.c_str(), path_.c_str()) == 0, "create", path_);
    sync_folder(fs::absolute(path_).parent_path());
}

FolderLock::FolderLock(const fs::path& folder, const std::string& error_if_taken)
    : descriptor_(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
    if (descriptor_ < 0 || flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    close(descriptor_);
    fail(error_if_taken);
}

FolderLock::~FolderLock() {
    if (descriptor_ >= 0) close(descriptor_);
}

std::string read_file(const fs::path& path) { return std::string(MappedFile(path).bytes()); }

void write_file(const fs::path& path, std::string_view bytes) {
    AtomicFile file(path);
    file.write(bytes);
    file.commit();
}

void sync_folder(const fs::path& folder) {
    const OpenFile file(folder);
    // Some network file systems cannot sync a folder, and say so with EINVAL.
    check(fsync(file.descriptor) == 0 || errno == EINVAL, "sync", folder);
}

void refuse_failed_download(const fs::path& path, std::string_view start) {
    start = start.substr(0, 256);
    start.remove_prefix(std::min(start.size(), start.find_first_not_of(" \t\r\n\xEF\xBB\xBF")));
    const auto begins = [&](std::string_view text) {
        return std::ranges::starts_with(start, text, {}, [](uint8_t byte) { return std::tolower(byte); });
    };
    require(!begins("version https://git-lfs"), path.string(),
            " is a Git LFS pointer, not the file itself: run `git lfs pull`, or download the file");
    require(!begins("<!doctype html") && !begins("<html"), path.string(),
            " is an HTML page, not the file itself: download it again from its direct link");
}

// zlib would take an empty view's null pointer as a request to start over.
uint32_t crc_of(std::string_view bytes, uint32_t so_far) {
    return bytes.empty()
               ? so_far
               : uint32_t(crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

nlohmann::json parse_json(std::string_view text, std::string_view origin) {
    constexpr int max_depth = 200;
    require(!nests_deeper_than(text, max_depth), origin, " nests more than ", max_depth, " levels deep");
    try {
        return nlohmann::json::parse(text);
    } catch (const nlohmann::json::exception& error) {
        // Keep the place and the cause, without the library's error code or its echo of the input.
        std::string_view cause = error.what();
        cause.remove_prefix(cause.find("] ") + 2);
        if (!text.contains('\n') && cause.starts_with("parse error at line 1, "))
            cause.remove_prefix(cause.find("column"));
        fail(origin, " is not valid JSON (", cause.substr(0, cause.find("; last read")).substr(0, 200), ")");
    }
}

nlohmann::json read_json(const fs::path& path) {
    const MappedFile file(path);
    refuse_failed_download(path, file.bytes());
    return parse_json(file.bytes(), path.string());
}
