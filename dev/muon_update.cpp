// Times Muon's update of a model's matrices on the GPU, whole and op by op.
// Usage: build/muon_update [PRESET]
#include <iostream>
#include <map>

#include "dev/forwarding_backend.h"
#include "gpt/model/model_files.h"
#include "gpt/train/muon.h"

namespace {

constexpr int repeats = 50;

template <class Work>
double milliseconds(Backend& backend, Work work) {
    work();
    const Event start = backend.record();
    for (int repeat = 0; repeat < repeats; ++repeat) work();
    return 1000 * backend.seconds_between(start, backend.record()) / repeats;
}

// Repeats each op on its own.
class Itemizer : public ForwardingBackend {
public:
    using ForwardingBackend::ForwardingBackend;
    std::map<std::string, double> totals;

    void run(const Op& op, Stream stream) override {
        std::string name = std::holds_alternative<Momentum>(op) ? "momentum" : "descend";
        if (const auto* product = std::get_if<StackedMatmul>(&op)) {
            const Tensor a = product->a.values, out = product->out;
            name = concat(product->count, " matmuls ", out.rows / product->count, "x", out.cols, "x",
                          product->a.transposed ? a.rows / product->count : a.cols,
                          product->a.transposed ? " T" : " N", product->b.transposed ? "T" : "N",
                          product->addend ? " + addend" : "");
        }
        totals[name] += milliseconds(inner_, [&] { inner_.run(op, stream); });
    }
};

}  // namespace

int main(int argc, char** argv) try {
    const ParameterTable table(open_model(argc > 1 ? argv[1] : "qwen3-160m").config);
    const auto backend = open_cuda();
    Arena arena(*backend, 14 * table.size() + (int64_t(2) << 30));
    const Tensor gradients = arena.take(Type::f32, 1, table.size()),
                 master = arena.take(Type::f32, 1, table.size());
    const Tensor mean = arena.take(Type::f32, 1, table.size()),
                 weights = arena.take(Type::bf16, 1, table.size());
    const Tensor squared_norm = arena.take(Type::f32, 1, 1);
    upload_values(*backend, random_values(table, 0), gradients);
    for (const Tensor& values : {master, mean, squared_norm}) backend->run(Zero{values});

    std::vector<MuonMatrix> matrices;
    for (const Parameter& parameter : table.parameters)
        for (int64_t first = parameter.offset;
             const Parameter::Projection& projection : parameter.projections) {
            const int64_t size = projection.rows * projection.cols;
            const auto part = [&](Tensor flat) {
                return flat.col_range(first, size).reshaped(projection.rows, projection.cols);
            };
            matrices.push_back({part(gradients), part(master), part(mean), part(weights)});
            first += size;
        }

    const MuonUpdate update{0.02f, 0.95f, 0, squared_norm, 1};
    std::cout << milliseconds(*backend, [&] { update.apply(*backend, arena, matrices); }) << " ms for "
              << matrices.size() << " matrices, with " << ((arena.peak() - arena.used()) >> 20)
              << " MiB of scratch\n";
    Itemizer itemizer(*backend);
    update.apply(itemizer, arena, matrices);
    for (const auto& [name, total] : itemizer.totals) std::cout << "  " << total << " ms: " << name << '\n';
    return 0;
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
