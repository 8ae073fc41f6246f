#include "gpt/text/shard.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <fstream>

#include "kernels/error.h"

static_assert(std::endian::native == std::endian::little);

namespace {

constexpr int32_t narrow_magic = 20240520, narrow_version = 1;
constexpr int32_t wide_magic = 20240801, wide_version = 7;
constexpr int32_t model_magic = 20240326, tokenizer_magic = 20240328;
constexpr std::string_view llmq_magic = "BIN.TOK\n", numpy_magic = "\x93NUMPY";

template <class Id>
Id load(std::string_view bytes, int64_t index) {
    Id id;
    std::memcpy(&id, bytes.data() + index * sizeof(Id), sizeof(Id));
    return id;
}

template <class Id>
void read_ids(const TokenView& view, int64_t first, std::span<int32_t> out, int64_t vocabulary) {
    using Unsigned = std::make_unsigned_t<Id>;
    const std::string_view bytes = view.bytes.substr(first * sizeof(Id));
    Unsigned largest = 0;
    for (int64_t i = 0; i < std::ssize(out); i++) {
        largest = std::max(largest, load<Unsigned>(bytes, i));
        out[i] = int32_t(load<Id>(bytes, i));
    }
    for (int64_t i = 0; largest >= uint64_t(vocabulary) && i < std::ssize(out); i++) {
        require(load<Unsigned>(bytes, i) < uint64_t(vocabulary), view.name, ": the token at position ",
                first + i, " has id ", load<Id>(bytes, i), ", outside the model's vocabulary of ", vocabulary,
                ": tokenize the data with this model's tokenizer");
    }
}

bool has_llmc_header(std::string_view contents) {
    return header_word(contents, 0) == narrow_magic || header_word(contents, 0) == wide_magic;
}

void require_header(const std::string& name, std::string_view contents, uint64_t size) {
    require(contents.size() >= size, name, " is cut short inside its header: download or write it again");
}

TokenView counted_ids(const std::string& name, std::string_view body, int64_t width, uint64_t count) {
    const uint64_t held = body.size() / width;
    require(held >= count, name, " is cut short: it holds ", held, " of its ", count,
            " tokens; download or write it again");
    require(body.size() == count * width, name, " is longer than the ", count,
            " tokens that its header counts: shards cannot be joined, so pass them one by one");
    return {name, body, width};
}

TokenView parse_llmc(const std::string& name, std::string_view contents) {
    require_header(name, contents, llmc_header_bytes);
    const bool narrow = header_word(contents, 0) == narrow_magic;
    require(header_word(contents, 1) == (narrow ? narrow_version : wide_version), name,
            " is an llm.c shard of unknown version ", header_word(contents, 1),
            ": write it again with `train_gpt tokenize`");
    // The header has room for the low 32 bits of the count. The file's size gives the rest.
    const std::string_view body = contents.substr(llmc_header_bytes);
    const int64_t width = narrow ? 2 : 4;
    const uint64_t held = body.size() / width, counted = uint32_t(header_word(contents, 2));
    return counted_ids(name, body, width, uint32_t(held) == counted ? held : counted);
}

TokenView parse_llmq(const std::string& name, std::string_view contents) {
    require_header(name, contents, llmc_header_bytes);
    const int32_t version = header_word(contents, 2);
    require((version == 1 || version == 2) && header_word(contents, 3) == 4, name,
            " is an llmq shard of unknown version ", version, ": write it again with `train_gpt tokenize`");
    require(header_word(contents, 6) != 1, name,
            " is an llmq shard with a target mask, which is not supported: pass the chats as JSON Lines");
    return counted_ids(name, contents.substr(llmc_header_bytes), 4, uint32_t(header_word(contents, 4)));
}

// The header is a Python dictionary: {'descr': '<u2', 'fortran_order': False, 'shape': (100,), }
TokenView parse_numpy(const std::string& name, std::string_view contents) {
    require_header(name, contents, 12);
    const uint64_t body =
        contents[6] == 1 ? 10 + load<uint16_t>(contents, 4) : 12 + uint64_t(load<uint32_t>(contents, 2));
    require_header(name, contents, body);
    const std::string_view header = contents.substr(0, body);
    const auto after = [&](std::string_view key) {
        require(header.contains(key), name, " is not a NumPy array of token ids: its header lacks ", key);
        return header.substr(header.find(key) + key.size());
    };
    const std::string_view type = after("'descr': '").substr(0, 3), shape = after("'shape': (");
    require(type == "<u2" || type == "<u4" || type == "<i4" || type == "<u8" || type == "<i8", name,
            " is not an array of token ids: save it as uint16 or uint32");
    uint64_t count = 0;
    const char* count_end = std::from_chars(shape.data(), shape.data() + shape.size(), count).ptr;
    require(shape.substr(count_end - shape.data()).starts_with(",)"), name,
            " is not a one-dimensional array: flatten it before saving");
    return counted_ids(name, contents.substr(body), type[2] - '0', count);
}

// Any bytes would pass for 16-bit ids, so look for signs that they are something else.
TokenView parse_bare(const std::string& name, std::string_view contents) {
    const int32_t magic = header_word(contents, 0);
    require(magic != llmc_hellaswag_magic, name,
            " is llm.c's HellaSwag file, not a token shard: pass it to --hellaswag");
    require(magic != model_magic && magic != tokenizer_magic, name,
            " is an llm.c model or tokenizer file, not a token shard: leave it out");
    require(!name.ends_with(".npy"), name, " is not a NumPy file: download or write it again");
    require(!contents.empty(), name, " is empty: download or write it again");
    require(contents.size() % 2 == 0, name,
            " has no shard header, and an odd size that 16-bit ids cannot have: download or write it again");
    const int64_t words = std::min<int64_t>(std::ssize(contents) / 4, 1024);
    uint32_t bits = 0;
    for (int64_t i = 0; i < words; i++) bits |= load<uint32_t>(contents, i);
    require(words < 64 || bits < 16 || bits >= 1 << 18, name,
            " has no header and seems to hold ids wider than 16 bits: save it with numpy.save, which records "
            "the width");
    return {name, contents, 2};
}

}  // namespace

void TokenView::read(int64_t first, std::span<int32_t> out, int64_t vocabulary) const {
    (width == 2   ? read_ids<uint16_t>
     : width == 4 ? read_ids<int32_t>
                  : read_ids<int64_t>)(*this, first, out, vocabulary);
}

int32_t header_word(std::string_view contents, int index) {
    return std::ssize(contents) / 4 > index ? load<int32_t>(contents, index) : 0;
}

bool is_shard(const fs::path& path) {
    if (path.extension() == ".bin" || path.extension() == ".npy") return true;
    if (path == "-" || !fs::is_regular_file(path)) return false;
    std::string start(8, '\0');
    std::ifstream(path).read(start.data(), std::ssize(start));
    return has_llmc_header(start) || start.starts_with(llmq_magic) || start.starts_with(numpy_magic);
}

TokenView parse_shard(const fs::path& path, std::string_view contents) {
    refuse_failed_download(path, contents);
    if (has_llmc_header(contents)) return parse_llmc(path, contents);
    if (contents.starts_with(llmq_magic)) return parse_llmq(path, contents);
    if (contents.starts_with(numpy_magic)) return parse_numpy(path, contents);
    return parse_bare(path, contents);
}

std::string shard_header(int64_t width, int32_t token_count) {
    const std::array<int32_t, llmc_header_bytes / 4> words{
        width == 2 ? narrow_magic : wide_magic, width == 2 ? narrow_version : wide_version, token_count};
    return std::string(bytes_of(words));
}

void append_ids(std::span<const int32_t> tokens, int64_t width, std::string& out) {
    if (width == 4) {
        out += bytes_of(tokens);
    } else {
        out += bytes_of(std::vector<uint16_t>(tokens.begin(), tokens.end()));
    }
}
