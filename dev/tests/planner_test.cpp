// The planner on machines that these tests make up. test_planner.py has the rest.
#include <gmock/gmock.h>

#include "gpt/train/plan.h"

namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t gib = 1 << 30;

DeviceInfo card(int64_t total, int64_t free) {
    return {.name = "card", .is_gpu = true, .total_bytes = total, .free_bytes = free};
}

struct Planning : testing::Test {
    Options options{.model = "gpt2-1.5b", .recipe = {.step_tokens = 131072}, .dry_run = true};
    Job job{options, std::nullopt, {}};

    Hardware machine(const DeviceInfo& device, int64_t host = 128 * gib) const {
        Hardware hardware(options, device, Ranks());
        hardware.host_total = host;
        return hardware;
    }
    TrainingPlan plan(const Hardware& hardware) const {
        return plan_training(options, job, hardware, std::nullopt);
    }
};

TEST_F(Planning, FitsTheCardWithNoFlag) {
    for (const int64_t total : {8 * gib, 24 * gib, 40 * gib}) {
        const Hardware hardware = machine(card(total, total));
        const TrainingPlan chosen = plan(hardware);
        EXPECT_LT(chosen.bytes.device + hardware.overhead(), total);
        EXPECT_EQ(chosen.offload, total < 26 * gib);  // the weights, gradients and state alone
    }
}

TEST_F(Planning, NamesTheMemoryThatOtherProgramsLeave) {
    const IdleBackend busy(card(40 * gib, 11 * gib));
    const Hardware hardware = machine(busy.info());
    const int64_t bytes = plan(hardware).bytes.device;
    EXPECT_EQ(bytes, plan(machine(card(40 * gib, 40 * gib))).bytes.device);

    std::string error;
    try {
        hardware.check_free(busy, bytes, {});
    } catch (const std::runtime_error& refusal) {
        error = refusal.what();
    }
    ASSERT_THAT(error, HasSubstr("other programs hold the GPU's memory"));
    options.plan.memory = std::stod(error.substr(error.find("--memory ") + 9));
    EXPECT_GT(options.plan.memory, 11);
    EXPECT_NO_THROW(hardware.check_free(busy, plan(machine(busy.info())).bytes.device, {}));
}

TEST_F(Planning, CountsTheHostsMemoryAndWhatSavingTakes) {
    const DeviceInfo small = card(12 * gib, 12 * gib);
    EXPECT_THAT([&] { plan(machine(small, 16 * gib)); },
                ThrowsMessage<std::runtime_error>(HasSubstr("of host memory and has room for 16.00 GiB")));
    options.out = "run";
    EXPECT_EQ(plan(machine(small, 128 * gib)).saving, Saving::from_copy);
    EXPECT_EQ(plan(machine(small, 32 * gib)).saving, Saving::in_place);

    const Hardware little_host = machine(card(100 * gib, 100 * gib), 16 * gib);
    EXPECT_THAT([&] { plan(little_host); },
                ThrowsMessage<std::runtime_error>(HasSubstr("--checkpoint-every 0")));
    options.checkpoint_every = 0;
    EXPECT_FALSE(plan(little_host).offload);
}

TEST_F(Planning, SaysWhichCardsHaveFp8) {
    DeviceInfo ampere = card(24 * gib, 24 * gib);
    ampere.has_fp8 = false;
    options.precision = "fp8";
    EXPECT_THAT([&] { machine(ampere); },
                ThrowsMessage<std::runtime_error>(HasSubstr("Ada, Hopper or later")));
}

}  // namespace
