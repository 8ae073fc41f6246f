#include "gpt/text/jinja.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <nlohmann/json.hpp>

#include "gpt/text/jinja_values.h"
#include "gpt/text/unicode.h"
#include "kernels/error.h"

using namespace jinja;
using nlohmann::json;

// The variables of the template, or of one pass through a loop.
struct TemplateScope {
    TemplateScope* outer = nullptr;
    std::map<std::string, Value> variables = {};

    Value& operator[](const std::string& name) {
        return outer && !variables.contains(name) ? (*outer)[name] : variables[name];
    }
};

namespace {

constexpr size_t max_bytes = 100'000, max_words = 4000;
constexpr int max_depth = 50;  // of brackets

using Scope = TemplateScope;
using Expression = std::function<Value(Scope&)>;
using Statement = std::function<void(Scope&, std::string&)>;

struct Word {
    enum Kind : uint8_t { text, string, code } kind;  // outside the tags; quoted; any other word or sign
    std::string spelling;
};

std::string take_string(std::string_view& source) {
    std::string text;
    size_t at = 1;
    for (; at + 1 < source.size() && source[at] != source[0]; at++) {
        const size_t escape = source[at] == '\\' ? std::string_view("ntr\\'\"").find(source[++at]) : 6;
        require(escape != std::string_view::npos, "it uses the escape \\", source[at]);
        text += escape < 3 ? "\n\t\r"[escape] : source[at];
    }
    source.remove_prefix(std::min(source.size(), at + 1));
    return text;
}

// Reads the inside of a tag, up to `close` or "-" and `close`.
void take_code(std::string_view& source, std::string_view close, std::vector<Word>& words) {
    while (source = strip_left(source), !source.substr(source.starts_with('-')).starts_with(close)) {
        require(!source.empty(), "a tag is not closed");
        if (source[0] == '\'' || source[0] == '"') {
            words.push_back({Word::string, take_string(source)});
            continue;
        }
        size_t size = 0;
        while (size < source.size() && (std::isalnum(uint8_t(source[size])) || source[size] == '_')) size++;
        if (size == 0) size = source.find_first_of("=!<>") == 0 && source.substr(1).starts_with('=') ? 2 : 1;
        words.push_back({Word::code, std::string(source.substr(0, size))});
        source.remove_prefix(size);
    }
}

// A "-" in a tag strips the white space beside it. A statement or comment also takes the indentation before
// it and the newline after it.
std::vector<Word> split_words(std::string_view source) {
    std::vector<Word> words;
    const char* const start = source.data();
    if (source.ends_with('\n')) source.remove_suffix(1);
    while (true) {
        const size_t open =
            std::min({source.find("{{"), source.find("{%"), source.find("{#"), source.size()});
        std::string_view text = source.substr(0, open);
        source.remove_prefix(open);
        const std::string tag(source.substr(0, 2)), close = tag == "{{" ? "}}" : tag == "{%" ? "%}" : "#}";
        source.remove_prefix(tag.size());
        if (source.starts_with('-')) {
            text = strip_right(text);
            source.remove_prefix(1);
        } else if (tag == "{%" || tag == "{#") {
            const std::string_view bare = text.substr(0, text.find_last_not_of(" \t") + 1);
            if (bare.data() + bare.size() == start || bare.data()[std::ssize(bare) - 1] == '\n') text = bare;
        }
        if (!text.empty()) words.push_back({Word::text, std::string(text)});
        if (tag.empty()) return words;

        if (tag == "{#") {
            require(source.contains(close), "a comment is not closed");
            source.remove_prefix(source.find(close) - source.substr(0, source.find(close)).ends_with('-'));
        } else {
            words.push_back({Word::code, tag});
            take_code(source, close, words);
            words.push_back({Word::code, close});
        }
        source = source.starts_with('-') ? strip_left(source.substr(3)) : source.substr(2);
        if (tag != "{{" && source.starts_with('\n')) source.remove_prefix(1);
    }
}

Expression constant(const json& value) {
    return [shared = make_value(value)](Scope&) { return shared; };
}

Expression negated(const Expression& operand) {
    return [=](Scope& scope) { return make_value(!is_true(operand(scope))); };
}

// Recursive descent. Each rule returns a closure that evaluates what it read.
class Parser {
public:
    explicit Parser(std::vector<Word> words) : words_(std::move(words)) {}

    Statement whole() {
        Statement body = block();
        if (at_ < words_.size()) unexpected();
        return body;
    }

private:
    bool sees(std::string_view code, size_t ahead = 0) const {
        return at_ + ahead < words_.size() && words_[at_ + ahead].kind == Word::code &&
               words_[at_ + ahead].spelling == code;
    }
    bool accept(std::string_view code) {
        if (!sees(code)) return false;
        at_++;
        return true;
    }
    void expect(std::string_view code) {
        if (!accept(code)) unexpected();
    }
    [[noreturn]] void unexpected() const {
        fail(at_ < words_.size() ? "it uses `" + words_[at_].spelling + "` in a way that we do not know"
                                 : "it ends early");
    }
    std::string name() {
        if (at_ == words_.size() || words_[at_].kind != Word::code ||
            !std::isalnum(uint8_t(words_[at_].spelling.back())))
            unexpected();
        return words_[at_++].spelling;
    }

    // Up to and including the "{%" of a tag that ends or continues the statement around it.
    Statement block() {
        std::vector<Statement> parts;
        while (at_ < words_.size()) {
            if (words_[at_].kind == Word::text) {
                parts.emplace_back(
                    [text = words_[at_++].spelling](Scope&, std::string& out) { out += text; });
            } else if (accept("{{")) {
                parts.emplace_back(
                    [value = expression()](Scope& scope, std::string& out) { out += text_of(value(scope)); });
                expect("}}");
            } else {
                expect("{%");
                Statement next = accept("if")           ? conditional()
                                 : accept("for")        ? loop()
                                 : accept("set")        ? assignment()
                                 : accept("generation") ? body_until("endgeneration")
                                                        : nullptr;
                if (!next) break;
                parts.push_back(std::move(next));
                expect("%}");
            }
        }
        return [parts = std::move(parts)](Scope& scope, std::string& out) {
            for (const Statement& part : parts) part(scope, out);
        };
    }

    Statement body_until(std::string_view end) {
        expect("%}");
        Statement body = block();
        expect(end);
        return body;
    }

    Statement conditional() {
        const Expression condition = expression();
        expect("%}");
        const Statement yes = block();
        const Statement no = accept("elif") ? conditional() : accept("else") ? body_until("endif") : nullptr;
        if (!no) expect("endif");
        return [=](Scope& scope, std::string& out) {
            if (const Statement& branch = is_true(condition(scope)) ? yes : no) branch(scope, out);
        };
    }

    Statement loop() {
        const std::string item = name();
        const bool pairs = accept(",") && !name().empty();  // templates do this for tool calls only
        expect("in");
        const Expression items = operations(0);
        return [=, body = body_until("endfor")](Scope& scope, std::string& out) {
            require(!pairs, "it loops over pairs");
            const Value list = items(scope);
            const size_t size = list ? list->size() : 0;
            for (size_t i = 0; i < size; i++) {
                const Value state = make_value({{"index0", i},
                                                {"index", i + 1},
                                                {"first", i == 0},
                                                {"last", i + 1 == size},
                                                {"length", size}});
                Scope inner{&scope, {{item, member(list, i)}, {"loop", state}}};
                body(inner, out);
            }
        };
    }

    Statement assignment() {
        const std::string variable = name(), field = accept(".") ? name() : "";
        expect("=");
        return [=, value = expression()](Scope& scope, std::string&) {
            if (field.empty()) {
                scope.variables[variable] = value(scope);
                return;
            }
            json changed = defined(scope[variable]);  // a namespace, which outlives the loops that change it
            changed[field] = defined(value(scope));
            scope[variable] = make_value(std::move(changed));
        };
    }

    Expression expression() {
        require(++depth_ <= max_depth, "it nests more than ", max_depth, " levels deep");
        Expression value = operations(0);
        depth_--;
        if (!accept("if")) return value;
        const Expression condition = operations(0), other = accept("else") ? expression() : constant("");
        return [=](Scope& scope) { return (is_true(condition(scope)) ? value : other)(scope); };
    }

    Expression operations(size_t level) {
        // From the loosest binding to the tightest. "not" stands between the second and the third.
        static const std::vector<std::vector<std::string>> levels{
            {"or"}, {"and"}, {"==", "!=", "<", "<=", ">", ">=", "in", "not"}, {"+", "-"}, {"~"}, {"%"}};
        if (level == levels.size()) return suffixes();
        if (level == 2 && accept("not")) return negated(operations(level));
        Expression left = operations(level + 1);
        while (true) {
            const auto found =
                std::ranges::find_if(levels[level], [&](const std::string& sign) { return accept(sign); });
            if (found == levels[level].end()) return left;
            if (*found == "not") expect("in");
            left = [left, right = operations(level + 1),
                    sign = *found == "not" ? "in" : *found](Scope& scope) {
                const Value first = left(scope);
                if (sign == "or" || sign == "and")
                    return is_true(first) == (sign == "or") ? first : right(scope);
                return binary(sign, first, right(scope));
            };
            if (*found == "not") left = negated(left);
        }
    }

    // A value with its members, subscripts, method calls, filters and tests.
    Expression suffixes() {
        Expression value = atom();
        while (true) {
            if (accept("[")) {
                value = subscript(value);
            } else if (accept("|") || (sees("(", 2) && accept("."))) {
                value = invocation(name(), {value});
            } else if (accept(".")) {
                value = [value, key = json(name())](Scope& scope) { return member(value(scope), key); };
            } else if (accept("is")) {
                const bool wanted = !accept("not");
                value = [value, wanted, test = name()](Scope& scope) {
                    return make_value(passes(test, value(scope)) == wanted);
                };
            } else {
                return value;
            }
        }
    }

    Expression subscript(const Expression& subject) {
        const Expression absent = [](Scope&) { return Value(); };
        std::vector<Expression> parts;
        do {
            parts.push_back(sees(":") || sees("]") ? absent : expression());
        } while (parts.size() < 3 && accept(":"));
        expect("]");
        if (parts.size() == 1)
            return [=](Scope& scope) { return member(subject(scope), defined(parts[0](scope))); };
        parts.resize(3, absent);
        return [=](Scope& scope) {
            return slice(subject(scope), parts[0](scope), parts[1](scope), parts[2](scope));
        };
    }

    struct Item {
        std::string keyword;  // empty for a positional one
        Expression value;
    };

    std::vector<Item> items_until(std::string_view close) {
        std::vector<Item> items;
        while (!accept(close)) {
            const std::string keyword = sees("=", 1) ? name() : "";
            if (!keyword.empty()) expect("=");
            items.push_back({keyword, expression()});
            if (!sees(close)) expect(",");
        }
        return items;
    }

    // A keyword joins the function's name, which makes it one that `call` refuses if it is ever reached.
    Expression invocation(std::string function, std::vector<Expression> arguments) {
        for (const Item& item : accept("(") ? items_until(")") : std::vector<Item>()) {
            if (!item.keyword.empty()) function += " with " + item.keyword;
            arguments.push_back(item.value);
        }
        return [=](Scope& scope) {
            std::vector<Value> values;
            for (const Expression& argument : arguments) values.push_back(argument(scope));
            if (function == "strftime_now") values.push_back(scope[function]);
            return call(function, values);
        };
    }

    Expression collection(const json& empty, std::string_view close) {
        return [empty = make_value(empty), items = items_until(close)](Scope& scope) {
            json all = *empty;
            for (const Item& item : items)
                (all.is_array() ? all[all.size()] : all[item.keyword]) = defined(item.value(scope));
            return make_value(std::move(all));
        };
    }

    Expression atom() {
        if (at_ < words_.size() && words_[at_].kind == Word::string) return constant(words_[at_++].spelling);
        if (accept("-"))
            return [operand = atom()](Scope& scope) { return binary("-", make_value(0), operand(scope)); };
        if (accept("[")) return collection(json::array(), "]");
        if (accept("(")) {
            Expression inner = expression();
            expect(")");
            return inner;
        }
        const std::string word = name();
        if (std::isdigit(uint8_t(word[0]))) return constant(json::parse(word));
        if (word == "true" || word == "True") return constant(true);
        if (word == "false" || word == "False") return constant(false);
        if (word == "none" || word == "None") return constant(nullptr);
        if (word == "namespace" && accept("(")) return collection(json::object(), ")");
        if (sees("(")) return invocation(word, {});
        return [word](Scope& scope) { return scope[word]; };
    }

    std::vector<Word> words_;
    size_t at_ = 0;
    int depth_ = 0;
};

}  // namespace

Template::Template(std::string_view source) {
    require(source.size() <= max_bytes, "it has more than ", max_bytes, " bytes");
    std::vector<Word> words = split_words(source);
    require(words.size() <= max_words, "it has more than ", max_words, " words and signs");
    try {
        body_ = Parser(std::move(words)).whole();
    } catch (const json::exception&) {
        fail("it has a malformed number");
    }
}

std::string Template::render(const json& variables, const std::string& date) const {
    Scope scope{nullptr, {{"strftime_now", make_value(date)}}};  // templates also ask whether it is defined
    for (const auto& item : variables.items()) scope[item.key()] = Value(Value(), &item.value());
    std::string out;
    try {
        body_(scope, out);
    } catch (const std::exception& error) {
        fail("the template fails: ", error.what());
    }
    return out;
}
