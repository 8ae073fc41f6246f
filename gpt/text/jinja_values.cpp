#include "gpt/text/jinja_values.h"

#include <algorithm>
#include <cctype>
#include <ctime>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "gpt/text/unicode.h"
#include "kernels/error.h"

using nlohmann::json;

namespace jinja {

namespace {

const std::string& string_of(const Value& value) { return defined(value).get_ref<const std::string&>(); }

Value strip(const std::string& name, std::string_view text, const Value& characters) {
    const bool left = name != "rstrip", right = name != "lstrip";
    if (characters) {
        const std::string& set = string_of(characters);
        if (left) text.remove_prefix(std::min(text.size(), text.find_first_not_of(set)));
        if (right) text = text.substr(0, text.find_last_not_of(set) + 1);
    } else {
        if (left) text = strip_left(text);
        if (right) text = strip_right(text);
    }
    return make_value(text);
}

Value split(std::string_view text, const std::string& separator) {
    require(!separator.empty(), "it splits at an empty string");
    json parts = json::array();
    for (size_t at = 0; at <= text.size();) {
        const size_t end = std::min(text.size(), text.find(separator, at));
        parts.push_back(text.substr(at, end - at));
        at = end + separator.size();
    }
    return make_value(std::move(parts));
}

Value capitalize(std::string text) {
    for (char& c : text) c = char(&c == text.data() ? std::toupper(uint8_t(c)) : std::tolower(uint8_t(c)));
    return make_value(text);
}

Value range(int64_t start, int64_t stop, int64_t step) {
    require(step != 0 && (stop - start) / step <= 100'000, "it uses an endless range");
    json numbers = json::array();
    for (int64_t i = start; step > 0 ? i < stop : i > stop; i += step) numbers.push_back(i);
    return make_value(std::move(numbers));
}

Value format_date(const std::string& format, const std::string& date) {
    std::tm parts{};
    require(strptime(date.c_str(), "%F %T", &parts) != nullptr, "the date ", date, " is malformed");
    return make_value(concat(std::put_time(&parts, format.c_str())));
}

bool contains(const Value& whole, const Value& part) {
    if (!whole || !part) return false;
    if (whole->is_string()) return string_of(whole).contains(string_of(part));
    return whole->is_object() ? whole->contains(string_of(part))
                              : std::count(whole->begin(), whole->end(), *part) > 0;
}

}  // namespace

Value make_value(json value) { return std::make_shared<const json>(std::move(value)); }

const json& defined(const Value& value) {
    require(value != nullptr, "it uses an undefined value");
    return *value;
}

bool is_true(const Value& value) {
    if (!value || value->empty()) return false;
    return value->is_string() ? !string_of(value).empty() : *value != false && *value != 0;
}

std::string text_of(const Value& value) {
    if (!value) return "";
    require(value->is_string() || value->is_number_integer(), "it prints a value of type ",
            value->type_name());
    return value->is_string() ? string_of(value) : value->dump();
}

Value member(const Value& parent, const json& key) {
    const json& whole = defined(parent);
    if (key.is_string()) {
        const auto found = whole.find(key.get_ref<const std::string&>());
        return found == whole.end() ? nullptr : Value(parent, &*found);
    }
    require(whole.is_array(), "it indexes a value of type ", whole.type_name());
    const size_t index = key.get<int64_t>() + (key < 0 ? whole.size() : 0);
    return index < whole.size() ? Value(parent, &whole[index]) : nullptr;
}

Value slice(const Value& list, const Value& start, const Value& stop, const Value& step) {
    require(defined(list).is_array(), "it slices a value of type ", list->type_name());
    const int64_t size = std::ssize(*list), stride = step ? step->get<int64_t>() : 1;
    const int64_t low = stride < 0 ? -1 : 0, high = size + low;
    const auto bound = [&](const Value& given, int64_t otherwise) {
        return given ? std::clamp(given->get<int64_t>() + (*given < 0 ? size : 0), low, high) : otherwise;
    };
    const Value indices =
        range(bound(start, stride < 0 ? high : low), bound(stop, stride < 0 ? low : high), stride);
    json items = json::array();
    for (const size_t index : *indices) items.push_back((*list)[index]);
    return make_value(std::move(items));
}

Value binary(const std::string& operation, const Value& left, const Value& right) {
    if (operation == "==" || operation == "!=") {
        return make_value((left && right ? *left == *right : left == right) == (operation == "=="));
    }
    if (operation == "in") return make_value(contains(right, left));
    if (operation == "~") return make_value(text_of(left) + text_of(right));
    if (operation == "+" && defined(left).is_string()) return make_value(string_of(left) + string_of(right));
    const int64_t a = defined(left), b = defined(right);
    if (operation == "+") return make_value(a + b);
    if (operation == "-") return make_value(a - b);
    if (operation == "%") {
        require(b > 0, "it divides by ", b);
        return make_value((a % b + b) % b);
    }
    return make_value(a == b ? operation.ends_with('=') : (a < b) == operation.starts_with('<'));
}

bool passes(const std::string& test, const Value& value) {
    if (test == "defined" || test == "undefined") return (value != nullptr) == (test == "defined");
    if (test == "none") return value && value->is_null();
    if (test == "true" || test == "false") return value && *value == (test == "true");
    if (test == "string") return value && value->is_string();
    if (test == "mapping") return value && value->is_object();
    if (test == "iterable" || test == "sequence")
        return !value || value->is_structured() || value->is_string();
    fail("it uses the test `", test, "`");
}

Value call(const std::string& name, const std::vector<Value>& arguments) {
    const auto is = [&](const char* wanted, size_t count) {
        return name == wanted && arguments.size() == count;
    };
    const Value first = arguments.empty() ? nullptr : arguments[0],
                second = arguments.size() < 2 ? nullptr : arguments[1];
    if (name == "trim" || name == "strip" || name == "lstrip" || name == "rstrip")
        return strip(name, text_of(first), second);
    if (is("length", 1)) {
        if (!defined(first).is_string()) return make_value(first->size());
        return make_value(
            std::ranges::count_if(string_of(first), [](char c) { return !continues_character(c); }));
    }
    if (is("startswith", 2)) return make_value(string_of(first).starts_with(string_of(second)));
    if (is("endswith", 2)) return make_value(string_of(first).ends_with(string_of(second)));
    if (is("split", 2)) return split(string_of(first), string_of(second));
    if (is("capitalize", 1)) return capitalize(string_of(first));
    if (is("string", 1)) return make_value(text_of(first));
    if (is("default", 2)) return first ? first : second;
    if (is("get", 2) || is("get", 3)) {
        const Value found = member(first, defined(second));
        return found ? found : arguments.size() == 3 ? arguments[2] : make_value(nullptr);
    }
    if (is("range", 1)) return range(0, defined(first), 1);
    if (is("range", 2)) return range(defined(first), defined(second), 1);
    if (is("range", 3)) return range(defined(first), defined(second), defined(arguments[2]));
    if (is("strftime_now", 2)) return format_date(string_of(first), string_of(second));
    if (is("raise_exception", 1)) fail("it says: ", text_of(first));
    fail("it uses `", name, "`");
}

}  // namespace jinja
