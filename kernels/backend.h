// A back end owns memory and runs ops. Work on one stream runs in order; events order it between streams.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "kernels/ops.h"

// Only `compute` may run ops that need a workspace, which is all but CopyRows, Zero and AdamW.
enum class Stream : uint8_t { compute, collective, upload, download };
constexpr int stream_count = 4;

// `pinned` is host memory that copies reach without blocking.
enum class Memory : uint8_t { device, pinned };

// A point in a stream's work. An empty one has already passed.
using Event = std::shared_ptr<void>;
using Allocation = std::shared_ptr<std::byte>;

struct DeviceInfo {
    std::string name;
    bool is_gpu = false;
    double peak_flops = 0;        // dense BF16; zero if unknown
    int64_t total_bytes = 0;      // what one program could have, its context included
    int64_t free_bytes = 0;       // what `allocate` could have now
    int64_t workspace_bytes = 0;  // device memory that the back end holds for itself
    bool has_fp8 = true;          // the CPU emulates it
};

class Backend {
public:
    virtual ~Backend() = default;
    virtual DeviceInfo info() const = 0;

    // Uninitialised and 256-byte aligned.
    virtual Allocation allocate(int64_t bytes, Memory where = Memory::device) = 0;

    virtual void run(const Op& op, Stream stream = Stream::compute) = 0;

    // Between tensors of one shape and type, each in device or host memory. Host memory is in use until the
    // stream has passed the copy.
    virtual void copy(Tensor to, Tensor from, Stream stream = Stream::compute) = 0;

    virtual Event record(Stream stream = Stream::compute) = 0;
    virtual void wait(Stream stream, const Event& event) = 0;  // holds the stream back
    virtual void finish(const Event& event) = 0;               // holds the calling thread back
    virtual double seconds_between(const Event& earlier, const Event& later) = 0;  // waits for both

    // Returns a function that queues what `work` would, at less cost to the host. `work` must queue the same
    // ops and copies every time, on the compute stream, with host memory pinned, and do nothing else.
    virtual std::function<void()> capture(std::function<void()> work) { return work; }

    // Waits for everything on every stream.
    void finish_all() {
        for (int stream = 0; stream < stream_count; ++stream) finish(record(Stream(stream)));
    }
};

std::unique_ptr<Backend> open_cpu();

// `portable` runs the kernels for Ampere and Ada even where Hopper's own would work.
enum class CudaPath : uint8_t { fastest, portable };

// Zero without a driver, and in a build without CUDA. Fails if the driver is too old.
int cuda_device_count();

// What is known of a card without opening it, which leaves out the free and the workspace's bytes.
DeviceInfo describe_cuda(int device = 0);
std::unique_ptr<Backend> open_cuda(int device = 0, CudaPath path = CudaPath::fastest);
