#include "gpt/train/buckets.h"

void Bucket::reduce(Collectives& collectives, Tensor values) const {
    if (collectives.size() == 1) return;
    if (is_matrix())
        collectives.reduce(values, owner);
    else if (replicated())
        collectives.all_reduce(values);
    else
        collectives.reduce_scatter(values);
}

void Bucket::gather(Collectives& collectives, Tensor values) const {
    if (collectives.size() == 1) return;
    if (is_matrix())
        collectives.broadcast(values, owner);
    else if (!replicated())
        collectives.all_gather(values);
}

namespace {

// Each matrix goes to the rank that has the fewest elements so far.
void deal_matrices(std::vector<std::vector<Bucket>>& buckets, const ParameterTable& table, int rank,
                   int ranks) {
    std::vector<int64_t> loads(ranks);
    for (const Parameter& parameter : table.parameters) {
        int64_t begin = parameter.offset;
        for (const Parameter::Projection& matrix : parameter.projections) {
            int64_t size = matrix.rows * matrix.cols;
            if (&matrix == &parameter.projections.back())  // it takes the gap before the next parameter
                size = round_up(begin + size, ParameterTable::alignment) - begin;
            const auto owner = int(std::ranges::min_element(loads) - loads.begin());
            buckets[parameter.stage].push_back(
                {parameter.stage, {begin, size}, {begin, owner == rank ? size : 0}, matrix, owner});
            begin += size, loads[owner] += size;
        }
    }
}

}  // namespace

std::vector<std::vector<Bucket>> cut_buckets(const ParameterTable& table, int64_t size, bool muon, int rank,
                                             int ranks) {
    const int64_t unit = 8 * int64_t(ranks);  // every share of BF16 weights starts on a 16-byte boundary
    std::vector<std::vector<Bucket>> buckets(table.stages.size());
    if (muon) deal_matrices(buckets, table, rank, ranks);
    for (int stage = 0; stage < int(buckets.size()); ++stage) {
        const auto [stage_begin, matrices_end, end] = table.stages[stage];
        const int64_t first = buckets[stage].empty() ? stage_begin : matrices_end,
                      rest = (end - first) % unit;
        for (int64_t begin = first; begin < end - rest; begin += round_up(size, unit)) {
            const int64_t whole = std::min(round_up(size, unit), end - rest - begin), share = whole / ranks;
            buckets[stage].push_back({stage, {begin, whole}, {begin + rank * share, share}});
        }
        if (rest) buckets[stage].push_back({stage, {end - rest, rest}, {end - rest, rest}});
    }
    return buckets;
}
