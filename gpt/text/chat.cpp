#include "gpt/text/chat.h"

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <span>

#include "gpt/text/jinja.h"
#include "gpt/text/tokenizer_files.h"
#include "kernels/error.h"

using nlohmann::json;

namespace {

// Never part of UTF-8. Inside a message it breaks up whatever spells a special token, until the rendered text
// has been searched for those.
constexpr char escape_byte = '\xFF';

struct Style {
    std::string name;
    std::vector<std::string> special_tokens;  // that it needs; the first closes a turn
    std::string opening;                      // of an answer
    std::string source;                       // a template, for tokenizers that have none
};

std::vector<Style> known_styles(const std::string& eos) {
    return {
        {"chatml",
         {"<|im_end|>", "<|im_start|>"},
         "<|im_start|>assistant\n",
         R"({% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %})"
         R"({% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})"},
        {"llama3",
         {"<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"},
         "<|start_header_id|>assistant<|end_header_id|>\n\n",
         R"(<|begin_of_text|>{% for m in messages %})"
         R"({{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>' }})"
         R"({% endfor %}{% if add_generation_prompt %})"
         R"({{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %})"},
        {"plain",
         {eos},
         "Assistant:",
         R"({% for m in messages %}{{ m.role | capitalize + ': ' + m.content | trim }})"
         R"({{ eos_token if m.role == 'assistant' else '\n\n' }}{% endfor %})"
         R"({% if add_generation_prompt %}Assistant:{% endif %})"},
    };
}

bool suits(const Style& style, const Tokenizer& tokenizer) {
    return std::ranges::all_of(style.special_tokens,
                               [&](auto& token) { return tokenizer.find(token).has_value(); });
}

// Fails on a message that a template would drop or garble. Content given as a list of text parts is joined.
void normalize(json& message) {
    require(message.is_object() && message.contains("role"),
            R"(each message needs a "role" and a "content")");
    const json role = message["role"];
    if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
        fail("a message has the role ", role, ": use system, user, assistant or tool");
    }
    // Tables fill the fields that a record lacks with null.
    for (const char* field : {"tool_calls", "reasoning_content"}) {
        if (message.contains(field) && message[field].empty()) message.erase(field);
    }
    require(!message.contains("tool_calls"),
            "\"tool_calls\" are not supported: write each call into its message's \"content\"");
    json& content = message["content"];
    if (content.is_array()) {
        std::string text;
        for (const json& part : content) {
            require(part.contains("text") && part["text"].is_string(),
                    "a message has a part that is not text: remove it");
            text += part["text"].get<std::string>();
        }
        content = text;
    }
    if (!content.is_string())
        fail("a message's \"content\" is ", content.type_name(), ", not a string: fix or remove the record");
}

}  // namespace

std::string current_date() {
    const std::time_t seconds = std::time(nullptr);
    std::tm parts{};
    return concat(std::put_time(localtime_r(&seconds, &parts), "%F %T"));
}

ChatFormat::ChatFormat(const Tokenizer& tokenizer, const std::string& name, std::string date)
    : tokenizer_(tokenizer), date_(std::move(date)) {
    const TokenizerFiles& files = tokenizer.files();
    if (name.empty() && !files.chat_template.empty()) {
        adopt_own_template();
        return;
    }
    for (const Style& style : known_styles(files.token_names.at("eos_token"))) {
        if (name.empty() ? !suits(style, tokenizer) : name != style.name) continue;
        require(suits(style, tokenizer), "the tokenizer ", files.name, " lacks the special tokens of ", name,
                ", such as ", style.special_tokens[0], ": use --chat-template plain");
        source_ = style.source;
        template_ = std::make_shared<Template>(source_);
        opening_ = style.opening;
        closing_ = style.special_tokens[0];
        description_ =
            concat("the ", style.name, " chat template", name.empty() ? ", as the tokenizer has none" : "");
        return;
    }
    fail("--chat-template must be chatml, llama3 or plain, not ", name);
}

// Runs the template on a short chat, to see how it marks an answer.
void ChatFormat::adopt_own_template() {
    const TokenizerFiles& files = tokenizer_.files();
    source_ = files.chat_template;
    description_ = "the tokenizer's chat template";
    try {
        template_ = std::make_shared<Template>(source_);
        const std::string text = render(json::parse(R"({"messages": [{"role": "user", "content": "Ping?"},
                                                                     {"role": "assistant", "content": "Pong!"}]})"),
                                        false);
        for (const Style& style : known_styles(files.token_names.at("eos_token"))) {
            const size_t opening = text.find(style.opening, text.find("Ping?"));
            if (!suits(style, tokenizer_) ||
                text.find("Pong!" + style.special_tokens[0], opening) == std::string::npos)
                continue;
            opening_ = style.opening;
            closing_ = style.special_tokens[0];
            return;
        }
        fail("its turns are neither ChatML nor Llama 3");
    } catch (const std::runtime_error& error) {
        fail("the chat template of ", files.name, " is not supported (", error.what(),
             "): choose one with --chat-template chatml, llama3 or plain, or render the chats yourself into "
             "\"prompt\" and \"completion\"");
    }
}

void ChatFormat::escape(json& value) const {
    if (value.is_structured()) {
        for (json& part : value) escape(part);
    }
    if (!value.is_string()) return;
    const std::string& text = value.get_ref<const std::string&>();
    std::string escaped;
    const auto next_special = [&](size_t from) {
        const AddedTokens::Match match = tokenizer_.files().special.find(text, from);
        return text.size() - strip_left(std::string_view(text).substr(match.begin)).size();
    };
    size_t special = next_special(0), opening = text.find(opening_), closing = text.find(closing_);
    for (size_t at = 0; at < text.size();) {
        const size_t end = std::min({special, opening, closing}) + 1;
        escaped.append(text, at, end - at);
        if (end <= text.size()) escaped += escape_byte;
        at = end;
        if (special < at && at < text.size()) special = next_special(at);
        if (opening < at) opening = text.find(opening_, at);
        if (closing < at) closing = text.find(closing_, at);
    }
    value = escaped;
}

std::string ChatFormat::render(json variables, bool open_answer) const {
    for (json& message : variables["messages"]) normalize(message);
    if (!opening_.empty()) escape(variables);
    for (const auto& [name, spelling] : tokenizer_.files().token_names) variables[name] = spelling;
    variables["add_generation_prompt"] = open_answer;
    variables["tools"] = variables["documents"] = nullptr;
    return template_->render(variables, date_);
}

void ChatFormat::append_rendered(std::string_view text, Encoder& encoder, Tokens& out) const {
    tokenizer_.files().special.split(text, out, [&](std::string_view part) {
        std::string plain(part);
        std::erase(plain, escape_byte);
        encoder.append(plain, out);
    });
}

Tokens ChatFormat::prompt(const std::vector<Message>& messages) const {
    json list = json::array();
    for (const Message& message : messages)
        list.push_back({{"role", message.role}, {"content", message.content}});
    Encoder encoder(tokenizer_, 256);
    Tokens tokens;
    append_rendered(render({{"messages", list}}, true), encoder, tokens);
    return tokens;
}

Example ChatFormat::example(const json& record, Encoder& encoder) const {
    require(record.value("tools", json()).empty(),
            "\"tools\" are not supported: describe them in a system message");
    const bool split = record.value("messages", json()).is_null();
    json messages = record[split ? "prompt" : "messages"];
    require(messages.is_array(), R"("messages" must be a list of {"role": ..., "content": ...})");
    const size_t first_trained = split ? messages.size() : 0;
    if (split) messages.insert(messages.end(), record["completion"].begin(), record["completion"].end());
    if (messages.empty()) return {};
    const std::string rendered = render({{"messages", messages}}, false);

    // An empty answer would teach the model to say nothing, and "weight": 0 is the usual way to exempt a
    // turn.
    std::vector<bool> wanted;
    for (size_t i = 0; i < messages.size(); i++) {
        const json& message = messages[i];
        if (message["role"] != "assistant") continue;
        wanted.push_back(i >= first_trained && message["content"] != "" &&
                         message.value("weight", json()) != 0);
    }

    // Turn by turn. The answer begins at the first token that differs from those of the turn's opening.
    Example example;
    size_t answers = 0;
    for (std::string_view rest = rendered; !rest.empty();) {
        const std::string_view turn =
            rest.substr(0, std::min(rest.find(closing_), rest.size()) + closing_.size());
        rest.remove_prefix(turn.size());
        const int64_t first = std::ssize(example.tokens);
        append_rendered(turn, encoder, example.tokens);
        example.trained.resize(example.tokens.size(), false);
        const size_t opening = turn.find(opening_);
        if (opening == std::string::npos || !turn.ends_with(closing_)) continue;
        ++answers;
        if (answers > wanted.size() || !wanted[answers - 1]) continue;
        Tokens before;
        append_rendered(turn.substr(0, opening + opening_.size()), encoder, before);
        const auto answer =
            std::ranges::mismatch(before, std::span(example.tokens).subspan(first)).in1 - before.begin();
        std::fill(example.trained.begin() + first + answer, example.trained.end(), true);
    }
    require(answers == wanted.size(), "the chat template makes ", answers, " answers of ", wanted.size(),
            " assistant messages: choose another with --chat-template");
    return example;
}

int32_t ChatFormat::end_of_turn() const { return tokenizer_.files().added_ids.at(closing_); }
