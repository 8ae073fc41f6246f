#include "gpt/train/ranks.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "gpt/train/launch.h"
#include "gpt/train/rendezvous.h"

namespace {

std::string_view contents(const Tensor& tensor) {
    return {static_cast<const char*>(tensor.data), size_t(tensor.bytes())};
}

// Collectives for the CPU back end. Everything passes through rank 0, which adds in rank order. A call
// returns when it is done, so whatever is queued after it is in order too.
class HostCollectives final : public Collectives {
public:
    HostCollectives(Backend& backend, Place place, Links* links)
        : backend_(backend), place_(std::move(place)), links_(links) {}

    int rank() const override { return place_.rank; }
    int size() const override { return place_.size; }

    void reduce_scatter(Tensor whole) override {
        if (!begin()) return;
        sum_on_rank_zero(whole);
        hand_out([&](int peer) { return share_of(whole, peer); });
    }

    void all_gather(Tensor whole) override {
        if (!begin()) return;
        if (rank() > 0) links_->send(0, contents(share_of(whole, rank())));
        for (int peer = 1; rank() == 0 && peer < size(); ++peer) receive_into(share_of(whole, peer), peer);
        hand_out([&](int /*peer*/) { return whole; });
    }

    void all_reduce(Tensor values) override {
        if (!begin()) return;
        sum_on_rank_zero(values);
        hand_out([&](int /*peer*/) { return values; });
    }

    void reduce(Tensor values, int owner) override {
        if (!begin()) return;
        sum_on_rank_zero(values);
        pass(values, 0, owner);
    }

    void broadcast(Tensor values, int owner) override {
        if (!begin()) return;
        pass(values, owner, 0);
        hand_out([&](int /*peer*/) { return values; });
    }

private:
    // Says whether there is anything to do. A lone rank has nothing, on either back end.
    bool begin() {
        if (size() > 1) backend_.finish(backend_.record(Stream::collective));
        return size() > 1;
    }

    void receive_into(const Tensor& tensor, int peer) {
        const std::string bytes = links_->receive(peer);
        require(int64_t(bytes.size()) == tensor.bytes(), "internal error: the ranks are out of step");
        memcpy(tensor.data, bytes.data(), bytes.size());
    }

    // One of the two is rank 0.
    void pass(const Tensor& values, int from, int to) {
        if (from == to) return;
        if (rank() == from) links_->send(to, contents(values));
        if (rank() == to) receive_into(values, from);
    }

    void sum_on_rank_zero(const Tensor& values) {
        if (rank() > 0) return links_->send(0, contents(values));
        float* sums = values.as<float>();
        std::vector<float> terms(values.size());
        for (int peer = 1; peer < size(); ++peer) {
            receive_into({terms.data(), Type::f32, 1, values.size()}, peer);
            std::transform(terms.begin(), terms.end(), sums, sums, std::plus());
        }
    }

    template <class PartFor>
    void hand_out(const PartFor& part_for) {
        if (rank() > 0) return receive_into(part_for(rank()), 0);
        for (int peer = 1; peer < size(); ++peer) links_->send(peer, contents(part_for(peer)));
    }

    Backend& backend_;
    Place place_;
    Links* links_;
};

void require_same_arguments(const Ranks& ranks, char** argv) {
    std::string mine;
    for (char** argument = argv + 1; *argument; ++argument)
        mine += concat(mine.empty() ? "" : " ", *argument);
    const std::vector<std::string> all = ranks.exchange(mine);
    for (int rank = 1; rank < ranks.size(); ++rank) {
        if (all[rank] == all[0]) continue;
        // Shows each line from the flag in which they part to the next.
        const size_t same = std::ranges::mismatch(all[0], all[rank]).in1 - all[0].begin();
        const size_t flag = all[0].substr(0, same).rfind(" -"),
                     from = flag == std::string::npos ? 0 : flag + 1;
        const auto part = [&](const std::string& line) {
            return line.substr(from, line.find(" -", same + 1) - from);
        };
        fail("rank ", rank, " has other flags than rank 0: '", part(all[rank]), "' against '", part(all[0]),
             "'; give every rank the same command line");
    }
}

// OpenMP's idle threads spin, so ranks that each claimed the same cores would slow each other many times
// over.
void share_cores(const Ranks& ranks) {
    struct {
        char machine[HOST_NAME_MAX + 8];
        cpu_set_t cores;
    } mine{};
    gethostname(mine.machine, sizeof mine.machine);
    sched_getaffinity(0, sizeof mine.cores, &mine.cores);
    const std::string bytes(reinterpret_cast<const char*>(&mine), sizeof mine);
    const int sharers = int(std::ranges::count(ranks.exchange(bytes), bytes));
    if (!std::getenv("OMP_NUM_THREADS")) omp_set_num_threads(std::max(1, omp_get_max_threads() / sharers));
}

int run_with_peers(const Place& place, char** argv, const std::function<void(const Ranks&)>& work) {
    Links links(place);
    std::string blame;  // an error inside the work is this rank's own
    try {
        meet(place, links);
        const Ranks ranks(place, &links);
        require_same_arguments(ranks, argv);
        share_cores(ranks);
        blame = concat("rank ", place.rank, ": ");
        work(ranks);
        ranks.barrier();
        return 0;
    } catch (const std::exception& error) {
        print_error(links.stop_job(blame + error.what()));
        return 1;
    }
}

}  // namespace

int Ranks::gpu() const { return size() == 1 ? 0 : place_.local_rank % std::max(1, cuda_device_count()); }

std::vector<std::string> Ranks::exchange(const std::string& mine) const {
    std::vector<std::string> all(size());
    if (rank() > 0) {
        links_->send(0, mine);
        for (std::string& bytes : all) bytes = links_->receive(0);
        return all;
    }
    all[0] = mine;
    for (int peer = 1; peer < size(); ++peer) all[peer] = links_->receive(peer);
    for (int peer = 1; peer < size(); ++peer) {
        for (const std::string& bytes : all) links_->send(peer, bytes);
    }
    return all;
}

bool Ranks::any(bool mine) const { return std::ranges::contains(exchange(mine ? "yes" : ""), "yes"); }

std::unique_ptr<Collectives> Ranks::connect(Backend& backend) const {
    if (size() == 1 || !backend.info().is_gpu)
        return std::make_unique<HostCollectives>(backend, place_, links_);
    return open_nccl(backend, {.rank = rank(),
                               .size = size(),
                               .one_machine = place_.one_machine(),
                               .deadline_seconds = place_.deadline_seconds,
                               .exchange = [*this](const std::string& mine) { return exchange(mine); },
                               .stop_job =
                                   [*this](const std::string& cause) {
                                       links_->stop_job(concat("rank ", rank(), ": ", cause));
                                   }});
}

int run_on_ranks(int local_ranks, char** argv, const std::function<void(const Ranks&)>& work) {
    try {
        const Place place = find_place();
        if (place.size > 1) {
            require(local_ranks == 0 || local_ranks == place.size, "the launcher started ", place.size,
                    " ranks, but --ranks asks for ", local_ranks, "; leave --ranks out");
            return run_with_peers(place, argv, work);
        }
        if (local_ranks > 1) return start_local_ranks(local_ranks, argv);
        work(Ranks());
        return 0;
    } catch (const std::exception& error) {
        print_error(error.what());
        return 1;
    }
}
