#include "gpt/train/layout.h"

#include <map>
#include <ranges>

namespace {

// The embedding is much larger than a block, so it stays out of the ring. An untied head, which is as large
// and is done long before, borrows its place.
int place_of(int stage, const ParameterTable& table, const Config& config, int ring) {
    if (!ring) return stage;
    const bool large = stage == table.embedding_stage() || (stage == table.head_stage() && !config.tied);
    return large ? ring : stage % ring;
}

// Streams `share` of the state. Gradients that backward leaves in the ring go first, since streaming them
// saves their trip down and up again. The others are spread evenly, so that the host and the bus both work
// their way through the model in the order that the forward pass needs it. The host is too slow to
// orthogonalise, so Muon's matrices are always streamed, and count towards the share.
void choose_sites(std::vector<std::vector<Piece>>& pieces, const Plan& plan, int64_t size) {
    double wanted = plan.streamed_share * double(size), left = double(size), owed = 0;
    for (Piece& piece : pieces | std::views::join) {
        if (!piece.is_matrix()) continue;
        piece.site = Site::streamed;
        wanted = std::max(0.0, wanted - double(piece.whole.size)), left -= double(piece.whole.size);
    }
    for (std::vector<Piece>& stage : pieces | std::views::reverse)
        for (Piece& piece : stage) {
            if (piece.is_matrix()) continue;
            const auto elements = double(piece.whole.size);
            const double due =
                plan.ring && piece.stays ? std::min(wanted, elements) : wanted * (elements / left);
            owed += due, wanted -= due, left -= elements;
            piece.site = owed > elements / 2 ? Site::streamed : Site::host;
            if (piece.site == Site::streamed)
                owed -= elements;
            else
                piece.stays = false;
        }
}

}  // namespace

Layout::Layout(Arenas& arenas, const Config& config, const Plan& plan, int rank, int ranks)
    : one_stream(plan.one_stream(ranks)) {
    const ParameterTable table(config);
    weights = arenas.device.take(plan.type, 1, table.size());

    std::map<int, int64_t> sizes;  // by place
    std::map<int, int> last_stages;
    for (int stage = 0; stage < int(table.stages.size()); ++stage) {
        place.push_back(place_of(stage, table, config, plan.ring));
        sizes[place[stage]] = std::max(sizes[place[stage]], table.stages[stage].size());
        last_stages[place[stage]] = stage;
    }
    std::map<int, Tensor> places;
    for (const auto& [index, size] : sizes) places[index] = arenas.device.take(Type::f32, 1, size);

    for (const std::vector<Bucket>& buckets : cut_buckets(table, plan.bucket_size, plan.muon, rank, ranks)) {
        const int stage = stages();
        gradients.push_back(places[place[stage]].col_range(0, table.stages[stage].size()));
        pieces.emplace_back();
        for (const Bucket& bucket : buckets) {
            const auto [begin, size] = bucket.whole;
            pieces[stage].push_back({bucket, weights.col_range(begin, size),
                                     gradients[stage].col_range(begin - table.stages[stage].begin, size),
                                     Site::device, last_stages[place[stage]] == stage});
        }
    }
    if (plan.offload) choose_sites(pieces, plan, table.size());

    const bool sums_on_host = plan.ring && plan.micro_batches > 1;
    for (Piece& piece : pieces | std::views::join) {
        if (!piece.share.size) continue;
        Arena& home = piece.site == Site::device ? arenas.device
                      : piece.site == Site::host ? arenas.host
                                                 : arenas.pinned;
        for (size_t kind = 0; kind < (piece.is_matrix() ? muon_state_kinds : state_names.size()); ++kind)
            piece.state[kind] = home.take(Type::f32, 1, piece.share.size);
        if (!piece.stays || sums_on_host)
            piece.host_gradients = arenas.pinned.take(Type::f32, 1, piece.share.size);
        if (piece.site == Site::host) piece.host_weights = arenas.pinned.take(plan.type, 1, piece.share.size);
    }
}

int64_t Layout::state_bytes() const {
    int64_t bytes = 0;
    for (const Piece& piece : pieces | std::views::join)
        for (const Tensor& values : piece.state) bytes += values.bytes();
    return bytes;
}
