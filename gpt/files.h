// File plumbing shared by models, checkpoints and data. Every error names the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace fs = std::filesystem;

// A whole file, read-only. Pages are read when they are first touched, so it may be larger than memory.
class MappedFile {
public:
    explicit MappedFile(const fs::path& path);
    MappedFile(MappedFile&& other) noexcept;
    MappedFile& operator=(MappedFile&& other) noexcept;
    ~MappedFile();

    std::string_view bytes() const { return bytes_; }

private:
    std::string_view bytes_;
};

// A file that appears under its name whole and on disk, or not at all. Until `commit` it is a hidden
// neighbour, which the destructor removes.
class AtomicFile {
public:
    explicit AtomicFile(fs::path path);
    AtomicFile(const AtomicFile&) = delete;
    AtomicFile& operator=(const AtomicFile&) = delete;
    ~AtomicFile();

    void write(std::string_view bytes);  // appends
    void write_at(int64_t offset, std::string_view bytes);
    void commit();  // replaces any file of that name

private:
    fs::path path_, temporary_;
    int descriptor_ = -1;
    int64_t size_ = 0;
};

// Keeps other processes of ours out of a folder. Some network file systems have no locks, and there it does
// nothing.
class FolderLock {
public:
    FolderLock(const fs::path& folder, const std::string& error_if_taken);
    FolderLock(const FolderLock&) = delete;
    FolderLock& operator=(const FolderLock&) = delete;
    ~FolderLock();

private:
    int descriptor_;
};

std::string read_file(const fs::path& path);
void write_file(const fs::path& path, std::string_view bytes);  // as an AtomicFile

// Makes the renames inside a folder survive a power cut.
void sync_folder(const fs::path& folder);

// Fails if `start`, the first bytes of a file, are what a failed download leaves: a web page or a Git LFS
// pointer.
void refuse_failed_download(const fs::path& path, std::string_view start);

// Both refuse nesting deeper than 200 levels. `origin` names the text in errors.
nlohmann::json parse_json(std::string_view text, std::string_view origin);
nlohmann::json read_json(const fs::path& path);

// CRC-32, continued from that of the bytes before these.
uint32_t crc_of(std::string_view bytes, uint32_t so_far = 0);

// The bytes of a vector, array or span.
template <class Range>
std::string_view bytes_of(const Range& values) {
    return {reinterpret_cast<const char*>(std::data(values)), std::size(values) * sizeof(*std::data(values))};
}
