// As much of Jinja as chat templates use, with the settings that transformers renders them under. Running a
// model's own template gets every revision of it right. Anything else in the language is an error, by name.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

struct TemplateScope;

class Template {
public:
    explicit Template(std::string_view source);

    // `date` is the moment that strftime_now reports, as "2025-12-31 23:59:59".
    std::string render(const nlohmann::json& variables, const std::string& date) const;

private:
    std::function<void(TemplateScope&, std::string&)> body_;
};
