// Collectives between GPUs. The communicator is non-blocking, so that no wait is beyond our reach.
#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <iostream>
#include <mutex>
#include <set>
#include <thread>

#include "kernels/collectives.h"
#include "kernels/cuda/backend.cuh"

namespace {

using Clock = std::chrono::steady_clock;

std::string describe(ncclResult_t status, const char* doing) {
    std::string detail = ncclGetLastError(nullptr);
    std::ranges::replace(detail, '\n', ' ');
    return concat("NCCL failed while ", doing, ": ", detail.empty() ? ncclGetErrorString(status) : detail,
                  "; NCCL_DEBUG=INFO shows more");
}

// NCCL takes these choices only from the environment. The user's own settings stand.
void choose_transports(const Peers& peers) {
    if (peers.one_machine) setenv("NCCL_SOCKET_IFNAME", "lo", 0);

    int device = 0;
    cudaDeviceProp card{};
    check(cudaGetDevice(&device), "looking at the GPU");
    check(cudaGetDeviceProperties(&card, device), "looking at the GPU");
    const std::vector<std::string> cards = peers.exchange({card.uuid.bytes, sizeof card.uuid.bytes});
    const int distinct = std::set(cards.begin(), cards.end()).size();
    if (distinct == peers.size) return;

    // NCCL refuses two ranks on one card, unless it takes them for two machines.
    setenv("NCCL_HOSTID", concat("rank-", peers.rank).c_str(), 1);
    setenv("NCCL_IB_DISABLE", "1", 0);
    if (peers.rank == 0) {
        std::cerr << concat(peers.size, " ranks share ", distinct, distinct == 1 ? " GPU" : " GPUs",
                            ", which is correct but slower than one rank for each\n");
    }
}

class Nccl final : public Collectives {
public:
    Nccl(Backend& backend, Peers peers) : backend_(backend), peers_(std::move(peers)) {
        const cudaStream_t on = stream();
        // Back to the driver's default, because growing the stack for NCCL's kernels would wait for the whole
        // card.
        check(cudaDeviceSetLimit(cudaLimitStackSize, 1024), "starting NCCL");
        choose_transports(peers_);
        ncclUniqueId id{};
        if (rank() == 0) await(ncclGetUniqueId(&id), "starting");
        peers_.exchange({id.internal, sizeof id.internal})[0].copy(id.internal, sizeof id.internal);

        // The first collective makes the connections. All ranks have just met, so a delay now is a fault.
        const Allocation probe = backend.allocate(sizeof(float));
        check(cudaMemsetAsync(probe.get(), 0, sizeof(float), on), "clearing memory");
        deadline_ = Clock::now() + std::chrono::seconds(peers_.deadline_seconds);
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = 0;
        try {
            await(ncclCommInitRankConfig(&communicator_, size(), id, rank(), &config), "connecting the GPUs");
            all_reduce({probe.get(), Type::f32, 1, 1});
            check(cudaStreamSynchronize(on), "connecting the GPUs");
        } catch (const std::exception& error) {
            peers_.stop_job(error.what());  // first, in case the abort hangs
            if (communicator_) ncclCommAbort(communicator_);
            throw;
        }
        deadline_ = Clock::time_point::max();
        watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
    }

    // After an error, collectives may be queued that no peer will join. Only an abort ends those.
    ~Nccl() override {
        watcher_ = {};
        const bool healthy =
            std::uncaught_exceptions() == 0 && settled(ncclCommFinalize(communicator_)) == ncclSuccess;
        healthy ? ncclCommDestroy(communicator_) : ncclCommAbort(communicator_);
    }

    int rank() const override { return peers_.rank; }
    int size() const override { return peers_.size; }

    void reduce_scatter(Tensor whole) override {
        const Tensor own = share_of(whole, rank());
        const std::lock_guard lock(mutex_);
        await(ncclReduceScatter(whole.as<float>(), own.data, own.size(), ncclFloat, ncclSum, communicator_,
                                stream()),
              "summing gradients");
    }

    void all_gather(Tensor whole) override {
        const Tensor own = share_of(whole, rank());
        const std::lock_guard lock(mutex_);
        await(ncclAllGather(own.data, whole.data, own.bytes(), ncclChar, communicator_, stream()),
              "gathering weights");
    }

    void all_reduce(Tensor values) override {
        const std::lock_guard lock(mutex_);
        await(ncclAllReduce(values.as<float>(), values.data, values.size(), ncclFloat, ncclSum, communicator_,
                            stream()),
              "summing over the ranks");
    }

    void reduce(Tensor values, int owner) override {
        const std::lock_guard lock(mutex_);
        await(ncclReduce(values.as<float>(), values.data, values.size(), ncclFloat, ncclSum, owner,
                         communicator_, stream()),
              "summing gradients");
    }

    void broadcast(Tensor values, int owner) override {
        const std::lock_guard lock(mutex_);
        await(
            ncclBroadcast(values.data, values.data, values.bytes(), ncclChar, owner, communicator_, stream()),
            "gathering weights");
    }

private:
    cudaStream_t stream() const { return cuda_queue(backend_, Stream::collective).stream; }

    ncclResult_t state() const {
        ncclResult_t status = ncclSuccess;
        const ncclResult_t asking = ncclCommGetAsyncError(communicator_, &status);
        return asking == ncclSuccess ? status : asking;
    }

    // A call that is still in progress may not have queued its kernels yet.
    ncclResult_t settled(ncclResult_t status) const {
        if (status == ncclSuccess && communicator_) status = state();
        for (; status == ncclInProgress && Clock::now() < deadline_; status = state())
            std::this_thread::yield();
        return status;
    }

    void await(ncclResult_t status, const char* doing) const {
        status = settled(status);
        require(status != ncclInProgress, "NCCL did not connect the GPUs within ", peers_.deadline_seconds,
                " s; check NCCL_SOCKET_IFNAME and the firewall (NCCL_DEBUG=INFO shows more)");
        if (status != ncclSuccess) fail(describe(status, doing));
    }

    // A broken link leaves its kernel spinning, and the training thread waiting for that kernel.
    void watch(const std::stop_token& stop) {
        std::condition_variable_any never;
        std::unique_lock lock(mutex_);
        while (!never.wait_for(lock, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); })) {
            const ncclResult_t status = state();
            if (status != ncclSuccess && status != ncclInProgress) {
                return peers_.stop_job(describe(status, "moving data"));
            }
        }
    }

    Backend& backend_;
    Peers peers_;
    ncclComm_t communicator_ = nullptr;
    Clock::time_point deadline_ = Clock::time_point::max();
    std::mutex mutex_;  // one thread at a time inside NCCL
    std::jthread watcher_;
};

}  // namespace

std::unique_ptr<Collectives> open_nccl(Backend& backend, const Peers& peers) {
    return std::make_unique<Nccl>(backend, peers);
}
