#include "gpt/train/checkpoint.h"

#include <zlib.h>

#include <iomanip>

#include "dev/fuzz/fuzz.h"

// The input is a checkpoint.json after its checksum, which is put in front so that the parser reads on.
void parse(std::string_view input) {
    const auto checksum = crc32_z(0, reinterpret_cast<const Bytef*>(input.data()), input.size());
    const std::string seal =
        concat(R"({"crc32": ")", std::hex, std::setfill('0'), std::setw(8), checksum, "\",");
    const Checkpoint checkpoint = parse_checkpoint(concat(seal, input), "fuzz");
    checkpoint.check_continued_by(checkpoint.run);
    const ParameterTable table(checkpoint.run.config);
    if (table.count() <= 0) std::abort();
}
