// The CPU back end. The compute stream runs on the calling thread. Each other stream has a thread of its own,
// so work that is not ordered by events really does race, as it would on a GPU.
#include <sys/mman.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <fstream>
#include <functional>
#include <future>
#include <thread>

#include "kernels/backend.h"
#include "kernels/cpu/workspace.h"

namespace cpu {
namespace {

using Clock = std::chrono::steady_clock;

// An Event points to the time at which its stream reached it, or to the error that stopped the stream.
using Moment = std::shared_future<Clock::time_point>;

Clock::time_point await(const Event& event) {
    return event ? static_cast<const Moment*>(event.get())->get() : Clock::time_point();
}

// Runs tasks in order on its own thread. After an error it skips them, and its events carry the error.
class Worker {
public:
    void push(std::function<void()> task) {
        enqueue([this, task = std::move(task)] {
            if (!error_) task();
        });
    }

    Moment record() {
        const auto reached = std::make_shared<std::promise<Clock::time_point>>();
        Moment moment = reached->get_future();
        enqueue(
            [this, reached] { error_ ? reached->set_exception(error_) : reached->set_value(Clock::now()); });
        return moment;
    }

private:
    void enqueue(std::function<void()> task) {
        const std::lock_guard lock(mutex_);
        tasks_.push_back(std::move(task));
        ready_.notify_one();
    }

    // When asked to stop, it first drains the queue.
    void work(const std::stop_token& stop) {
        std::unique_lock lock(mutex_);
        while (ready_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
            const std::function<void()> task = std::move(tasks_.front());
            tasks_.pop_front();
            lock.unlock();
            try {
                task();
            } catch (...) {
                error_ = std::current_exception();
            }
            lock.lock();
        }
    }

    std::mutex mutex_;
    std::condition_variable_any ready_;
    std::deque<std::function<void()>> tasks_;
    std::exception_ptr error_;
    std::jthread thread_{[this, threads = omp_get_max_threads()](const std::stop_token& stop) {
        omp_set_num_threads(threads);  // a new thread would otherwise claim every core
        work(stop);
    }};
};

int64_t memory_in_meminfo(const std::string& label) {
    std::ifstream meminfo("/proc/meminfo");
    std::string word;
    while (meminfo >> word && word != label) continue;
    int64_t kib = 0;
    meminfo >> kib;
    // A container may allow less. Without a limit, the file is missing or says "max".
    int64_t limit = 0;
    std::ifstream("/sys/fs/cgroup/memory.max") >> limit;
    return limit > 0 ? std::min(limit, kib << 10) : kib << 10;
}

void copy_bytes(Tensor to, Tensor from) {
    const bool flat = to.contiguous() && from.contiguous();
    const int64_t element = size_of(to.type), rows = flat ? 1 : to.rows;
    for (int64_t row = 0; row < rows; ++row) {
        memmove(static_cast<std::byte*>(to.data) + row * to.stride * element,
                static_cast<std::byte*>(from.data) + row * from.stride * element, to.bytes() / rows);
    }
}

class CpuBackend : public Backend {
public:
    DeviceInfo info() const override {
        const int threads = omp_get_max_threads();
        return {.name = concat("CPU, ", threads, threads == 1 ? " thread" : " threads"),
                .total_bytes = memory_in_meminfo("MemTotal:"),
                .free_bytes = memory_in_meminfo("MemAvailable:")};
    }

    Allocation allocate(int64_t bytes, Memory /*where*/) override {
        const size_t size = std::max<int64_t>(bytes, 1);
        void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(memory != MAP_FAILED, "the host has no room for ", bytes >> 20,
                " MiB: use a smaller model or --batch");
        madvise(memory, size, MADV_HUGEPAGE);
        // Like cudaFree, freeing waits for the streams, which may still be using the memory.
        return {static_cast<std::byte*>(memory), [size, workers = workers_](std::byte* block) {
                    for (Worker& worker : *workers) worker.record().wait();
                    munmap(block, size);
                }};
    }

    void run(const Op& op, Stream stream) override {
        std::visit([&](const auto& typed) { dispatch(typed, stream); }, op);
    }

    void copy(Tensor to, Tensor from, Stream stream) override {
        require(to.rows == from.rows && to.cols == from.cols && to.type == from.type,
                "internal error: a copy's tensors differ in shape or type");
        if (to.size() > 0) submit(stream, [=] { copy_bytes(to, from); });
    }

    Event record(Stream stream) override {
        if (stream != Stream::compute) return std::make_shared<Moment>(worker(stream).record());
        std::promise<Clock::time_point> reached;
        reached.set_value(Clock::now());
        return std::make_shared<Moment>(reached.get_future());
    }

    void wait(Stream stream, const Event& event) override {
        submit(stream, [event] { await(event); });
    }

    void finish(const Event& event) override { await(event); }

    double seconds_between(const Event& earlier, const Event& later) override {
        return std::chrono::duration<double>(await(later) - await(earlier)).count();
    }

private:
    template <class Typed>
    void dispatch(const Typed& op, Stream stream) {
        if constexpr (requires { cpu::run(op); }) {
            submit(stream, [op] { cpu::run(op); });
        } else {
            require(stream == Stream::compute, "internal error: this op runs only on the compute stream");
            cpu::run(workspace_, op);
            workspace_.finish();
        }
    }

    void dispatch(const RotatedMatmul& op, Stream stream) {
        dispatch(op.projection, stream);
        dispatch(op.rotary, stream);
    }

    void dispatch(const ProjectedAttentionBackward& op, Stream stream) {
        dispatch(op.projection, stream);
        dispatch(op.attention, stream);
    }

    void submit(Stream stream, std::function<void()> task) {
        stream == Stream::compute ? task() : worker(stream).push(std::move(task));
    }

    Worker& worker(Stream stream) { return (*workers_)[int(stream) - 1]; }

    using Workers = std::array<Worker, stream_count - 1>;
    std::shared_ptr<Workers> workers_ = std::make_shared<Workers>();
    Workspace workspace_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> open_cpu() { return std::make_unique<cpu::CpuBackend>(); }
