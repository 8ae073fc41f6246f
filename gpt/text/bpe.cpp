#include "gpt/text/bpe.h"

#include <algorithm>
#include <bit>
#include <map>

namespace {

constexpr size_t few_tokens = 128;
constexpr uint64_t empty_entry = UINT64_MAX;

uint64_t pair_of(int32_t left, int32_t right) { return uint64_t(left) << 20 | uint64_t(right); }

}  // namespace

Bpe::Bpe(const std::array<int32_t, 256>& byte_tokens, const std::vector<Merge>& merges)
    : byte_tokens_(byte_tokens) {
    for (size_t size = std::bit_ceil(2 * merges.size() + 1);
         entries_.empty() || merged_.size() < merges.size(); size *= 2) {
        entries_.assign(size, empty_entry);
        merged_.clear();
        for (const auto [left, right, merged] : merges) {
            if (!insert(pair_of(left, right) << 24 | merged_.size())) break;
            merged_.push_back(merged);
        }
    }
}

inline size_t Bpe::place(uint64_t pair, int choice) const {
    const uint64_t mixed = pair * 0x9E3779B97F4A7C15, hash = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9;
    return hash >> (choice == 0 ? 36 : 8) & (entries_.size() - 1);
}

// An entry that is pushed out moves to its other place. A pair that is listed twice keeps its later rank.
bool Bpe::insert(uint64_t entry) {
    size_t at = place(entry >> 24, int(entries_[place(entry >> 24, 1)] >> 24 == entry >> 24));
    for (int moves = 0; moves < 500; moves++) {
        std::swap(entry, entries_[at]);
        if (entry == empty_entry || entry >> 24 == entries_[at] >> 24) return true;
        at = place(entry >> 24, int(place(entry >> 24, 0) == at));
    }
    return false;
}

// Cancelling the pair leaves its own entry with just the rank, and any other with more.
inline uint32_t Bpe::rank_of(int32_t left, int32_t right) const {
    const uint64_t pair = pair_of(left, right);
    const uint64_t first = entries_[place(pair, 0)] ^ pair << 24,
                   second = entries_[place(pair, 1)] ^ pair << 24;
    return uint32_t(std::min<uint64_t>(std::min(first, second), no_rank));
}

int64_t Bpe::encode(std::string_view piece, Tokens& out) const {
    int64_t dropped = 0;
    for (; piece.size() > longest_piece; piece.remove_prefix(longest_piece))
        dropped += encode(piece.substr(0, longest_piece), out);
    const size_t first = out.size();
    for (const uint8_t byte : piece) {
        if (byte_tokens_[byte] != no_token) out.push_back(byte_tokens_[byte]);
    }
    const size_t count = out.size() - first;
    int32_t* tokens = out.data() + first;
    if (count > 1)
        out.resize(first + (count <= few_tokens ? merge_few(tokens, count) : merge_many(tokens, count)));
    return dropped + int64_t(piece.size() - count);
}

// Quadratic, and the fastest way for a word.
size_t Bpe::merge_few(int32_t* tokens, size_t count) const {
    std::array<uint32_t, few_tokens> candidates;  // the rank of a token with its next, above its position
    std::array<uint8_t, few_tokens + 1> previous, next;
    const auto offer = [&](uint32_t at) {
        candidates[at] = (next[at] < count ? rank_of(tokens[at], tokens[next[at]]) : no_rank) << 8 | at;
    };
    for (uint32_t at = 0; at < count; at++) {
        previous[at] = at - 1;
        next[at] = at + 1;
        offer(at);
    }
    while (true) {
        uint32_t best = UINT32_MAX;
        for (size_t i = 0; i + 1 < count; i++) best = std::min(best, candidates[i]);
        if (best >> 8 == no_rank) break;
        const uint32_t at = best & 0xFF;
        tokens[at] = merged_[best >> 8];
        candidates[next[at]] = UINT32_MAX;
        next[at] = next[next[at]];
        previous[next[at]] = at;
        offer(at);
        if (at > 0) offer(previous[at]);
    }
    size_t kept = 0;
    for (size_t at = 0; at < count; at = next[at]) tokens[kept++] = tokens[at];
    return kept;
}

// The tokens form a linked list, and candidate pairs wait in one queue for each rank. A merge makes pairs of
// other ranks only, so a queue is sorted once and then read from left to right.
size_t Bpe::merge_many(int32_t* tokens, size_t count) const {
    struct Queue {
        std::vector<uint32_t> positions;
        size_t done = 0;
        bool sorted = true;
    };
    std::map<uint32_t, Queue> queues;
    std::vector<uint32_t> previous(count + 1), next(count);
    const auto offer = [&](uint32_t at) {
        if (at >= count || next[at] == count) return;
        const uint32_t rank = rank_of(tokens[at], tokens[next[at]]);
        if (rank == no_rank) return;
        Queue& queue = queues[rank];
        queue.sorted &= queue.positions.empty() || queue.positions.back() <= at;
        queue.positions.push_back(at);
    };
    for (uint32_t at = 0; at < count; at++) {
        previous[at] = at - 1;  // the first wraps round to beyond the end
        next[at] = at + 1;
        offer(at);
    }
    while (!queues.empty()) {
        const uint32_t rank = queues.begin()->first;
        Queue& queue = queues.begin()->second;
        if (!queue.sorted) std::sort(queue.positions.begin() + int64_t(queue.done), queue.positions.end());
        queue.sorted = true;
        const uint32_t at = queue.positions[queue.done++];
        if (queue.done == queue.positions.size()) queues.erase(queues.begin());

        if (tokens[at] == no_token || next[at] == count) continue;
        if (rank_of(tokens[at], tokens[next[at]]) != rank) continue;  // one of the two has been merged since
        tokens[at] = merged_[rank];
        tokens[next[at]] = no_token;
        next[at] = next[next[at]];
        previous[next[at]] = at;
        offer(previous[at]);
        offer(at);
    }
    return std::remove(tokens, tokens + count, no_token) - tokens;
}
