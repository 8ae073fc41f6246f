// What a tokenizer's files say, checked and laid out for encoding.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "gpt/files.h"
#include "gpt/text/added_tokens.h"
#include "gpt/text/bpe.h"
#include "gpt/text/splitter.h"

struct TokenizerFiles {
    explicit TokenizerFiles(const std::string& source);

    std::string name;  // for errors

    // In the order that they apply. Special tokens are matched in chat templates only, never in text.
    AddedTokens special, before_nfc, after_nfc;
    bool nfc = false;
    SplitRule split_rule = SplitRule::gpt2;
    std::unordered_map<std::string, int32_t> whole_pieces;  // with `ignore_merges`, these skip BPE
    Bpe bpe;

    std::vector<std::string> token_bytes;  // by id; empty for a special token
    std::map<std::string, int32_t, std::less<>> added_ids;
    int32_t end_of_text = no_token;
    int32_t end_of_answer = no_token;  // the configured eos_token, which in a chat model ends a turn
    int32_t begin_of_text = no_token;  // what the post-processor puts first, if anything

    std::string chat_template;                       // empty if there is none
    std::map<std::string, std::string> token_names;  // "eos_token" and the like, with their spellings
    std::map<std::string, std::string> contents;     // the files to export, by name
};

// The folder whose files belong to this tokenizer.json or folder. A file of another name has none.
fs::path own_folder(const fs::path& source);

// By name, all of a folder's files that transformers makes a tokenizer from, whether or not we can read it.
std::map<std::string, std::string> find_tokenizer_files(const fs::path& folder);
