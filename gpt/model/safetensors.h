// The safetensors format: the length of a JSON header, the header, then each tensor's bytes.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

struct StoredTensor {
    std::string dtype;  // as the format spells it: "F32", "BF16", "F16", ...
    std::vector<int64_t> shape;
    std::string_view bytes;

    bool is_float() const { return dtype == "F32" || dtype == "BF16" || dtype == "F16"; }

    // Converts the elements from `first` on. Only for a tensor that `is_float`.
    void read(int64_t first, std::span<float> values) const;
};

// The tensors point into `file`, which is checked against its header. `origin` names it in errors.
std::map<std::string, StoredTensor> parse_safetensors(std::string_view file, const std::string& origin);

// All that comes before the data in a file of these FP32 tensors, in this order.
struct NamedShape {
    std::string name;
    std::vector<int64_t> shape;
};
std::string safetensors_header(const std::vector<NamedShape>& tensors);
