#include "gpt/text/tokenizer_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "gpt/files.h"
#include "kernels/error.h"

using nlohmann::json;

namespace {

// Without a class, transformers would guess one from the model, which may be of another family.
constexpr const char* plain_class = "PreTrainedTokenizerFast";

// tokenizer.json spells each byte as a visible character: itself if it is one, else the next from U+0100 on.
constexpr std::array<int32_t, 256> byte_characters = [] {
    std::array<int32_t, 256> characters{};
    int32_t spare = 0x100;
    for (int byte = 0; byte < 256; byte++) {
        characters[byte] = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD) ? byte : spare++;
    }
    return characters;
}();

std::string spell_byte(int byte) {
    std::string spelling;
    append_character(byte_characters[byte], spelling);
    return spelling;
}

// The bytes that a vocabulary entry spells. An entry with any other character stands for itself.
std::string spelled_bytes(std::string_view spelling) {
    static constexpr auto character_bytes = [] {
        std::array<int, 0x200> bytes{};
        bytes.fill(-1);
        for (int byte = 0; byte < 256; byte++) bytes[byte_characters[byte]] = byte;
        return bytes;
    }();
    std::string bytes;
    for (size_t at = 0; at < spelling.size();) {
        const auto [code, size] = first_character(spelling.substr(at));
        if (size_t(code) >= character_bytes.size() || character_bytes[code] < 0) return std::string(spelling);
        bytes += char(character_bytes[code]);
        at += size;
    }
    return bytes;
}

// `bytes` is an ordinary tokenizer.json with no merges, so that it exports like any other.
std::string byte_tokenizer_json() {
    json file = json::parse(R"({
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": "<|endoftext|>", "special": true, "normalized": false,
                          "single_word": false, "lstrip": false, "rstrip": false}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
        "model": {"type": "BPE", "vocab": {"<|endoftext|>": 256}, "merges": []}})");
    file["decoder"] = file["pre_tokenizer"];
    for (int byte = 0; byte < 256; byte++) file["model"]["vocab"][spell_byte(byte)] = byte;
    return file.dump();
}

template <class... Parts>
void supported(bool holds, const Parts&... feature) {
    if (!holds) throw std::domain_error(concat(feature...));
}

bool is_set(const json& object, const char* key) {
    const auto value = object.find(key);
    return value != object.end() && !value->is_null() && *value != false && *value != 0 && *value != "";
}

// A stage of the pipeline is absent, one step, or a Sequence of steps.
std::vector<json> steps_of(const json& file, const char* stage, const char* list) {
    if (!is_set(file, stage)) return {};
    const json& step = file[stage];
    return step.at("type") == "Sequence" ? step.at(list).get<std::vector<json>>()
                                         : std::vector<json>(1, step);
}

SplitRule read_split_rule(const json& file) {
    const std::vector<json> steps = steps_of(file, "pre_tokenizer", "pretokenizers");
    for (const json& step : steps) {
        const json& type = step.at("type");
        supported(type == "ByteLevel" || type == "Split" || type == "Digits", "the pre-tokenizer ", type);
        supported(!is_set(step, "add_prefix_space"), "add_prefix_space");
    }
    supported(!steps.empty() && steps.back()["type"] == "ByteLevel", "BPE without a ByteLevel pre-tokenizer");
    supported(steps.size() <= 2, "a sequence of ", steps.size(), " pre-tokenizers");
    const bool gpt2_regex = steps.back().value("use_regex", true);
    if (steps.size() == 1 && gpt2_regex) return SplitRule::gpt2;

    const json& first = steps[0];
    if (first["type"] == "Digits" && is_set(first, "individual_digits") && gpt2_regex)
        return SplitRule::smollm;
    if (first["type"] == "Split" && first.at("behavior") == "Isolated" && !is_set(first, "invert") &&
        !gpt2_regex) {
        const std::string pattern = first.at("pattern").value("Regex", "");
        if (pattern == gpt2_pattern) return SplitRule::gpt2;
        if (pattern == llama3_pattern) return SplitRule::llama3;
        if (pattern == qwen_pattern) return SplitRule::qwen;
    }
    throw std::domain_error(concat("the pre-tokenizer ", first));
}

void set_token_bytes(TokenizerFiles& files, int64_t id, std::string bytes) {
    supported(id >= 0 && id < max_token_id, "the token id ", id);
    if (id >= std::ssize(files.token_bytes)) files.token_bytes.resize(id + 1);
    files.token_bytes[id] = std::move(bytes);
}

void read_model(TokenizerFiles& files, const json& model) {
    std::unordered_map<std::string_view, int32_t> ids(2 * model.at("vocab").size());
    const bool ignore_merges = is_set(model, "ignore_merges");
    for (const auto& [spelling, id] : model["vocab"].get_ref<const json::object_t&>()) {
        set_token_bytes(files, id, spelled_bytes(spelling));
        ids[spelling] = id;
        if (ignore_merges) files.whole_pieces[spelled_bytes(spelling)] = id;
    }
    std::array<int32_t, 256> byte_tokens{};
    for (int byte = 0; byte < 256; byte++) {
        const auto found = ids.find(spell_byte(byte));
        supported(found != ids.end() || !is_set(model, "unk_token"), "an unk_token for missing bytes");
        byte_tokens[byte] = found == ids.end() ? no_token : found->second;
    }
    const auto id_of = [&](const std::string& spelling) {
        const auto found = ids.find(spelling);
        supported(found != ids.end(), "a merge with '", spelling, "', a token outside its vocabulary");
        return found->second;
    };
    std::vector<Bpe::Merge> merges;
    for (const json& merge : model.at("merges")) {  // "left right", or ["left", "right"]
        const std::string text = merge.is_string()
                                     ? merge.get<std::string>()
                                     : merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>();
        const std::string left = text.substr(0, text.find(' ')), right = text.substr(text.find(' ') + 1);
        merges.push_back({id_of(left), id_of(right), id_of(left + right)});
    }
    supported(std::ssize(merges) < max_merges, merges.size(), " merges");
    files.bpe = Bpe(byte_tokens, merges);
}

void read_added_tokens(TokenizerFiles& files, const json& file) {
    for (const json& entry : file.value("added_tokens", json::array())) {
        const AddedToken token{entry.at("content"), entry.at("id"), is_set(entry, "lstrip"),
                               is_set(entry, "rstrip"), is_set(entry, "single_word")};
        if (token.spelling.empty()) continue;
        const bool special = is_set(entry, "special");
        set_token_bytes(files, token.id, special ? "" : token.spelling);
        files.added_ids[token.spelling] = token.id;
        if (special) files.whole_pieces.erase(token.spelling);
        (special                       ? files.special
         : is_set(entry, "normalized") ? files.after_nfc
                                       : files.before_nfc)
            .add(token);
    }
}

void read_post_processor(TokenizerFiles& files, const json& file) {
    for (const json& step : steps_of(file, "post_processor", "processors")) {
        if (step.at("type") == "ByteLevel") continue;
        supported(step["type"] == "TemplateProcessing", "the post-processor ", step["type"]);
        const json& parts = step.at("single");
        supported(parts.size() <= 2 && parts.at(parts.size() - 1).contains("Sequence"), "the post-processor ",
                  parts);
        if (parts.size() == 1) continue;
        const auto first = files.added_ids.find(parts[0].at("SpecialToken").at("id").get<std::string>());
        supported(first != files.added_ids.end(), "the post-processor ", parts);
        files.begin_of_text = first->second;
    }
}

void read_pipeline(TokenizerFiles& files, const json& file) {
    const json& model = file.at("model");
    const std::string type = model.value("type", model.contains("merges") ? "BPE" : "WordPiece or Unigram");
    supported(type == "BPE", "a ", type, " model");
    supported(!is_set(model, "byte_fallback"), "SentencePiece BPE (byte_fallback)");
    for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
        supported(!is_set(model, option), "the BPE option ", option);
    }
    for (const json& step : steps_of(file, "normalizer", "normalizers")) {
        supported(step.at("type") == "NFC", "the normalizer ", step["type"]);
        files.nfc = true;
    }
    files.split_rule = read_split_rule(file);
    read_model(files, model);
    read_added_tokens(files, file);
    read_post_processor(files, file);
}

// tokenizer_config.json names the special tokens, and may hold the chat template.
void read_config(TokenizerFiles& files, json config) {
    supported(!is_set(config, "add_prefix_space"), "add_prefix_space");
    for (const char* name : {"bos_token", "eos_token", "pad_token", "unk_token"}) {
        if (!is_set(config, name)) continue;
        files.token_names[name] = config[name].is_object() ? config[name].at("content") : config[name];
    }
    const auto first_known = [&](std::initializer_list<std::string> spellings) {
        const auto* found =
            std::ranges::find_if(spellings, [&](auto& text) { return files.added_ids.contains(text); });
        supported(found != spellings.end(),
                  "no end-of-text token (<|endoftext|>, or an eos_token in tokenizer_config.json)");
        return *found;
    };
    std::string& eos = files.token_names["eos_token"];
    const std::string end_of_text = first_known({"<|endoftext|>", "<|end_of_text|>", eos, "</s>"});
    eos = first_known({eos, end_of_text});
    files.end_of_text = files.added_ids[end_of_text];
    files.end_of_answer = files.added_ids[eos];
    for (const auto& [spelling, id] : files.added_ids) {
        if (id == files.begin_of_text) files.token_names.emplace("bos_token", spelling);
    }

    const json templates = config.value("chat_template", json());
    if (templates.is_string()) files.chat_template = templates;
    for (const json& named : templates.is_array() ? templates : json::array()) {
        if (named.at("name") == "default") files.chat_template = named.at("template");
    }
    if (files.contents.contains("chat_template.jinja"))
        files.chat_template = files.contents["chat_template.jinja"];

    config.emplace("tokenizer_class", plain_class);
    config.emplace("eos_token", eos);
    files.contents["tokenizer_config.json"] = config.dump(2) + "\n";
}

std::map<std::string, std::string> read_contents(const fs::path& source) {
    const fs::path path = fs::is_directory(source) ? source / "tokenizer.json" : source;
    require(fs::exists(path), path.string(),
            " does not exist: a tokenizer is a tokenizer.json, its folder, or `bytes`");
    std::map<std::string, std::string> contents = find_tokenizer_files(own_folder(source));
    if (contents.empty()) contents["tokenizer.json"] = read_file(path);
    refuse_failed_download(path, contents["tokenizer.json"]);
    return contents;
}

}  // namespace

TokenizerFiles::TokenizerFiles(const std::string& source) : name(source) {
    contents = source == "bytes" ? decltype(contents){{"tokenizer.json", byte_tokenizer_json()}}
                                 : read_contents(source);
    contents.emplace("tokenizer_config.json", "{}");
    const auto parse = [&](const char* file) {
        return parse_json(contents[file], concat("the ", file, " of ", name));
    };
    try {
        read_pipeline(*this, parse("tokenizer.json"));
        read_config(*this, parse("tokenizer_config.json"));
    } catch (const std::domain_error& feature) {
        fail("the tokenizer ", name, " has ", feature.what(),
             ", which is not supported: tokenize with another tool, and train on the token shards");
    } catch (const json::exception& error) {
        fail(name, " is not a Hugging Face tokenizer.json (", error.what(), ")");
    }
}

fs::path own_folder(const fs::path& source) {
    if (fs::is_directory(source)) return source;
    return source.filename() == "tokenizer.json" ? fs::absolute(source).parent_path() : fs::path();
}

std::map<std::string, std::string> find_tokenizer_files(const fs::path& folder) {
    std::map<std::string, std::string> files;
    for (const char* name :
         {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
          "vocab.json", "merges.txt", "tokenizer.model", "chat_template.jinja"})
        if (!folder.empty() && fs::exists(folder / name)) files[name] = read_file(folder / name);

    if (files.contains("tokenizer.json"))
        files.emplace("tokenizer_config.json", json{{"tokenizer_class", plain_class}}.dump(2) + "\n");
    return files;
}
