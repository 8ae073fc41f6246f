#include "gpt/train/buckets.h"

void Bucket::reduce(Collectives& collectives, Tensor values) const {
    if (divided())
        collectives.reduce_scatter(values);
    else if (collectives.size() > 1)
        collectives.all_reduce(values);
}

void Bucket::gather(Collectives& collectives, Tensor values) const {
    if (divided()) collectives.all_gather(values);
}

std::vector<std::vector<Bucket>> cut_buckets(const ParameterTable& table, int64_t size, int rank, int ranks) {
    const int64_t unit = 8 * int64_t(ranks);  // every share of BF16 weights starts on a 16-byte boundary
    std::vector<std::vector<Bucket>> buckets(table.stages.size());
    for (int stage = 0; stage < int(buckets.size()); ++stage) {
        const int64_t end = table.stages[stage].end, rest = table.stages[stage].size() % unit;
        for (int64_t begin = table.stages[stage].begin; begin < end - rest; begin += round_up(size, unit)) {
            const int64_t whole = std::min(round_up(size, unit), end - rest - begin), share = whole / ranks;
            buckets[stage].push_back({stage, {begin, whole}, {begin + rank * share, share}});
        }
        if (rest) buckets[stage].push_back({stage, {end - rest, rest}, {end - rest, rest}});
    }
    return buckets;
}
