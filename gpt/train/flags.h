// Declares flags to cxxopts, and afterwards checks their values and stores them.
#pragma once

#include <charconv>
#include <functional>
#include <iostream>
#include <map>
#include <optional>

// Values are taken whole, commas included, and without the cost of compiling regular expressions.
#define CXXOPTS_VECTOR_DELIMITER '\0'
#define CXXOPTS_NO_REGEX
#include <cxxopts.hpp>

#include "gpt/train/version.h"
#include "kernels/error.h"

using Words = std::vector<std::string>;

class Flags {
public:
    Flags(const std::string& program, const std::string& usage) : program_(program), parser_(program, usage) {
        parser_.set_width(110).custom_help("").allow_unrecognised_options();
        parser_.add_options()("h,help", "Print this help")("version",
                                                           "Print the commit, back ends and cards");
    }

    void group(const std::string& title) { groups_.push_back(title); }

    void toggle(const std::string& names, bool& target, const std::string& help) {
        parser_.add_options(groups_.back())(names, help, cxxopts::value(target));
    }

    template <class Target>
    void text(const std::string& names, const char* kind, Target& target, const std::string& help) {
        add(names, kind, help, [=, &target](const std::string& value) {
            // An unset shell variable must not pass for a flag that was left out.
            require(!value.empty() || kind == std::string("TEXT"), "--", long_name(names),
                    " is empty: give it a value, or leave it out");
            target = value;
        });
    }

    void list(const std::string& names, const char* kind, Words& target, const std::string& help) {
        add(names, kind, help, [&target](const std::string& value) { target.push_back(value); });
    }

    template <class Target>
    void choice(const std::string& names, const std::string& choices, Target& target,
                const std::string& help) {
        add(names, "NAME", choices + ". " + help, [=, &target](const std::string& value) {
            require((", " + choices + ",").contains(" " + value + ","), "--", long_name(names),
                    " cannot be '", value, "': choose from ", choices);
            target = value;
        });
    }

    template <class Target>
    void whole(const std::string& names, Target& target, int64_t least, int64_t most,
               const std::string& help) {
        add(names, "N", help,
            [=, &target](const auto& value) { target = number(names, value, least, most); });
    }

    template <class Target>
    void real(const std::string& names, Target& target, double least, double most, const std::string& help) {
        add(names, "X", help,
            [=, &target](const auto& value) { target = number(names, value, least, most); });
    }

    // Returns the words that belong to no flag, or nothing if it has answered --help or --version.
    std::optional<Words> parse(const Words& words) try {
        std::vector<const char*> argv{program_.c_str()};
        for (const std::string& word : words) argv.push_back(word.c_str());
        const cxxopts::ParseResult given = parser_.parse(int(argv.size()), argv.data());
        if (given.count("version")) {
            print_version(std::cout);
            return std::nullopt;
        }
        if (given.count("help") || words.empty()) {
            std::cout << parser_.help(groups_, false);
            return std::nullopt;
        }
        for (const std::string& word : given.unmatched())
            require(word == "-" || !word.starts_with('-'), "'", program_, "' has no flag ", word, ": see '",
                    program_, " --help'");
        for (const cxxopts::KeyValue& flag : given.arguments())
            if (stores_.contains(flag.key())) stores_[flag.key()](flag.value());
        return given.unmatched();
    } catch (const cxxopts::exceptions::exception& error) {
        fail(error.what(), ": see '", program_, " --help'");
    }

private:
    using Store = std::function<void(const std::string&)>;

    static std::string long_name(const std::string& names) { return names.substr(names.find(',') + 1); }

    template <class Number>
    static Number number(const std::string& names, const std::string& text, Number least, Number most) {
        Number value{};
        const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
        require(error == std::errc() && end == text.data() + text.size() && value >= least && value <= most,
                "--", long_name(names), " cannot be '", text, "': give a ",
                std::is_integral_v<Number> ? "whole number" : "number", " from ", least, " to ", most);
        return value;
    }

    void add(const std::string& names, const char* kind, const std::string& help, Store store) {
        parser_.add_options(groups_.back())(names, help, cxxopts::value<Words>(), kind);
        stores_[long_name(names)] = std::move(store);
    }

    std::string program_;
    cxxopts::Options parser_;
    Words groups_{""};
    std::map<std::string, Store> stores_;
};
