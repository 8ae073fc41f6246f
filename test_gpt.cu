// Whole models against transformers under PyTorch: the loss, every gradient and ten steps of AdamW, for each
// family, back end and recompute mode. `make test` has dev/reference.py write PyTorch's results first.
//
// Errors are relative, tensor by tensor. FP32 must agree to 1e-4. BF16 may be twice as far from FP32 as
// PyTorch's own BF16 autocast is.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "dev/tests/model_rig.h"
#include "gpt/files.h"
#include "gpt/model/model_files.h"

namespace {

using Errors = std::map<std::string, double>;

// PyTorch's results for one family.
struct Reference {
    fs::path folder;
    nlohmann::json data = read_json(folder / "reference.json");
    ModelSource model = open_model(folder / "model");
    ParameterTable table{model.config};

    explicit Reference(const std::string& family)
        : folder(fs::read_symlink("/proc/self/exe").parent_path() / "build/reference" / family) {}

    std::vector<float> flat(const char* name) const {
        return all_values(table, open_model(folder / name).weights);
    }
    Batch batch(size_t step) const {
        return make_batch(data["inputs"][step], data["targets"][step], data["length"]);
    }

    // By Hugging Face's tensors, so that an error in the keys cannot hide behind the queries.
    void compare(const char* what, std::span<const float> found, std::span<const float> expected,
                 Errors& errors) const {
        for (const Parameter& parameter : table.parameters) {
            int64_t first = parameter.offset;
            for (const Parameter::Part& part : parameter.parts) {
                errors[what + part.name] =
                    relative_error(found.subspan(first, part.size), expected.subspan(first, part.size));
                first += part.size;
            }
        }
    }

    // Each error as a share of what is allowed.
    Errors shares(Errors errors, Type type) const {
        for (auto& [name, error] : errors)
            error /= type == Type::f32 ? 1e-4 : 2 * data["autocast_errors"].at(name).get<double>();
        return errors;
    }
};

// Trains as the reference did, and returns how far from it each result is.
Errors errors_of_training(const Reference& reference, Rig& rig) {
    const nlohmann::json& recipe = reference.data["recipe"];
    const AdamWSettings settings{recipe["lr"], recipe["beta1"], recipe["beta2"], recipe["epsilon"],
                                 recipe["weight_decay"]};
    Errors errors;
    errors["token losses"] = relative_error(rig.model.token_losses(reference.batch(0)),
                                            reference.data["token_losses"].get<std::vector<float>>());

    std::vector<float> losses;
    for (size_t step = 0; step < reference.data["inputs"].size(); ++step) {
        losses.push_back(rig.mean_loss_and_gradients({reference.batch(step)}));
        if (step == 0)
            reference.compare("gradient of ", rig.read(rig.gradients), reference.flat("gradients"), errors);
        rig.update(settings, recipe["clip"]);
    }
    errors["step losses"] = relative_error(losses, reference.data["step_losses"].get<std::vector<float>>());

    // The weights hardly move, so it is their movement that is compared.
    const auto update = [start = reference.flat("model")](std::vector<float> trained) {
        std::ranges::transform(trained, start, trained.begin(), std::minus());
        return trained;
    };
    reference.compare("update of ", update(rig.read(rig.master)), update(reference.flat("trained")), errors);
    return errors;
}

class WholeModel : public testing::TestWithParam<std::tuple<Platform, std::string>> {
protected:
    void SetUp() override {
        if (!platform.present()) GTEST_SKIP() << "no GPU";
    }

    // With tiles that leave a ragged last one.
    Errors shares(Backend& backend, Recompute recompute) const {
        const Reference reference(std::get<1>(GetParam()));
        Rig rig(backend, platform.type, reference.model.config, reference.model.weights,
                {recompute, 100, 256});
        return reference.shares(errors_of_training(reference, rig), platform.type);
    }

    const Platform platform = std::get<0>(GetParam());
};

TEST_P(WholeModel, MatchesPyTorch) {
    const auto backend = platform.open();
    for (const auto& [mode, recompute] :
         {std::pair{"none", Recompute::none}, {"mlp", Recompute::mlp}, {"block", Recompute::block}}) {
        const Errors found = shares(*backend, recompute);
        for (const auto& [name, share] : found) EXPECT_LE(share, 1) << name << " with --recompute " << mode;
        const auto& [name, share] = *std::ranges::max_element(found, {}, &Errors::value_type::second);
        std::printf("%-5s at worst %.2f of the tolerance, in the %s\n", mode, share, name.c_str());
    }
}

// Each bug is planted in the ops on their way to a real back end. Those for FP32 are far subtler.
TEST_P(WholeModel, CatchesPlantedBugs) {
    const bool fp32 = platform.type == Type::f32;
    const auto wrong_loss = [&](Op& op) {
        if (auto* norm = std::get_if<Norm>(&op)) norm->epsilon += fp32 ? 1e-4f : 1e-2f;
    };
    const auto wrong_gradient = [&](Op& op) {
        if (auto* head = std::get_if<LogitsLoss>(&op)) head->scale *= fp32 ? 1.0002f : 1.05f;
    };
    const auto wrong_update = [&](Op& op) {
        if (auto* adamw = std::get_if<AdamW>(&op)) adamw->settings.beta1 -= fp32 ? 0.02f : 0.1f;
    };
    const auto backend = platform.open();
    const auto caught_by = [&](const char* check, const std::function<void(Op&)>& bug) {
        TappedBackend faulty(*backend, bug);
        return std::ranges::any_of(shares(faulty, Recompute::mlp), [&](const auto& entry) {
            return entry.first.starts_with(check) && entry.second > 1;
        });
    };
    EXPECT_TRUE(caught_by("token losses", wrong_loss));
    EXPECT_TRUE(caught_by("step losses", wrong_update));
    EXPECT_TRUE(caught_by("gradient", wrong_gradient));
    EXPECT_TRUE(caught_by("update", wrong_update));
}

INSTANTIATE_TEST_SUITE_P(, WholeModel,
                         testing::Combine(testing::ValuesIn(all_platforms),
                                          testing::Values("gpt2", "llama", "qwen2", "qwen3")),
                         [](const auto& info) {
                             return concat(std::get<0>(info.param), "_", std::get<1>(info.param));
                         });

}  // namespace
