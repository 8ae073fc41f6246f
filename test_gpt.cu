// Whole models against transformers under PyTorch: the loss, every gradient and ten steps of AdamW, for each
// family, back end and recompute mode. `make test` has dev/reference.py write PyTorch's results first.
//
// Errors are relative, tensor by tensor. FP32 must agree to 1e-4. BF16 may be twice as far from FP32 as
// PyTorch's own BF16 autocast is, and FP8 twice as far as autocast with its matmuls' operands rounded to FP8.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <print>

#include "dev/tests/model_rig.h"
#include "gpt/files.h"
#include "gpt/model/model_files.h"
#include "gpt/model/safetensors.h"

namespace {

using Errors = std::map<std::string, double>;
using Tensors = std::map<std::string, std::vector<float>>;

// PyTorch's results for one family.
struct Reference {
    fs::path folder;
    nlohmann::json data = read_json(folder / "reference.json");
    ModelSource model = open_model(folder / "model");
    ParameterTable table{model.config};

    explicit Reference(const std::string& family)
        : folder(fs::read_symlink("/proc/self/exe").parent_path() / "build/reference" / family) {}

    Batch batch(size_t step) const {
        return make_batch(data["inputs"][step], data["targets"][step], data["length"]);
    }

    // Cuts the flat range into Hugging Face's tensors, so that an error in the keys cannot hide behind the
    // queries, and appends each to its list.
    void append(Tensors& tensors, const char* prefix, const std::vector<float>& flat,
                bool only_vectors = false) const {
        for (const Parameter& parameter : table.parameters) {
            auto first = flat.begin() + parameter.offset;
            for (const Parameter::Part& part : parameter.parts) {
                if (!only_vectors || part.shape.size() == 1)
                    std::copy_n(first, part.size, std::back_inserter(tensors[prefix + part.name]));
                first += part.size;
            }
        }
    }

    // The weights hardly move, so it is their movement that is compared.
    void append_update(Tensors& tensors, std::vector<float> trained) const {
        std::ranges::transform(trained, all_values(table, model.weights), trained.begin(), std::minus());
        append(tensors, "update of ", trained);
    }

    Tensors results() const {
        Tensors tensors = {{"token losses", data["token_losses"]}, {"step losses", data["step_losses"]}};
        const MappedFile gradients(folder / "gradients.safetensors");
        for (const auto& [name, stored] : parse_safetensors(gradients.bytes(), "the reference")) {
            tensors[name].resize(stored.shape[0]);
            stored.read(0, tensors[name]);
        }
        append_update(tensors, all_values(table, open_model(folder / "trained").weights));
        return tensors;
    }

    // Each error as a share of what is allowed.
    Errors shares(const Tensors& found, const Platform& platform) const {
        const nlohmann::json& pytorch_errors = data["errors"][platform.fp8 ? "fp8" : "bf16"];
        Errors shares;
        for (const auto& [name, expected] : results()) {
            const double allowed = platform.type == Type::f32 ? 1e-4 : 2 * pytorch_errors[name].get<double>();
            shares[name] = relative_error(found.at(name), expected) / allowed;
        }
        return shares;
    }
};

// Does all that dev/reference.py did.
Tensors our_results(const Reference& reference, Rig& rig) {
    const size_t steps = reference.data["inputs"].size();
    Tensors results = {{"token losses", rig.token_losses(reference.batch(0))}};
    for (size_t step = 0; step < steps; ++step) {
        rig.mean_loss_and_gradients({reference.batch(step)});
        reference.append(results, "gradient of ", rig.read(rig.gradients), /*only_vectors=*/step > 0);
    }

    const nlohmann::json& recipe = reference.data["recipe"];
    for (size_t step = 0; step < steps; ++step) {
        results["step losses"].push_back(rig.mean_loss_and_gradients({reference.batch(step)}));
        rig.update(
            {recipe["lr"], recipe["beta1"], recipe["beta2"], recipe["epsilon"], recipe["weight_decay"]},
            recipe["clip"]);
    }
    reference.append_update(results, rig.read(rig.master));
    return results;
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
        if (platform.fp8) rig.use_fp8();
        return reference.shares(our_results(reference, rig), platform);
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
        std::println("{:5} at worst {:.2f} of the tolerance, in the {}", mode, share, name);
    }
}

// Each bug is planted in the ops on their way to a real back end. The finer the type, the subtler the bug.
TEST_P(WholeModel, CatchesPlantedBugs) {
    const auto by_type = [&](float fp32, float bf16, float fp8) {
        return platform.fp8 ? fp8 : platform.type == Type::f32 ? fp32 : bf16;
    };
    const auto wrong_loss = [&](Op& op) {
        if (auto* norm = std::get_if<Norm>(&op)) norm->epsilon += by_type(1e-4f, 1e-2f, 5e-2f);
    };
    const auto wrong_gradient = [&](Op& op) {
        if (auto* head = std::get_if<LogitsLoss>(&op)) head->scale *= by_type(1.0002f, 1.05f, 1.25f);
    };
    const auto wrong_update = [&](Op& op) {
        if (auto* adamw = std::get_if<AdamW>(&op)) adamw->settings.beta1 -= by_type(0.02f, 0.1f, 0.5f);
    };
    const auto backend = platform.open();
    const auto expect_caught = [&](const std::function<void(Op&)>& bug,
                                   std::initializer_list<const char*> checks) {
        TappedBackend faulty(*backend, bug);
        const Errors found = shares(faulty, Recompute::mlp);
        for (const char* check : checks) {
            const auto fails = [&](const auto& entry) {
                return entry.first.starts_with(check) && entry.second > 1;
            };
            EXPECT_TRUE(std::ranges::any_of(found, fails)) << check;
        }
    };
    expect_caught(wrong_loss, {"token losses"});
    expect_caught(wrong_gradient, {"gradient"});
    expect_caught(wrong_update, {"step losses", "update"});
}

std::string case_name(const testing::TestParamInfo<WholeModel::ParamType>& info) {
    return concat(std::get<0>(info.param), "_", std::get<1>(info.param));
}

INSTANTIATE_TEST_SUITE_P(, WholeModel,
                         testing::Combine(testing::ValuesIn(all_platforms),
                                          testing::Values("gpt2", "llama", "qwen2", "qwen3")),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Fp8, WholeModel,
                         testing::Combine(testing::ValuesIn(fp8_platforms),
                                          testing::Values("gpt2", "llama", "wider_qwen2", "qwen3")),
                         case_name);

}  // namespace
