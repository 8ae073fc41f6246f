#include "gpt/text/dataset.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "gpt/text/hellaswag.h"
#include "gpt/text/records.h"
#include "gpt/text/shard.h"
#include "kernels/error.h"

using testing::Each;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::ThrowsMessage;
using testing::UnorderedElementsAreArray;

namespace {

class Data : public testing::Test {
protected:
    void SetUp() override { fs::create_directories(folder); }
    void TearDown() override { fs::remove_all(folder); }

    std::string file(const std::string& name, std::string_view contents) const {
        std::ofstream(folder / name) << contents;
        return folder / name;
    }

    std::string shard(const std::string& name, const Tokens& tokens) const {
        std::string contents = shard_header(2, int32_t(tokens.size()));
        append_ids(tokens, 2, contents);
        return file(name, contents);
    }

    static Tokens counting(int32_t count, int32_t first = 0) {
        Tokens tokens(count);
        std::ranges::iota(tokens, first);
        return tokens;
    }

    static Batch everything(const Dataset& data) { return data.batch(data.ordered_rows(0, data.rows())); }

    const fs::path folder = fs::temp_directory_path() / concat("dataset_test_", getpid());
};

TEST_F(Data, EachRowComesOnceAnEpochInAnOrderThatSlicesFreely) {
    for (const int rows : {1, 2, 3, 64, 65, 1000}) {
        const Dataset data({shard("a.bin", counting(rows + 1))}, {.length = 1, .vocabulary = 2000});
        const auto first = data.shuffled_rows(7, 0, rows), second = data.shuffled_rows(7, rows, rows);
        for (auto epoch : {first, second}) {
            std::ranges::sort(epoch);
            EXPECT_EQ(epoch, data.ordered_rows(0, rows));
        }
        EXPECT_THAT(data.shuffled_rows(7, rows - 1, 2), ElementsAre(first.back(), second.front()));
        if (rows < 64) continue;
        EXPECT_NE(first, second);
        EXPECT_NE(first, data.shuffled_rows(8, 0, rows));
        const auto early = std::count_if(first.begin(), first.begin() + rows / 2,
                                         [&](int64_t row) { return row < rows / 2; });
        EXPECT_NEAR(double(early), rows / 4.0, std::sqrt(rows));  // four standard deviations
    }
}

TEST_F(Data, OrderAndFingerprintAreThoseThatCheckpointsRecord) {
    const Dataset data({shard("a.bin", counting(101))}, {.length = 10, .vocabulary = 200});
    EXPECT_THAT(data.shuffled_rows(1, 0, 10), ElementsAre(3, 4, 6, 1, 2, 7, 9, 5, 8, 0));
    EXPECT_EQ(data.fingerprint(), "10 rows of 10, checksum 56a9d7dc");
}

TEST_F(Data, TheFingerprintFollowsContentsAndNotNames) {
    Tokens tokens = counting(100);
    const auto fingerprint = [&](const std::string& name) {
        return Dataset({shard(name, tokens)}, {.length = 8, .vocabulary = 200}).fingerprint();
    };
    const std::string original = fingerprint("a.bin");
    EXPECT_EQ(fingerprint("b.bin"), original);
    tokens[50]++;
    EXPECT_NE(fingerprint("a.bin"), original);
}

TEST_F(Data, TheFingerprintCoversAllOfSixteenMillionTokensAndBothEndsOfMore) {
    constexpr int64_t half = 1 << 23;
    const auto fingerprint = [&](int64_t size, int64_t changed) {
        Tokens tokens(size);
        tokens[changed] = 1;
        return Dataset({shard("a.bin", tokens)}, {.length = 8, .vocabulary = 2}).fingerprint();
    };
    EXPECT_NE(fingerprint(2 * half, half - 1), fingerprint(2 * half, half));
    const std::string unseen = fingerprint(3 * half, half);
    EXPECT_NE(fingerprint(3 * half, half - 1), unseen);
    EXPECT_NE(fingerprint(3 * half, 2 * half), unseen);
    EXPECT_NE(fingerprint(3 * half + 1, half), unseen);
}

TEST_F(Data, TheFingerprintOfChatsFollowsTheirOrder) {
    const std::string a = R"({"prompt": "a", "completion": "x"})",
                      b = R"({"prompt": "b", "completion": "x"})";
    const DataOptions options{.length = 2, .vocabulary = 257, .tokenizer = Tokenizer("bytes")};
    EXPECT_NE(Dataset({file("ab.jsonl", a + '\n' + b)}, options).fingerprint(),
              Dataset({file("ba.jsonl", b + '\n' + a)}, options).fingerprint());
}

TEST_F(Data, RowsStayInsideTheirShards) {
    shard("a.bin", counting(6));
    shard("b.bin", counting(2, 10));
    shard("c.bin", counting(3, 20));
    const Dataset data({folder}, {.length = 2, .vocabulary = 30});
    const auto rows = data.ordered_rows(0, 4);
    EXPECT_THAT(data.batch(rows).inputs, ElementsAre(0, 1, 2, 3, 20, 21, 0, 0));
    EXPECT_THAT(data.batch(rows).targets, ElementsAre(1, 2, 3, 4, 21, 22, -1, -1));
    EXPECT_EQ(data.count_targets(rows), 6);
    EXPECT_THAT(data.summary(), HasSubstr("skipped 1 shard shorter than one row"));
}

TEST_F(Data, HeldOutRowsAreNeverTrainedOn) {
    Dataset train({shard("a.bin", counting(101))}, {.length = 1, .vocabulary = 200});
    const Dataset held = *train.hold_out();
    EXPECT_EQ(everything(held).inputs, counting(5, 95));
    EXPECT_THAT(train.batch(train.shuffled_rows(0, 95, 95)).inputs, UnorderedElementsAreArray(counting(95)));
}

TEST_F(Data, AFewRowsAreAllTrainedOn) {
    Dataset train({shard("a.bin", counting(10))}, {.length = 1, .vocabulary = 200});
    EXPECT_FALSE(train.hold_out().has_value());
    EXPECT_EQ(train.rows(), 9);
}

TEST_F(Data, TheDocumentMaskCutsBeforeEachEndOfText) {
    const Dataset data(
        {file("a.txt", "ab"), file("b.txt", "cde")},
        {.length = 4, .vocabulary = 257, .tokenizer = Tokenizer("bytes"), .document_mask = true});
    const Batch batch = everything(data);
    EXPECT_THAT(batch.inputs, ElementsAre(256, 'a', 'b', 256, 'c', 'd', 0, 0));
    EXPECT_THAT(batch.targets, ElementsAre('a', 'b', 256, 'c', 'd', 'e', -1, -1));
    EXPECT_THAT(batch.positions, ElementsAre(0, 1, 2, 0, 0, 1, 0, 1));
    EXPECT_THAT(batch.documents, ElementsAreArray({0, 3, 0, 3, 0, 3, 3, 4, 0, 2, 0, 2, 2, 4, 2, 4}));
    EXPECT_EQ(data.count_targets(data.ordered_rows(0, 2)), 6);
    EXPECT_EQ(count_target_bytes(batch, Tokenizer("bytes")), 5);
}

TEST_F(Data, ChatsChooseARowLength) {
    const auto length_for = [&](int count, int size) {
        std::string lines;
        for (int i = 0; i < count; i++)
            lines += R"({"prompt": "a", "completion": ")" + std::string(size, 'b') + "\"}\n";
        const DataOptions options{
            .length = 1024, .vocabulary = 257, .tokenizer = Tokenizer("bytes"), .longest_chat_row = 3000};
        return Dataset({file("a.jsonl", lines)}, options).length();
    };
    EXPECT_EQ(length_for(10, 10), 256);
    EXPECT_EQ(length_for(10, 200), 512);
    EXPECT_EQ(length_for(2000, 200), 1024);
    EXPECT_EQ(length_for(10, 1500), 2048);
    EXPECT_EQ(length_for(10, 5000), 3000);
}

TEST_F(Data, AShardMayHaveMoreTokensThanItsHeaderCanCount) {
    constexpr int64_t count = (int64_t(1) << 32) + 1001, bad = int64_t(3) << 30;
    const std::string path = file("sparse.bin", shard_header(2, 1001));
    for (const auto& [position, id] : {std::pair{bad, 999}, {count - 1, 42}}) {
        std::fstream(path).seekp(llmc_header_bytes + 2 * position) << bytes_of(std::array{uint16_t(id)});
    }
    const Dataset data({path}, {.length = 8, .vocabulary = 100});
    ASSERT_EQ(data.rows(), count / 8);
    EXPECT_EQ(data.batch(std::array{data.rows() - 1}).targets.back(), 42);
    EXPECT_THAT([&] { data.batch(std::array{bad / 8}); },
                ThrowsMessage<std::runtime_error>(
                    HasSubstr("sparse.bin: the token at position 3221225472 has id 999")));
}

TEST_F(Data, HellaSwagScoresEndingsByTheirMeanLoss) {
    std::string contents(bytes_of(std::array<int32_t, 256>{llmc_hellaswag_magic, 1, 1, 34}));
    append_ids(Tokens{65535, 34, 0, 1, 4, 2, 10, 11, 1, 20, 2, 21, 22, 1, 23, 1, 24}, 2, contents);
    const HellaSwag test(file("hellaswag.bin", contents), 30);
    ASSERT_EQ(test.longest_row(), 3);
    const Batch batch = test.batch(0, 5, 3);
    EXPECT_THAT(std::span(batch.inputs).first(6), ElementsAre(10, 11, 0, 10, 11, 21));
    EXPECT_THAT(std::span(batch.targets).first(6), ElementsAre(-1, 20, -1, -1, 21, 22));
    EXPECT_THAT(Tokens(batch.targets.begin() + 12, batch.targets.end()), Each(masked_target));
    EXPECT_THAT(test.batch(1, 1, 2).inputs, ElementsAre(11, 21));

    const std::vector<float> losses{9, 3, 9, 9, 1, 3, 9, 2, 9, 9, 5, 9, 9, 9, 9};
    EXPECT_THAT(mean_row_losses(batch, losses), ElementsAre(3, 2, 2, 5, 0));
    EXPECT_EQ(test.accuracy(std::array{3.f, 2.f, 2.f, 5.f}), 1);
    EXPECT_EQ(test.accuracy(std::array{2.f, 2.f, 2.f, 5.f}), 0);  // a tie goes to the first

    const auto open = [&](size_t size, int64_t vocabulary) {
        return [=, this] { return HellaSwag(file("bad.bin", contents.substr(0, size)), vocabulary); };
    };
    EXPECT_THAT(open(contents.size() - 2, 30), ThrowsMessage<std::runtime_error>(HasSubstr("cut short")));
    EXPECT_THAT(open(contents.size(), 24), ThrowsMessage<std::runtime_error>(HasSubstr("has id 24")));
}

TEST(Records, ParseAsTheLibraryParsesThem) {
    const std::array<std::string, 18> parts{"a",
                                            "é",
                                            R"(\n)",
                                            R"(\")",
                                            R"(\\)",
                                            R"(\/)",
                                            R"(\u00E9)",
                                            R"(\u0000)",
                                            R"(\ud83d)",
                                            R"(\ude00)",
                                            R"(\u-001)",
                                            R"(\x)",
                                            "\\",
                                            "\t",
                                            "\"",
                                            R"(","text":")",
                                            R"(","b":{"text": ")",
                                            R"("},"text":")"};
    std::mt19937 random(0);
    for (int trial = 0; trial < 20000; trial++) {
        std::string line = trial % 2 ? R"({"text": ")" : R"({"a":{"text":")";
        for (size_t i = random() % 5; i > 0; i--) line += parts[random() % parts.size()];
        line += "\"}";
        if (nlohmann::json::accept(line)) {
            ASSERT_EQ(parse_record(line, "text"), nlohmann::json::parse(line)) << line;
        } else {
            ASSERT_THROW(parse_record(line, "text"), std::runtime_error) << line;
        }
    }
}

TEST(Encoding, AFullCacheChangesNothing) {
    std::mt19937 random(0);
    std::string text;
    for (int word = 0; word < 2000; word++)
        text += " " + std::string(random() % 40, char('a' + random() % 2));
    const Tokenizer bytes("bytes");
    Tokens tokens;
    Encoder(bytes, 4).append(text, tokens);
    EXPECT_EQ(tokens, Tokens(text.begin(), text.end()));
}

TEST(Streaming, HoldsBackPartsOfCharacters) {
    std::string pending = "a\xE4\xB8";
    EXPECT_EQ(take_whole_characters(pending), "a");
    pending += "\xAD\xFF\xE4\xB8!\x80";
    EXPECT_EQ(take_whole_characters(pending), "中\uFFFD\uFFFD!\uFFFD");
    EXPECT_EQ(pending, "");
}

}  // namespace
