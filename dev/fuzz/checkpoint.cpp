#include "gpt/train/checkpoint.h"

#include <zlib.h>

#include <format>

#include "dev/fuzz/fuzz.h"

// The input is a checkpoint.json after its checksum, which is put in front so that the parser reads on.
void parse(std::string_view input) {
    const auto checksum = crc32_z(0, reinterpret_cast<const Bytef*>(input.data()), input.size());
    const std::string seal = std::format(R"({{"crc32": "{:08x}",)", checksum);
    const Checkpoint checkpoint = parse_checkpoint(concat(seal, input), "fuzz");
    checkpoint.check_continued_by(checkpoint.run);
    const ParameterTable table(checkpoint.run.config);
    if (table.count() <= 0) std::abort();
}
