#include "gpt/text/bpe.h"

#include <algorithm>
#include <bit>
#include <map>

namespace {

constexpr size_t few_tokens = 64;

}  // namespace

Bpe::Bpe(const std::array<int32_t, 256>& byte_tokens, const std::vector<Merge>& merges)
    : byte_tokens_(byte_tokens), slots_(std::bit_ceil(2 * merges.size() + 1)) {
    uint32_t rank = 0;
    for (const auto [left, right, merged] : merges)
        slots_[slot_of(left, right)] = {left, right, merged, rank++};
}

size_t Bpe::slot_of(int32_t left, int32_t right) const {
    const size_t mask = slots_.size() - 1;
    size_t at = ((uint64_t(left) << 24 ^ uint64_t(right)) * 0x9E3779B97F4A7C15 >> 40) & mask;
    while (slots_[at].rank != no_rank && (slots_[at].left != left || slots_[at].right != right)) {
        at = (at + 1) & mask;
    }
    return at;
}

int64_t Bpe::encode(std::string_view piece, Tokens& out) const {
    const size_t first = out.size();
    for (const uint8_t byte : piece) {
        if (byte_tokens_[byte] != no_token) out.push_back(byte_tokens_[byte]);
    }
    const size_t count = out.size() - first;
    int32_t* tokens = out.data() + first;
    if (count > 1)
        out.resize(first + (count <= few_tokens ? merge_few(tokens, count) : merge_many(tokens, count)));
    return int64_t(piece.size() - count);
}

// Quadratic, and the fastest way for a word.
size_t Bpe::merge_few(int32_t* tokens, size_t count) const {
    std::array<uint32_t, few_tokens> ranks;  // of token i with token i + 1
    for (size_t i = 0; i + 1 < count; i++) ranks[i] = find(tokens[i], tokens[i + 1]).rank;
    for (; count > 1; count--) {
        const size_t best = std::min_element(ranks.data(), ranks.data() + count - 1) - ranks.data();
        if (ranks[best] == no_rank) break;
        tokens[best] = find(tokens[best], tokens[best + 1]).merged;
        std::copy(tokens + best + 2, tokens + count, tokens + best + 1);
        std::copy(ranks.data() + best + 1, ranks.data() + count - 1, ranks.data() + best);
        if (best > 0) ranks[best - 1] = find(tokens[best - 1], tokens[best]).rank;
        if (best + 2 < count) ranks[best] = find(tokens[best], tokens[best + 1]).rank;
    }
    return count;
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
        const uint32_t rank = find(tokens[at], tokens[next[at]]).rank;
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
        const Slot& pair = find(tokens[at], tokens[next[at]]);
        if (pair.rank != rank) continue;  // one of the two has been merged since
        tokens[at] = pair.merged;
        tokens[next[at]] = no_token;
        next[at] = next[next[at]];
        previous[next[at]] = at;
        offer(previous[at]);
        offer(at);
    }
    return std::remove(tokens, tokens + count, no_token) - tokens;
}
