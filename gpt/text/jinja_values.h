// What Jinja's operators, filters, methods and tests do to values.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace jinja {

// Null is "undefined". A member shares its parent, so looking one up copies nothing.
using Value = std::shared_ptr<const nlohmann::json>;

Value make_value(nlohmann::json value);
const nlohmann::json& defined(const Value& value);
bool is_true(const Value& value);
std::string text_of(const Value& value);

Value member(const Value& parent, const nlohmann::json& key);
Value slice(const Value& list, const Value& start, const Value& stop, const Value& step);
Value binary(const std::string& operation, const Value& left, const Value& right);
bool passes(const std::string& test, const Value& value);

// A function, or a filter or method with its subject as the first argument.
Value call(const std::string& name, const std::vector<Value>& arguments);

}  // namespace jinja
