#include "gpt/train/hardware.h"

#include <cmath>

#include "gpt/words.h"

namespace {

constexpr int64_t mib = 1 << 20, gib = 1 << 30;

// As the driver reports them on an H200; `dev/compare/memory.py` checks them.
constexpr int64_t context_bytes = 432 * mib, nccl_bytes = 400 * mib;
constexpr int64_t late_bytes = 64 * mib;  // the part of the context that comes with the first kernels

// What a plan leaves of a whole card. Other cards and drivers have other contexts, and NCCL's buffers grow
// with the links between GPUs.
int64_t margin(int ranks) { return ranks > 1 ? gib : 512 * mib; }

bool uses_gpu(const Options& options) {
    return options.device.empty() ? cuda_device_count() > 0 : options.device != "cpu";
}

DeviceInfo device_to_plan_for(const Options& options) {
    if (options.device == "cpu" || options.precision == "fp32") return open_cpu()->info();
    if (cuda_device_count() > 0) return describe_cuda();
    return {.name = "any GPU", .is_gpu = true, .total_bytes = Hardware::unlimited};
}

int64_t least_over_ranks(int64_t mine, const Ranks& ranks) {
    for (const std::string& other : ranks.exchange(std::to_string(mine)))
        mine = std::min<int64_t>(mine, std::stoll(other));
    return mine;
}

}  // namespace

Hardware::Hardware(const Options& options, const DeviceInfo& device, int ranks, int local_ranks)
    : device(device),
      type(device.is_gpu || options.precision == "bf16" || options.precision == "fp8" ? Type::bf16
                                                                                      : Type::f32),
      fp8(options.precision == "fp8" && options.command == Command::train),
      ranks(ranks),
      local_ranks(local_ranks),
      card_ranks(device.is_gpu ? 1 : local_ranks),
      host_total(device.total_bytes == unlimited ? unlimited : open_cpu()->info().total_bytes) {
    require(device.has_fp8 || !fp8, device.name,
            " has no FP8, which needs Ada, Hopper or later: pass --precision bf16");
    if (device.is_gpu && !options.dry_run)
        card_ranks = int(ceil_div(local_ranks, std::max(1, cuda_device_count())));
    device_room = (device.total_bytes - (device.is_gpu ? margin(ranks) : 0)) / card_ranks;
    if (options.plan.memory) device_room = std::min(device_room, int64_t(*options.plan.memory * gib));
}

Hardware::Hardware(const Options& options, const DeviceInfo& device, const Ranks& ranks)
    : Hardware(options, device, ranks.size(), ranks.local_size()) {
    device_room = least_over_ranks(device_room, ranks);
    host_total = least_over_ranks(host_total, ranks);
    local_ranks = int(-least_over_ranks(-local_ranks, ranks));
    this->device.peak_flops = double(least_over_ranks(int64_t(device.peak_flops), ranks));
}

Hardware::Hardware(const Options& options)
    : Hardware(options, device_to_plan_for(options), std::max(1, int(options.ranks)),
               std::max(1, int(options.ranks))) {
    if (device.is_gpu && ranks > cuda_device_count()) host_total = unlimited;  // it is not this machine's job
}

int64_t Hardware::overhead() const {
    return device.is_gpu ? context_bytes + (ranks > 1 ? nccl_bytes : 0) : 0;
}

double Hardware::allocated_gib(int64_t arena_bytes) const {
    return double(arena_bytes + device.workspace_bytes) / gib;
}

int64_t Hardware::usual_batch(int64_t seq) const {
    return std::max<int64_t>(1, (device.is_gpu ? 65536 : 2048) / seq);
}

void Hardware::check_free(const Backend& backend, int64_t arena_bytes, const Ranks& others) const {
    others.barrier();  // so that all contexts exist, and none of the arenas
    const int64_t mine = backend.info().free_bytes / card_ranks - (device.is_gpu ? late_bytes : 0);
    const int64_t free = least_over_ranks(mine, others), left = free + overhead();
    require(arena_bytes <= free, "the plan takes ", amount(arena_bytes + overhead()),
            ", but other programs hold ", device.is_gpu ? "the GPU's" : "the host's", " memory and leave ",
            amount(std::max<int64_t>(left, 0)), ": stop them",
            free > gib / 10 ? concat(", or pass --memory ", std::floor(10.0 * double(left) / gib) / 10) : "");
}

std::string Hardware::describe() const {
    return concat("device: ", device.name, ", ",
                  fp8                  ? "FP8"
                  : type == Type::bf16 ? "BF16"
                                       : "FP32",
                  ranks > 1 ? concat(", ", ranks, " ranks") : "");
}

std::unique_ptr<Backend> open_device(const Options& options, const Ranks& ranks) {
    const CudaPath path = options.device == "cuda-portable" ? CudaPath::portable : CudaPath::fastest;
    require(!uses_gpu(options) || options.precision != "fp32",
            "FP32 runs only on the CPU: pass --device cpu, or --precision bf16");
    return uses_gpu(options) ? open_cuda(ranks.gpu(), path) : open_cpu();
}
