// Scalars in TensorBoard's event file format.
#pragma once

#include <fstream>
#include <string_view>

#include "gpt/files.h"

class EventFile {
public:
    // Starts a new file in `folder`. TensorBoard forgets what earlier files say of `first_step` and later, so
    // the steps that a resumed run repeats appear once.
    EventFile(const fs::path& folder, int64_t first_step);

    // A line of log.jsonl: each of its finite numbers becomes a scalar, at its "step".
    void write(const nlohmann::ordered_json& line);

private:
    void write_event(int64_t step, std::string_view fields);

    fs::path path_;
    std::ofstream file_;
};
