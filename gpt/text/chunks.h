// Cuts text and JSON Lines files into chunks of about a megabyte that threads can tokenize independently.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gpt/text/input.h"
#include "gpt/text/tokenizer.h"

struct Chunk {
    std::string file;  // for errors
    int64_t first_line = 1;
    bool json_lines = false;  // if so, whole lines; if not, part of a text file, which is one document
    bool starts_file = true;
    std::string bytes;
};

class ChunkReader {
public:
    ChunkReader(std::vector<fs::path> files, Tokenizer tokenizer, std::string text_field);

    std::optional<Chunk> next();

private:
    void open(const fs::path& path);
    void read_more(size_t count);
    bool holds_json_lines(const fs::path& extension);
    size_t find_cut();

    std::vector<fs::path> files_;
    size_t next_file_ = 0;
    Tokenizer tokenizer_;
    std::string text_field_;
    std::optional<InputStream> stream_;  // until it ends
    Chunk rest_;                         // read, and not yet handed out
};
