#include "gpt/model/safetensors.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "gpt/files.h"
#include "kernels/error.h"
#include "kernels/scalar.h"

using nlohmann::json;

namespace {

constexpr uint64_t max_header_bytes = 100'000'000;  // the format's own limit

float from_fp16(uint16_t bits) {
    // Put in FP32's places, the exponent is 112 too small, whether the number is subnormal or not.
    const uint32_t magnitude = (bits & 0x7fffU) << 13;
    const bool finite = (bits & 0x7c00) != 0x7c00;
    const float value =
        finite ? std::bit_cast<float>(magnitude) * 0x1p112f : std::bit_cast<float>(magnitude | 0x7f800000);
    return bits & 0x8000 ? -value : value;
}

bool is_list_of_sizes(const json& list) {
    return list.is_array() && std::ranges::all_of(list, [](const json& size) {
               return size.is_number_unsigned() && size.get<uint64_t>() <= INT64_MAX;
           });
}

StoredTensor parse_entry(const json& entry, std::string_view data, const std::string& origin,
                         const std::string& name) {
    const auto check = [&](bool holds) {
        require(holds, origin, " describes its tensor ", json(name), " wrongly; download or save it again");
    };
    check(entry.is_object() && entry.value("dtype", json()).is_string());
    const json shape = entry.value("shape", json()), offsets = entry.value("data_offsets", json());
    check(is_list_of_sizes(shape) && is_list_of_sizes(offsets) && offsets.size() == 2);
    const uint64_t begin = offsets[0], end = offsets[1];
    check(begin <= end);
    require(end <= data.size(), origin, " is cut short, inside its tensor ", json(name),
            "; download it again");

    StoredTensor tensor{entry["dtype"], shape, data.substr(begin, end - begin)};
    if (tensor.is_float()) {
        uint64_t bytes = tensor.dtype == "F32" ? 4 : 2;
        for (const int64_t size : tensor.shape) check(!__builtin_mul_overflow(bytes, size, &bytes));
        check(bytes == end - begin);
    }
    return tensor;
}

}  // namespace

// The bytes need not be aligned.
void StoredTensor::read(int64_t first, std::span<float> values) const {
    if (dtype == "F32") {
        std::copy_n(bytes.data() + 4 * first, values.size_bytes(), reinterpret_cast<char*>(values.data()));
        return;
    }
    const bool bf16 = dtype == "BF16";
    for (size_t i = 0; i < values.size(); ++i) {
        uint16_t bits = 0;
        std::memcpy(&bits, bytes.data() + 2 * (first + i), sizeof bits);
        values[i] = bf16 ? float(std::bit_cast<BF16>(bits)) : from_fp16(bits);
    }
}

std::map<std::string, StoredTensor> parse_safetensors(std::string_view file, const std::string& origin) {
    uint64_t header_bytes = 0;
    require(file.size() >= sizeof header_bytes, origin, " is cut short; download it again");
    std::memcpy(&header_bytes, file.data(), sizeof header_bytes);
    if (header_bytes > max_header_bytes) {
        refuse_failed_download(origin, file.substr(0, 1024));
        fail(origin, " is not a safetensors file; download it again");
    }
    file.remove_prefix(sizeof header_bytes);
    require(header_bytes <= file.size(), origin, " is cut short, inside its header; download it again");
    const json header = parse_json(file.substr(0, header_bytes), origin);
    require(header.is_object(), origin, " is not a safetensors file; download it again");

    std::map<std::string, StoredTensor> tensors;
    for (const auto& [name, entry] : header.items())
        if (name != "__metadata__")
            tensors[name] = parse_entry(entry, file.substr(header_bytes), origin, name);
    return tensors;
}

std::string safetensors_header(const std::vector<NamedShape>& tensors) {
    json header = {{"__metadata__", {{"format", "pt"}}}};
    int64_t offset = 0;
    for (const auto& [name, shape] : tensors) {
        int64_t bytes = sizeof(float);
        for (const int64_t size : shape) bytes *= size;
        header[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {offset, offset + bytes}}};
        offset += bytes;
    }
    std::string text = header.dump();
    text.resize(round_up(text.size(), 8), ' ');  // aligns the data
    return std::string(bytes_of(std::array{uint64_t(text.size())})) + text;
}
