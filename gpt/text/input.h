// Finding the files that the user named, and reading their bytes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "gpt/files.h"

// Each source is a file, a glob, a folder or "-". Matches come in the order of their names, and each file
// once. A folder stands for all that is in and below it and not hidden.
std::vector<fs::path> find_files(const std::vector<std::string>& sources);

// A file, a pipe or standard input ("-"), decompressed if it is gzip or zstd.
class InputStream {
public:
    explicit InputStream(const fs::path& path);
    ~InputStream();

    const std::string& name() const;

    // Appends `count` bytes, or fewer and returns false if the input ends first.
    bool read(size_t count, std::string& out);

private:
    struct State;
    std::unique_ptr<State> state_;
};
