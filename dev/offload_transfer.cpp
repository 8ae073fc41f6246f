// Times three ways to turn a layer's finished gradients into FP32 on the host, bucket by bucket: as the
// trainer does, and the two ways that BF16 gradients would need. Prints one JSON line for each.
//
//     build/offload_transfer
#include <algorithm>
#include <iostream>
#include <vector>

#include "gpt/train/cadence.h"
#include "kernels/arena.h"

namespace {

constexpr int64_t bucket = 1 << 22;

// The median of five runs of `send` and then `receive` over all buckets. The host receives one bucket while
// the bus carries the next ones.
void time_way(const char* name, Backend& device, int64_t buckets, const std::function<void(int64_t)>& send,
              const std::function<void(int64_t)>& receive) {
    std::vector<std::pair<double, double>> runs;
    for (int run = 0; run < 5; ++run) {
        const Stopwatch total;
        std::vector<Event> arrived;
        for (int64_t index = 0; index < buckets; ++index) {
            send(index);
            arrived.push_back(device.record(Stream::download));
        }
        double host_seconds = 0;
        for (int64_t index = 0; index < buckets; ++index) {
            device.finish(arrived[index]);
            const Stopwatch watch;
            receive(index);
            host_seconds += watch.seconds();
        }
        runs.emplace_back(total.seconds(), host_seconds);
    }
    std::ranges::sort(runs);
    const double per_billion = 1e3 * 1e9 / double(buckets * bucket);
    std::cout << R"({"way": ")" << name << R"(", "ms_per_billion": )" << runs[2].first * per_billion
              << R"(, "host_ms_per_billion": )" << runs[2].second * per_billion << R"(, "device": ")"
              << device.info().name << "\"}\n";
}

}  // namespace

int main() try {
    const std::unique_ptr<Backend> device = cuda_device_count() ? open_cuda() : open_cpu(), host = open_cpu();
    const int64_t buckets = device->info().is_gpu ? 96 : 8;  // far more than the host's caches hold
    Arena on_device(*device, 6 * buckets * bucket), pinned(*device, 6 * buckets * bucket, Memory::pinned);
    const Tensor wide = on_device.take(Type::f32, buckets, bucket),
                 narrow = on_device.take(Type::bf16, buckets, bucket);
    const Tensor host_wide = pinned.take(Type::f32, buckets, bucket),
                 host_narrow = pinned.take(Type::bf16, buckets, bucket);
    device->run(Zero{wide});
    device->run(Zero{narrow});
    device->finish_all();

    // Many short rows, so that the host's threads share them.
    const auto part = [](Tensor all, int64_t index) {
        return all.row_range(index, 1).reshaped(bucket / 1024, 1024);
    };
    const auto download = [&](Tensor to, Tensor from, int64_t index) {
        device->copy(part(to, index), part(from, index), Stream::download);
    };
    const auto nothing = [](int64_t) {};

    time_way(
        "FP32 from the matmul", *device, buckets, [&](int64_t index) { download(host_wide, wide, index); },
        nothing);
    time_way(
        "BF16 upcast on the device", *device, buckets,
        [&](int64_t index) {
            device->run(CopyRows{part(narrow, index), part(wide, index)}, Stream::download);
            download(host_wide, wide, index);
        },
        nothing);
    time_way(
        "BF16 upcast on the host", *device, buckets,
        [&](int64_t index) { download(host_narrow, narrow, index); },
        [&](int64_t index) { host->run(CopyRows{part(host_narrow, index), part(host_wide, index)}); });
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
