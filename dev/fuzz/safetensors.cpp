#include "gpt/model/safetensors.h"

#include <array>

#include "dev/fuzz/fuzz.h"
#include "gpt/files.h"

namespace {

void read_every_tensor(std::string_view file) {
    for (const auto& [name, tensor] : parse_safetensors(file, "fuzz")) {
        if (!tensor.is_float()) continue;
        uint64_t size = 1;
        for (const int64_t extent : tensor.shape) size *= extent;
        std::vector<float> values(size);
        tensor.read(0, values);
    }
}

}  // namespace

// Input that starts with a brace is a header alone, so that an edit need not also hit on the right length.
void parse(std::string_view input) {
    if (!input.starts_with('{')) return read_every_tensor(input);
    read_every_tensor(
        std::string(bytes_of(std::array{uint64_t(input.size())})).append(input).append(32, '\1'));
}
