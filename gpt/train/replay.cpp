#include "gpt/train/replay.h"

#include <algorithm>
#include <utility>

namespace {

bool same(const Op& left, const Op& right) {
    const auto equals_right = [&]<class Kind>(const Kind& own) {
        if constexpr (std::equality_comparable<Kind>)
            return std::holds_alternative<Kind>(right) && own == std::get<Kind>(right);
        return false;
    };
    return std::visit(equals_right, left);
}

}  // namespace

// An op that can never come again would spoil the run around it.
void ReplayingBackend::run(const Op& op, Stream stream) {
    if (stream == Stream::compute && !capturing_ && same(op, op)) return held_.push_back(op);
    caught_up().run(op, stream);
}

std::function<void()> ReplayingBackend::capture(std::function<void()> work) {
    const std::function<void()> graph = caught_up().capture([this, work = std::move(work)] {
        capturing_ = true;
        work();
        capturing_ = false;
    });
    return [this, graph] { caught_up(), graph(); };
}

Backend& ReplayingBackend::caught_up() {
    std::vector<Op> ops = std::exchange(held_, {});
    if (ops.size() < shortest_run) return queue(ops), inner_;
    Run& run = recall(std::move(ops));
    if (!run.graph && ++run.sightings == sightings_to_capture)
        run.graph = inner_.capture([this, &run] { queue(run.ops); });
    run.graph ? run.graph() : queue(run.ops);
    return inner_;
}

ReplayingBackend::Run& ReplayingBackend::recall(std::vector<Op> ops) {
    const auto known =
        std::ranges::find_if(runs_, [&](const Run& run) { return std::ranges::equal(run.ops, ops, same); });
    known == runs_.end() ? runs_.push_front({std::move(ops)}) : runs_.splice(runs_.begin(), runs_, known);
    if (runs_.size() > remembered_runs) runs_.pop_back();
    return runs_.front();
}

void ReplayingBackend::queue(const std::vector<Op>& ops) const {
    for (const Op& op : ops) inner_.run(op);
}
