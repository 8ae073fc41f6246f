#include "gpt/text/records.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>

#include "gpt/files.h"
#include "gpt/text/unicode.h"

namespace {

// Takes \uXXXX from the front of `rest`. Returns -1 if something else is there.
int32_t take_code_unit(std::string_view& rest) {
    uint16_t unit = 0;
    if (rest.size() < 6 || !rest.starts_with("\\u") ||
        std::from_chars(&rest[2], rest.data() + 6, unit, 16).ptr != rest.data() + 6)
        return -1;
    rest.remove_prefix(6);
    return unit;
}

// Takes a string, from after its opening quote, from the front of `rest`. Returns nothing if it is malformed.
std::optional<std::string> take_string(std::string_view& rest) {
    std::string text;
    text.reserve(rest.size());
    while (true) {
        size_t plain = 0;
        while (plain < rest.size() && rest[plain] != '"' && rest[plain] != '\\' &&
               uint8_t(rest[plain]) >= 0x20)
            plain++;
        text += rest.substr(0, plain);
        rest.remove_prefix(plain);
        if (rest.starts_with('"')) break;
        if (rest.size() < 2 || rest[0] != '\\') return std::nullopt;
        if (const size_t escape = std::string_view("n\"t\\/rbf").find(rest[1]);
            escape != std::string_view::npos) {
            text += "\n\"\t\\/\r\b\f"[escape];
            rest.remove_prefix(2);
            continue;
        }
        int32_t code = take_code_unit(rest);
        if (code >> 10 == 0xD800 >> 10) {  // a UTF-16 surrogate pair
            const int32_t low = take_code_unit(rest);
            code = low >> 10 == 0xDC00 >> 10 ? 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF)) : -1;
        }
        if (code < 0 || code >> 10 == 0xDC00 >> 10) return std::nullopt;
        append_character(code, text);
    }
    rest.remove_prefix(1);
    return text;
}

}  // namespace

// The JSON library takes as long over a string as the tokenizer does. So it gets the record with a marker in
// the text's place, and the whole line only if that shows anything unusual.
nlohmann::json parse_record(std::string_view line, const std::string& field) {
    const std::string key = '"' + field + "\":", marker = R"("\u0000")";
    std::string_view rest = line.substr(std::min(line.size(), line.find(key)));
    if (!rest.empty()) rest = strip_left(rest.substr(key.size()));
    if (rest.starts_with('"')) {
        const std::string_view before = line.substr(0, rest.data() - line.data());
        rest.remove_prefix(1);
        std::optional<std::string> text = take_string(rest);
        // What is left is short, which also bounds its nesting.
        if (text && before.size() + rest.size() < 4096 && !before.contains(marker) &&
            !rest.contains(marker)) {
            auto record =
                nlohmann::json::parse(std::string(before).append(marker).append(rest), nullptr, false);
            if (record.contains(field) && record[field] == std::string(1, '\0')) {
                record[field] = std::move(*text);
                return record;
            }
        }
    }
    return parse_json(line, "the record");
}
