#include "gpt/text/documents.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <format>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "gpt/text/chunks.h"
#include "gpt/text/records.h"
#include "gpt/text/tokenizer_files.h"
#include "kernels/error.h"

namespace {

using nlohmann::json;

// One thread's share of the work.
class ChunkTokenizer {
public:
    ChunkTokenizer(const DocumentReader& reader, std::function<const ChatFormat&()> chat_format)
        : reader_(reader), chat_format_(std::move(chat_format)), encoder_(reader.tokenizer) {}

    Tokenized tokenize(Chunk& chunk) {
        require_text(chunk);
        Tokenized result;
        result.file = chunk.file;
        result.tokens.reserve(chunk.bytes.size() / 2);
        if (chunk.json_lines) {
            add_lines(chunk, result);
        } else {
            if (chunk.starts_file) start_document(result);
            unify_newlines(chunk.bytes);
            encoder_.append(chunk.bytes, result.tokens);
        }
        result.counts.dropped_bytes = encoder_.take_dropped_bytes();
        return result;
    }

private:
    static void require_text(const Chunk& chunk) {
        const std::string_view bytes = chunk.bytes;
        const size_t valid = std::min(valid_utf8_length(bytes), bytes.find('\0'));
        if (valid == bytes.size()) return;
        fail(chunk.file, ", line ", chunk.first_line + std::ranges::count(bytes.substr(0, valid), '\n'),
             " is not UTF-8 text (it has ",
             bytes[valid] ? std::format("the byte {:#x}", uint8_t(bytes[valid])) : "a NUL byte",
             "): save the file as UTF-8, for example with iconv, or leave it out");
    }

    // CRLF and CR become LF, so that a file gives the same tokens whichever system saved it.
    static void unify_newlines(std::string& text) {
        size_t size = text.find('\r');
        if (size == std::string::npos) return;
        for (size_t at = size; at < text.size(); at++) {
            if (text[at] != '\r' || text[at + 1] != '\n') text[size++] = text[at] == '\r' ? '\n' : text[at];
        }
        text.resize(size);
    }

    void start_document(Tokenized& result) const {
        result.tokens.push_back(reader_.tokenizer.end_of_text());
        result.counts.documents++;
    }

    void add_lines(const Chunk& chunk, Tokenized& result) {
        std::string_view rest = chunk.bytes;
        for (int64_t number = chunk.first_line; !rest.empty(); number++) {
            const std::string_view raw = rest.substr(0, rest.find('\n')), line = strip_right(strip_left(raw));
            rest.remove_prefix(std::min(rest.size(), raw.size() + 1));
            if (line.empty()) continue;
            try {
                add_record(line, result);
            } catch (const std::runtime_error& error) {
                fail(chunk.file, ", line ", number, ": ", error.what());
            }
        }
    }

    void add_record(std::string_view line, Tokenized& result) {
        require(
            !line.starts_with('[') && line != "{",
            "JSON Lines have one whole object on each line: convert an array with `jq -c '.[]'`, or indented "
            "objects with `jq -c .`");
        const json record = parse_record(line, reader_.text_field);
        require(record.is_object(), "the record is not a JSON object: write each line as {\"text\": ...}");
        const auto has = [&](const char* field) {
            return record.contains(field) && !record[field].is_null();
        };
        // Data sets often carry a `text` beside their messages. Naming another field asks for plain text.
        if (reader_.text_field == "text" && (has("messages") || (has("prompt") && has("completion")))) {
            result.examples.push_back(has("messages") ? chat_format_().example(record, encoder_)
                                                      : completion(record));
            return;
        }
        const auto text = record.find(reader_.text_field);
        if (text == record.end()) {
            std::string fields;
            for (const auto& field : record.items())
                fields += (fields.empty() ? "" : ", ") + json(field.key()).dump();
            fail(
                "the record has no \"", reader_.text_field, "\", only [", fields.substr(0, 200),
                "]: name the text with --text-field, or give \"messages\", or \"prompt\" and \"completion\"");
        }
        if (!text->is_string())
            fail("\"", reader_.text_field, "\" is ", text->type_name(),
                 ", not a string: fix or remove the record");
        start_document(result);
        encoder_.append(text->get_ref<const std::string&>(), result.tokens);
    }

    // Lists of messages go through the chat template. Strings are taken as they are, and encoded apart, as
    // they will be when the model is prompted.
    Example completion(const json& record) {
        const json &prompt = record["prompt"], &completion = record["completion"];
        if (prompt.is_array() && completion.is_array()) return chat_format_().example(record, encoder_);
        require(prompt.is_string() && completion.is_string(),
                "\"prompt\" and \"completion\" must be two strings, or two lists of messages");
        Example example{reader_.tokenizer.encode_prompt(prompt.get_ref<const std::string&>()), {}};
        example.trained.resize(example.tokens.size(), false);
        encoder_.append(completion.get_ref<const std::string&>(), example.tokens);
        if (example.tokens.size() > example.trained.size()) {
            example.tokens.push_back(reader_.tokenizer.files().end_of_answer);
        }
        example.trained.resize(example.tokens.size(), true);
        return example;
    }

    const DocumentReader& reader_;
    std::function<const ChatFormat&()> chat_format_;
    Encoder encoder_;
};

}  // namespace

std::string DocumentCounts::dropped_note() const {
    return dropped_bytes == 0
               ? ""
               : concat("; left out ", dropped_bytes, " bytes that the tokenizer has no token for");
}

// Each thread takes a chunk and a ticket, tokenizes, and waits for its ticket's turn to hand over the result.
DocumentCounts DocumentReader::read(const std::vector<fs::path>& files,
                                    const std::function<void(Tokenized&)>& consume) {
    ChunkReader chunks(files, tokenizer, text_field);
    std::mutex input_mutex, format_mutex;
    int64_t tickets = 0;
    std::atomic<int64_t> turn = 0;
    std::atomic<bool> stop = false;
    std::exception_ptr first_error;
    DocumentCounts total;

    const auto shared_format = [&]() -> const ChatFormat& {
        const std::scoped_lock lock(format_mutex);
        return chat_format ? *chat_format : chat_format.emplace(tokenizer, chat_template, date);
    };
    const auto work = [&] {
        std::optional<ChunkTokenizer> worker;
        while (true) {
            std::unique_lock input(input_mutex);
            if (stop) return;
            const int64_t ticket = tickets++;
            const auto await_turn = [&] {
                for (int64_t now = turn; now != ticket; now = turn) turn.wait(now);
            };
            try {
                std::optional<Chunk> chunk = chunks.next();
                if (!chunk) stop = true;
                input.unlock();
                if (chunk && !worker) worker.emplace(*this, shared_format);
                Tokenized result = chunk ? worker->tokenize(*chunk) : Tokenized();
                await_turn();
                if (chunk && !first_error) consume(result);
                total.documents += result.counts.documents;
                total.dropped_bytes += result.counts.dropped_bytes;
            } catch (...) {
                stop = true;
                await_turn();
                if (!first_error) first_error = std::current_exception();
            }
            turn++;
            turn.notify_all();
        }
    };
    std::vector<std::jthread> threads(omp_get_max_threads() - 1);
    for (std::jthread& thread : threads) thread = std::jthread(work);
    work();
    threads.clear();
    if (first_error) std::rethrow_exception(first_error);
    return total;
}
