// One line of JSON Lines.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

// The same as parsing `line`, which must be valid UTF-8, but faster where most of it is the string in
// `field`.
nlohmann::json parse_record(std::string_view line, const std::string& field);
