#include "gpt/text/hellaswag.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "gpt/text/rows.h"
#include "gpt/text/unicode.h"
#include "kernels/error.h"

HellaSwag::HellaSwag(const fs::path& path, int64_t vocabulary, const std::optional<Tokenizer>& tokenizer) {
    const MappedFile file(path);
    refuse_failed_download(path, file.bytes());
    if (path.extension() == ".jsonl") {
        require(tokenizer.has_value(), path.string(), " is text, which needs a tokenizer: pass --tokenizer");
        read_lines(path, file.bytes(), *tokenizer);
    } else {
        require(!tokenizer || shard_width(tokenizer->size()) == 2, path.string(),
                " holds 16-bit ids, so not this tokenizer's: pass HellaSwag's own hellaswag_val.jsonl");
        read_records(path, file.bytes(), vocabulary);
    }
    require(examples() > 0, path.string(), " holds no examples: download it again");
}

void HellaSwag::add_row(Tokens context, const Tokens& ending) {
    context.append_range(ending);
    rows_.push_back({std::move(context), std::ssize(ending)});
}

void HellaSwag::read_lines(const fs::path& path, std::string_view contents, const Tokenizer& tokenizer) {
    std::istringstream lines{std::string(contents)};
    int64_t number = 0;
    for (std::string line; std::getline(lines, line);) {
        const std::string origin = concat(path.string(), ", line ", ++number);
        if (strip_left(line).empty()) continue;
        const nlohmann::json record = parse_json(line, origin);
        try {
            const Tokens context = tokenizer.encode_prompt(record.at("ctx").get<std::string>());
            for (int i = 0; i < endings; i++) {
                add_row(context,
                        tokenizer.encode(concat(' ', record.at("endings").at(i).get<std::string>())));
            }
            const nlohmann::json& label = record.at("label");  // a string in the Hugging Face copy
            labels_.push_back(label.is_string() ? nlohmann::json::parse(label.get<std::string>()) : label);
        } catch (const nlohmann::json::exception&) {
            fail(origin, R"( needs a "ctx", four "endings" and a "label": pass HellaSwag's validation set)");
        }
    }
}

// After the header, 16-bit words. A record is 65535, its size in bytes, its index, the label and 4, then the
// context and the four endings, each as a length and that many tokens.
void HellaSwag::read_records(const fs::path& path, std::string_view contents, int64_t vocabulary) {
    require(std::ssize(contents) >= llmc_header_bytes && header_word(contents, 0) == llmc_hellaswag_magic &&
                header_word(contents, 1) == 1,
            path.string(), " is not llm.c's HellaSwag file: write it with data/hellaswag.py");

    const TokenView words{path, contents.substr(llmc_header_bytes), 2};
    int64_t at = 0;
    const auto sound = [&](bool holds) {
        if (holds) return;
        fail(path.string(), " is damaged or cut short at example ", examples(),
             ": write it again with data/hellaswag.py");
    };
    const auto take = [&](int64_t count, int64_t limit = 65536) {
        sound(at + count <= words.size());
        Tokens values(count);
        words.read(at, values, limit);
        at += count;
        return values;
    };
    const auto take_text = [&] {
        const int64_t length = take(1)[0];
        sound(length > 0);
        return take(length, vocabulary);
    };
    while (examples() < header_word(contents, 2)) {
        const int64_t start = at;
        const Tokens head = take(5);
        sound(head[0] == 65535 && head[3] < endings && head[4] == endings);
        const Tokens context = take_text();
        for (int i = 0; i < endings; i++) add_row(context, take_text());
        sound(2 * (at - start) == head[1]);
        labels_.push_back(head[3]);
    }
    sound(at == words.size());
}

int64_t HellaSwag::longest_row() const {
    int64_t longest = 0;
    for (const Row& row : rows_) longest = std::max(longest, std::ssize(row.tokens) - 1);
    return longest;
}

Batch HellaSwag::batch(int64_t first_row, int64_t count, int64_t length) const {
    Batch batch = padding_batch(count, length, false);
    for (int64_t i = 0; i < std::min(count, rows() - first_row); i++) {
        const Row& row = rows_[first_row + i];
        const int64_t width = std::min(length, std::ssize(row.tokens) - 1),
                      answer = std::min(width, row.ending_length);
        const RowView out(batch, i);
        std::ranges::copy(std::span(row.tokens).last(width + 1).first(width), out.inputs.begin());
        std::ranges::copy(std::span(row.tokens).last(answer), out.targets.begin() + width - answer);
    }
    return batch;
}

double HellaSwag::accuracy(std::span<const float> row_losses) const {
    int64_t right = 0;
    for (int64_t example = 0; example < examples(); example++) {
        const auto losses = row_losses.subspan(example * endings, endings);
        right += std::ranges::min_element(losses) - losses.begin() == labels_[example];
    }
    return double(right) / double(examples());
}

std::vector<float> mean_row_losses(const Batch& batch, std::span<const float> token_losses) {
    std::vector<float> means;
    for (int64_t row = 0; row < batch.rows; row++) {
        double sum = 0, count = 0;
        for (int64_t i = row * batch.length; i < (row + 1) * batch.length; i++) {
            if (batch.targets[i] == masked_target) continue;
            sum += token_losses[i];
            count++;
        }
        means.push_back(float(sum / std::max(count, 1.0)));
    }
    return means;
}
