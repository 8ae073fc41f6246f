// Runs the table of op cases on every back end: the CPU against the formulas, and the GPU against the CPU.
#include <gmock/gmock.h>

#include <map>

#include "dev/tests/op_trial.h"

namespace {

struct Run {
    std::string backend;
    OpCase op_case;
};

void PrintTo(const Run& run, std::ostream* out) { *out << run.backend; }

std::vector<Run> all_runs() {
    std::vector<Run> runs;
    for (const std::string backend : {"cpu", "cuda"}) {
        for (const OpCase& op_case : op_cases()) {
            if (backend != "cpu" || !op_case.name.contains("large")) runs.push_back({backend, op_case});
        }
    }
    return runs;
}

// Says all that is wrong with a case when `run` runs its ops on `backend`. The reference has run.
std::string faults(const OpCase& op_case, const Trial& reference, Backend& backend,
                   const Trial::Runner& run = {}) {
    Trial first(backend, reference.type, run), second(backend, reference.type, run);
    for (Trial* trial : {&first, &second}) op_case.body(*trial);
    return first.errors_against(reference) + first.stray_writes() + second.bits_changed_since(first);
}

// The cases share each back end, as the ops of a run do, so state that one leaves behind fails the next.
class Table : public testing::TestWithParam<Run> {
protected:
    static Backend& open(const std::string& name) {
        std::unique_ptr<Backend>& backend = backends_[name];
        if (!backend) {
            backend = name == "cpu" ? open_cpu()
                                    : open_cuda(0, name == "cuda" ? CudaPath::fastest : CudaPath::portable);
        }
        return *backend;
    }
    static void TearDownTestSuite() { backends_.clear(); }

private:
    static inline std::map<std::string, std::unique_ptr<Backend>> backends_;
};

// A GPU runs both of its paths against one reference, which is much of a large case's time.
TEST_P(Table, Matches) {
    const auto& [backend, op_case] = GetParam();
    const bool on_cpu = backend == "cpu";
    if (!on_cpu && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
    for (const Type type : on_cpu ? std::vector{Type::f32, Type::bf16} : std::vector{Type::bf16}) {
        Trial reference(open("cpu"), type, on_cpu ? run_formula : Trial::Runner());
        op_case.body(reference);
        for (const char* path : on_cpu ? std::vector{"cpu"} : std::vector{"cuda", "cuda_portable"}) {
            const std::string report = faults(op_case, reference, open(path));
            if (report.empty()) continue;
            ADD_FAILURE() << path << (type == Type::f32 ? ", in FP32:\n" : ", in BF16:\n") << report;
        }
    }
}

INSTANTIATE_TEST_SUITE_P(Ops, Table, testing::ValuesIn(all_runs()),
                         [](const auto& info) { return info.param.backend + "_" + info.param.op_case.name; });

// Runs a case on the CPU with each op of one kind spoiled, and expects the harness to say each of
// `complaints`.
template <class Typed>
void expect_caught(const std::string& name, Type type, const std::vector<std::string>& complaints,
                   const std::function<void(Typed&)>& spoil) {
    const std::vector<OpCase> cases = op_cases();
    const auto op_case =
        std::find_if(cases.begin(), cases.end(), [&](const OpCase& c) { return c.name == name; });
    ASSERT_NE(op_case, cases.end()) << name;
    const auto cpu = open_cpu();
    Trial reference(*cpu, type);
    op_case->body(reference);
    const std::string report = faults(*op_case, reference, *cpu, [&](Op op) {
        if (auto* typed = std::get_if<Typed>(&op)) spoil(*typed);
        cpu->run(op);
    });
    for (const std::string& complaint : complaints) {
        EXPECT_TRUE(report.contains(complaint)) << name << " missed " << complaint << ":\n" << report;
    }
}

constexpr Type f32 = Type::f32, bf16 = Type::bf16;

void drop_last_term(Matmul& op) {
    const auto shorten = [](Tensor& matrix, bool by_rows) { --(by_rows ? matrix.rows : matrix.cols); };
    shorten(op.a.values, op.a.transposed);
    shorten(op.b.values, !op.b.transposed);
}

// Every code survives a round trip, and what lies between two goes to the nearer, or at a tie to the even
// one.
template <class Fp8>
void expect_nearest_even(int last_code, float smallest) {
    const auto value = [](int code) { return float(std::bit_cast<Fp8>(uint8_t(code))); };
    EXPECT_EQ(value(1), smallest);
    EXPECT_EQ(value(last_code), Fp8::most);
    for (int code = 0; code < last_code; ++code) {
        const float middle = (value(code) + value(code + 1)) / 2;
        EXPECT_EQ(Fp8(-value(code)).bits, code | 0x80);
        EXPECT_EQ(Fp8(std::nextafter(middle, 0.0f)).bits, code);
        EXPECT_EQ(Fp8(middle).bits, code + code % 2);
        EXPECT_EQ(Fp8(std::nextafter(middle, INFINITY)).bits, code + 1);
    }
    EXPECT_EQ(Fp8(INFINITY).bits, last_code);
    EXPECT_TRUE(std::isnan(float(Fp8(NAN))));
}

TEST(Fp8, RoundsToNearestEvenAndSaturates) {
    expect_nearest_even<E4M3>(0x7e, 0x1p-9f);
    expect_nearest_even<E5M2>(0x7b, 0x1p-16f);
}

TEST(Fp8, TheCpuRefusesWhatNoGpuKernelTakes) {
    const auto expect_refused = [](const std::string& name, const std::function<void(Matmul&)>& spoil) {
        EXPECT_THAT([&] { expect_caught<Matmul>("matmul_fp8_" + name + "_333x208x80", bf16, {}, spoil); },
                    testing::ThrowsMessage<std::exception>(testing::HasSubstr("FP8")));
    };
    expect_refused("store_backward", [](Matmul& op) { op.b.values.twin_data = nullptr; });
    expect_refused("store_backward", [](Matmul& op) { op.b.values.twin_stride -= 8; });
    expect_refused("store_plain", [](Matmul& op) { op.a.values.type = Type::e5m2; });
    expect_refused("accumulate_twin_a", [](Matmul& op) { op.a.values.twin_data = nullptr; });
}

TEST(PlantedBug, OneTermMissingFromEachDotProduct) {
    expect_caught<Matmul>("matmul_store_rows_8", bf16, {"out ["}, drop_last_term);
    expect_caught<Matmul>("matmul_swiglu_nt", bf16, {"out [", "slopes ["}, drop_last_term);
    expect_caught<Matmul>("matmul_times_slopes_nn", bf16, {"out ["}, drop_last_term);
    expect_caught<Matmul>("matmul_accumulate_tn", bf16, {"out [", "bias_gradient ["}, drop_last_term);
}

TEST(PlantedBug, LossCountsOnePaddingColumnOrIsScaledWrongly) {
    expect_caught<LogitsLoss>("loss_mostly_padding", bf16, {"losses [", "elsewhere ["},
                              [](auto& op) { ++op.vocab; });
    expect_caught<LogitsLoss>("loss_target_nearly_certain", bf16, {"targets [", "elsewhere ["},
                              [](auto& op) { op.scale *= 1.01f; });
}

TEST(PlantedBug, AFewQueriesSeeIntoTheLastDocument) {
    for (const char* name : {"attention_head64_documents", "attention_head64_sharp_documents"}) {
        expect_caught<Attention>(name, bf16, {"out [", "dq [", "dk [", "dv ["}, [](Attention& op) {
            for (int row = 40; row < 48; ++row) op.documents.as<int32_t>()[2 * row] = 0;
        });
    }
}

TEST(PlantedBug, EpsilonIsSlightlyWrong) {
    expect_caught<Norm>("norm_layer_768", bf16, {"out ["}, [](auto& op) { op.epsilon *= 1.2f; });
    expect_caught<Norm>("norm_layer_768", f32, {"out ["}, [](auto& op) { op.epsilon *= 1.005f; });
    expect_caught<NormBackward>("norm_layer_768", bf16, {"dx [", "dgain [", "dx_sums ["},
                                [](auto& op) { op.epsilon *= 1.3f; });
    expect_caught<RotaryBackward>("rotary_gains_head64", bf16, {"dx [", "dquery_gain [", "dkey_gain ["},
                                  [](auto& op) { op.forward.epsilon *= 1.2f; });
    expect_caught<AdamW>("adamw_clipped", bf16, {"master ["}, [](auto& op) { op.settings.epsilon *= 2; });
}

TEST(PlantedBug, LastRowIsLeftOut) {
    expect_caught<EmbedBackward>("embed_skewed", bf16, {"dtable ["}, [](auto& op) { --op.dout.rows; });
    expect_caught<Norm>("norm_rms_72", bf16, {"(76, 0): got"}, [](auto& op) { --op.x.rows, --op.out.rows; });
}

TEST(PlantedBug, WritesOneElementTooMany) {
    expect_caught<Norm>("norm_one_row", bf16, {"stray write at (1, 0)"},
                        [](auto& op) { op.x.rows = op.out.rows = 2; });
}

TEST(PlantedBug, Fp8TwinOrScalingIsForgotten) {
    expect_caught<Norm>("norm_fp8_layer_80", bf16, {"out's twin differs"},
                        [](auto& op) { op.out.twin_data = nullptr; });
    expect_caught<NormBackward>("norm_fp8_layer_80", bf16, {"dx_fp8 [", "dx_fp8's largest ["},
                                [](auto& op) { op.dx_fp8.scaling = nullptr; });
}

TEST(PlantedBug, Fp8ResultIsSlightlyWrong) {
    expect_caught<Norm>("norm_fp8_layer_768", bf16, {"out ["}, [](auto& op) { op.epsilon *= 1.3f; });
    expect_caught<Matmul>("matmul_fp8_accumulate_bias_333x208x80", bf16, {"out [", "bias_gradient ["},
                          drop_last_term);
}

TEST(PlantedBug, LastBitsDifferBetweenRuns) {
    expect_caught<Norm>("norm_layer_768", f32, {"out changed between two runs"},
                        [calls = 0](auto& op) mutable { op.epsilon += 1e-6f * float(calls++); });
}

}  // namespace
