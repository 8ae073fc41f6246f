// The CUDA back end: memory, streams and events. The ops are in the files beside this one.
#include "kernels/cuda/backend.cuh"

#include <algorithm>
#include <array>

#include "kernels/cuda/cublas.cuh"

namespace {

// The makers' figures for dense BF16 with FP32 sums. The first match counts.
double peak_flops(std::string name) {
    static constexpr std::pair<const char*, double> teraflops[] = {
        {"GB200", 2500},    {"B200", 2250},        {"H100 PCIe", 756},  {"H100 NVL", 835}, {"H200 NVL", 835},
        {"H100", 989},      {"H200", 989},         {"GH200", 989},      {"A100", 312},     {"A40", 150},
        {"A10", 125},       {"A10G", 70},          {"L40S", 362},       {"L40", 181},      {"L4", 121},
        {"RTX A6000", 155}, {"RTX 6000 Ada", 364}, {"RTX 3090 Ti", 80}, {"RTX 3090", 71},  {"RTX 4090", 165},
        {"RTX 5090", 210}};
    std::ranges::replace(name, '-', ' ');
    name = " " + name + " ";
    if (name.contains(" Laptop ") || name.contains(" MIG ")) return 0;
    for (const auto& [card, peak] : teraflops) {
        if (name.contains(concat(" ", card, " "))) return peak * 1e12;
    }
    return 0;
}

std::string mebibytes(int64_t bytes) { return concat(bytes >> 20, " MiB"); }

int64_t free_device_bytes() {
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    return int64_t(free);
}

cudaEvent_t native(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

cudaDeviceProp usable_card(int device) {
    cudaDeviceProp card{};
    check(cudaGetDeviceProperties(&card, device), "looking at the GPU");
    require(card.major >= 8, card.name, " has compute capability ", card.major, ".", card.minor,
            ", and BF16 needs 8.0 (Ampere) or later; use a newer card, or --device cpu");
    return card;
}

__global__ void empty_kernel() {}

bool build_suits_current_card() {
    cudaFuncAttributes attributes{};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, empty_kernel);
    return status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction;
}

class CudaBackend final : public Backend {
public:
    CudaBackend(int device, CudaPath path) : device_(device) {
        const cudaDeviceProp card = usable_card(device);
        select_device();
        require(build_suits_current_card(), "this build has no code for ", card.name,
                "; run make on this machine, or make ARCHS=all");
        // The driver sets aside 1 KiB of stack for every thread that the card can hold, 264 MiB on an H200.
        // It adds more if a kernel needs it.
        check(cudaDeviceSetLimit(cudaLimitStackSize, 256), "opening the GPU");

        constexpr int64_t counter_bytes = Queue::counter_count * sizeof(unsigned);
        constexpr int64_t own_bytes = Queue::workspace_bytes + Cublas::workspace_bytes + counter_bytes;
        own_memory_ = allocate(own_bytes, Memory::device);
        std::byte *workspace = own_memory_.get(), *cublas_workspace = workspace + Queue::workspace_bytes;
        auto* counters = reinterpret_cast<unsigned*>(cublas_workspace + Cublas::workspace_bytes);
        cublas_ = std::make_unique<Cublas>(cublas_workspace);

        int ordinary = 0, urgent = 0;
        check(cudaDeviceGetStreamPriorityRange(&ordinary, &urgent), "creating a stream");
        for (int i = 0; i < stream_count; ++i) {
            // The side streams' small kernels go first, or they would wait behind whole grids of compute.
            const bool is_compute = Stream(i) == Stream::compute;
            cudaStream_t stream = nullptr;
            check(
                cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, is_compute ? ordinary : urgent),
                "creating a stream");
            streams_[i].reset(stream, cudaStreamDestroy);
            queues_[i] = {.stream = stream,
                          .multiprocessors = card.multiProcessorCount,
                          .hopper = card.major == 9 && card.minor == 0 && path == CudaPath::fastest,
                          .cublas = is_compute ? cublas_.get() : nullptr,
                          .workspace = is_compute ? workspace : nullptr,
                          .counters = is_compute ? counters : nullptr};
        }
        check(cudaMemsetAsync(counters, 0, counter_bytes, queue(Stream::compute).stream), "clearing memory");
        info_ = describe_cuda(device);
        info_.workspace_bytes = own_bytes;
    }

    DeviceInfo info() const override {
        select_device();
        DeviceInfo now = info_;
        now.free_bytes = free_device_bytes();
        return now;
    }

    Allocation allocate(int64_t bytes, Memory where) override {
        select_device();
        const bool pinned = where == Memory::pinned;
        const size_t size = std::max<int64_t>(bytes, 1);
        void* memory = nullptr;
        const cudaError_t status = pinned ? cudaMallocHost(&memory, size) : cudaMalloc(&memory, size);
        if (status == cudaErrorMemoryAllocation) {
            cudaGetLastError();  // or the next launch would report it again
            require(!pinned, "cannot pin ", mebibytes(bytes),
                    " of host memory; free some, or use more machines");
            fail("the GPU has ", mebibytes(free_device_bytes()), " free, and ", mebibytes(bytes),
                 " more are needed; stop other programs on it, or lower --memory");
        }
        check(status, "allocating memory");
        return {static_cast<std::byte*>(memory), pinned ? cudaFreeHost : cudaFree};
    }

    void run(const Op& op, Stream stream) override {
        std::visit([&](const auto& chosen) { launch(queue(stream), chosen); }, op);
    }

    void copy(Tensor to, Tensor from, Stream stream) override {
        require(to.type == from.type && to.rows == from.rows && to.cols == from.cols,
                "internal error: a copy's tensors differ");
        if (to.size() == 0) return;
        const cudaStream_t on = queue(stream).stream;
        const int64_t element = size_of(to.type);
        check(to.contiguous() && from.contiguous()
                  ? cudaMemcpyAsync(to.data, from.data, to.bytes(), cudaMemcpyDefault, on)
                  : cudaMemcpy2DAsync(to.data, to.stride * element, from.data, from.stride * element,
                                      to.cols * element, to.rows, cudaMemcpyDefault, on),
              "copying");
    }

    Event record(Stream stream) override {
        const cudaStream_t on = queue(stream).stream;
        cudaEvent_t created = nullptr;
        check(cudaEventCreate(&created), "creating an event");
        const Event event(created, cudaEventDestroy);
        check(cudaEventRecord(created, on), "recording an event");
        return event;
    }

    void wait(Stream stream, const Event& event) override {
        if (event) check(cudaStreamWaitEvent(queue(stream).stream, native(event)), "ordering two streams");
    }

    void finish(const Event& event) override {
        select_device();
        if (event) check(cudaEventSynchronize(native(event)), "running on the GPU");
    }

    double seconds_between(const Event& earlier, const Event& later) override {
        finish(earlier);
        finish(later);
        float milliseconds = 0;
        check(cudaEventElapsedTime(&milliseconds, native(earlier), native(later)), "reading the GPU's clock");
        return milliseconds / 1e3;
    }

    std::function<void()> capture(std::function<void()> work) override {
        const cudaStream_t stream = queue(Stream::compute).stream;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing a graph");
        cudaGraph_t graph = nullptr;
        try {
            work();
        } catch (...) {
            if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
            throw;
        }
        check(cudaStreamEndCapture(stream, &graph), "capturing a graph");
        const std::shared_ptr<CUgraph_st> description(graph, cudaGraphDestroy);
        size_t nodes = 0;
        check(cudaGraphGetNodes(graph, nullptr, &nodes), "capturing a graph");
        if (graph_nodes_ + nodes > most_graph_nodes) return work;

        cudaGraphExec_t built = nullptr;
        check(cudaGraphInstantiate(&built, graph), "building a graph");
        graph_nodes_ += nodes;
        const auto destroy = [this, nodes](cudaGraphExec_t done) {
            cudaGraphExecDestroy(done), graph_nodes_ -= nodes;
        };
        return [this, replay = std::shared_ptr<CUgraphExec_st>(built, destroy)] {
            check(cudaGraphLaunch(replay.get(), queue(Stream::compute).stream), "launching a graph");
        };
    }

    const Queue& queue(Stream stream) const {
        select_device();
        return queues_[int(stream)];
    }

private:
    // The current device belongs to the thread, and any thread may call.
    void select_device() const { check(cudaSetDevice(device_), "opening the GPU"); }

    // Each takes some KiB of device memory, which must fit in what a plan allows for the context.
    static constexpr size_t most_graph_nodes = 4096;
    size_t graph_nodes_ = 0;

    int device_;
    DeviceInfo info_;
    std::unique_ptr<Cublas> cublas_;
    std::array<std::shared_ptr<CUstream_st>, stream_count> streams_;
    std::array<Queue, stream_count> queues_{};
    Allocation own_memory_;  // freed first, which waits for all queued work
};

}  // namespace

const Queue& cuda_queue(Backend& backend, Stream stream) {
    return dynamic_cast<CudaBackend&>(backend).queue(stream);
}

int cuda_device_count() {
    int driver = 0, count = 0;
    cudaDriverGetVersion(&driver);  // zero without one
    require(!driver || driver / 1000 >= CUDART_VERSION / 1000, "the NVIDIA driver runs CUDA ", driver / 1000,
            ".", driver % 1000 / 10, ", and this build needs CUDA ", CUDART_VERSION / 1000,
            "; install driver 580 or later, or use --device cpu");
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

DeviceInfo describe_cuda(int device) {
    const cudaDeviceProp card = usable_card(device);
    return {.name = card.name,
            .is_gpu = true,
            .peak_flops = peak_flops(card.name),
            .total_bytes = int64_t(card.totalGlobalMem),
            .has_fp8 = 10 * card.major + card.minor >= 89};
}

std::unique_ptr<Backend> open_cuda(int device, CudaPath path) {
    int count = cuda_device_count();
    const cudaError_t status = cudaGetDeviceCount(&count);  // says why there is none
    require(status == cudaSuccess, "no GPU can be used (", cudaGetErrorString(status),
            "); install an NVIDIA driver for CUDA ", CUDART_VERSION / 1000, ", or use --device cpu");
    require(device < count, "GPU ", device, " was asked for, but only ", count,
            " can be seen; check CUDA_VISIBLE_DEVICES");
    return std::make_unique<CudaBackend>(device, path);
}
