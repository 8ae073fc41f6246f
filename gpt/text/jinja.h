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

    std::string render(const nlohmann::json& variables) const;

private:
    std::function<void(TemplateScope&, std::string&)> body_;
};
