// Reads a JSON object's fields, with errors that name the file and the key. A null counts as absent.
#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "gpt/model/config.h"

struct JsonFields {
    using json = nlohmann::json;

    json fields;
    std::string origin;

    JsonFields(json object, std::string origin) : fields(std::move(object)), origin(std::move(origin)) {
        require(fields.is_object(), this->origin, " is not a JSON object; download it again");
    }

    bool has(const std::string& key) const { return fields.contains(key) && !fields.at(key).empty(); }

    // Without a fallback, the field must be there.
    int64_t integer(const std::string& key, std::optional<int64_t> fallback = {}) const {
        const auto fits = [](const json& value) { return value.is_number_unsigned() && value <= INT32_MAX; };
        return get(key, fallback, fits, "a whole number from 0 to 2147483647");
    }
    double number(const std::string& key, std::optional<double> fallback = {}) const {
        return get(key, fallback, &json::is_number, "a number");
    }
    double positive(const std::string& key, std::optional<double> fallback = {}) const {
        const auto fits = [](const json& value) { return value.is_number() && value > 0; };
        return get(key, fallback, fits, "a positive number");
    }
    bool flag(const std::string& key, std::optional<bool> fallback = {}) const {
        return get(key, fallback, &json::is_boolean, "true or false");
    }
    std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const {
        return get(key, fallback, &json::is_string, "a string");
    }
    JsonFields object(const std::string& key) const {
        return {has(key) ? fields.at(key) : json::object(), concat(origin, ": ", key)};
    }

    // One id or a list. transformers saves its default ids even for a vocabulary that ends before them.
    std::vector<int32_t> tokens(const std::string& key, int64_t vocab) const {
        std::vector<int32_t> ids;
        for (const json& id : fields.value(key, json())) {
            require(id.is_number_integer(), origin, ": ", key, " must be a token id or a list of them");
            if (id >= 0 && id < vocab) ids.push_back(id);
        }
        return ids;
    }

    // Refuses a feature by name, unless it is absent or has one of these values.
    void allow_only(const std::string& key, const std::vector<json>& values) const {
        if (!has(key) || std::ranges::contains(values, fields.at(key))) return;
        if (values.empty()) fail(origin, ": ", key, " is not implemented; use a model without it");
        fail(origin, ": ", key, " = ", fields.at(key), " is not implemented; use a model that has one of ",
             json(values));
    }

private:
    template <class Value, class Test>
    Value get(const std::string& key, const std::optional<Value>& fallback, Test fits,
              const char* kind) const {
        if (!has(key) && fallback) return *fallback;
        require(has(key) && std::invoke(fits, fields.at(key)), origin, ": ", key, " must be ", kind);
        return fields.at(key).get<Value>();
    }
};

// What config.json and generation_config.json both say.
nlohmann::json special_token_fields(const Config& config);
