// Times layers and whole passes on the GPU, with random inputs.
//
//   bench [--ops] [--portable] [--queued] CASE...
//
//   --ops                                     adds each op's time and its floor
//   --queued                                  launches kernels one by one, with no graphs
//
//   head ROWS WIDTH VOCAB TILE
//   mlp ROWS WIDTH TILE
//   attention SEQUENCES HEADS LENGTH HEAD_SIZE
//   pass PRESET BATCH LENGTH none|mlp|block   one micro-batch, forward and backward
//   bf16|fp8                                  the precision of the cases that follow
//   seconds SECONDS                           how long to time each of them: 0.5 by default
//
// A TILE of 0 is the default. Memory is all that a layer takes beyond its inputs and weights.
#include <deque>
#include <format>
#include <functional>
#include <random>

#include "dev/bench/profiler.h"
#include "gpt/model/idle_backend.h"
#include "gpt/model/model.h"
#include "gpt/train/replay.h"

namespace {

class Bench : StageOwner {
public:
    Bench(CudaPath path, bool queued, bool shows_ops)
        : card_(open_cuda(0, path)), gpu_(queued ? *card_ : replaying_), shows_ops_(shows_ops) {
        std::normal_distribution<float> normal;
        std::vector<float> values(noise_size);
        for (float& value : values) value = normal(random_);
        noise_ = upload(values);
    }

    bool fp8 = false;
    double duration = 0.5;

    void head(int64_t rows, int64_t width, int64_t vocab, int64_t tile) {
        const Arena::Scope scope(arena_);
        const Scales scales = scales_for(find_preset("tiny").value());
        const Device device = Device{gpu_, arena_}.with(scales.head());
        const Tensor weight = normal(round_up(vocab, 128), width, 0.02f), x = normal(rows, width);
        Head head{device.take(x, width, Role::input),
                  weight,
                  vocab,
                  {},
                  upload(tokens(rows, vocab)),
                  arena_.take(Type::f32, 1, rows),
                  tile ? tile : default_head_tile(gpu_.info(), weight.rows, 0, wide_type())};
        const auto fill_input = [&] { device.run(CopyRows{x, head.x}); };
        const std::string name = concat("head ", rows, "x", width, "x", weight.rows);
        if (!fp8)
            report(name + " without gradients", scales, fill_input, [&](Device on) { head_loss(on, head); });
        report(name, scales, fill_input, [&](Device on) {
            head.dx = on.take(x, width);
            on.run(Zero{head.dweight = on.arena.take(Type::f32, weight.rows, width)});
            head_loss(on.with(scales.head()), head);
        });
    }

    // With its norm and its residual connection.
    void mlp(int64_t rows, int64_t width, int64_t tile) {
        const Arena::Scope scope(arena_);
        const auto module = [&](int64_t outputs, int64_t inputs) {
            return Module{normal(outputs, inputs, 1 / std::sqrt(float(inputs))), normal(1, outputs, 0.02f)};
        };
        const Mlp mlp{{NormKind::layer, 1e-5f},
                      Activation::gelu,
                      {normal(1, width), normal(1, width, 0.02f)},
                      module(4 * width, width),
                      module(width, 4 * width),
                      tile ? tile : default_mlp_tile(gpu_.info(), 4 * width, wide_type())};
        const Tensor x = normal(rows, width), dx = normal(rows, width);

        // In FP8 the norm of the layer above rounds the output's gradient, and this one's rounds the input's.
        const Scales scales = scales_for(find_preset("tiny").value());
        const Device own = Device{gpu_, arena_}.with(scales.mlp(1)), below = own.with(scales.mlp(0));
        const ResidualGradient residual{dx, own.take_fp8(dx, width, Role::dout, Twinned::yes),
                                        below.take_fp8(dx, width, Role::dout, Twinned::yes)};
        const Tensor dout = normal(rows, width);
        const auto fill_input = [&] {
            own.run(Zero{dx});
            const Module unused{arena_.take(Type::f32, 1, width), arena_.take(Type::f32, 1, width)};
            own.run(mlp.normalizer.backward(mlp.norm, x, dout, dx, unused, {}, residual.dout_fp8));
        };
        report(concat("mlp ", rows, "x", width), scales, fill_input, [&](Device on) {
            const Device device = on.with(own.scalings);
            const auto like = [&](Tensor weight) {
                return device.arena.take(Type::f32, weight.rows, weight.cols);
            };
            const MlpGradients gradients{{like(mlp.norm.weight), like(mlp.norm.bias)},
                                         {like(mlp.up.weight), like(mlp.up.bias)},
                                         like(mlp.down.weight),
                                         like(mlp.down.bias)};
            mlp_forward(device, mlp, x, device.take(x, width));
            mlp_backward(device, mlp, x, residual, gradients);
        });
    }

    void attention(int64_t sequences, int64_t heads, int64_t length, int64_t head_size) {
        const Arena::Scope scope(arena_);
        const auto matrix = [&] { return normal(sequences * length, heads * head_size); };
        const auto statistics = [&, shape = attention_statistics(sequences, heads, length)] {
            return arena_.take(Type::f32, shape.rows, shape.cols);
        };
        const Attention forward{matrix(), matrix(), matrix(), length, head_size, {}, matrix(), statistics()};
        const AttentionBackward backward{forward, matrix(), matrix(), matrix(), matrix(), statistics()};
        const std::string name = concat("attention ", sequences, "x", heads, "x", length, "x", head_size);
        report(name + " forward", {}, [] {}, [&](Device device) { device.run(forward); });
        report(name + " backward", {}, [] {}, [&](Device device) { device.run(backward); });
    }

    void pass(const std::string& preset, int64_t rows, int64_t length, const std::string& recompute) {
        const Arena::Scope scope(arena_);
        Config config = find_preset(preset).value();
        config.context = std::max(config.context, length);
        const ParameterTable table(config);
        const Tensor weights = arena_.take(Type::bf16, 1, table.size());
        gpu_.run(Zero{weights});
        for (const Parameter& parameter : table.parameters) {  // the host would take seconds to draw them
            const Arena::Scope scratch(arena_);
            const Tensor values = weights.col_range(parameter.offset, parameter.size());
            gpu_.run(CopyRows{parameter.init_mean == 0
                                  ? normal(1, values.cols, 0.02f)
                                  : upload(std::vector(values.cols, parameter.init_mean)),
                              values});
        }
        stages_ = table.stages;
        gpu_.run(Zero{gradients_ = arena_.take(Type::f32, 1, table.size())});

        const auto batch_of = [&](int64_t count) {
            Batch batch{count, length, tokens(count * length, config.vocab),
                        tokens(count * length, config.vocab)};
            for (int64_t i = 0; i < count * length; ++i) batch.positions.push_back(int32_t(i % length));
            return batch;
        };
        const Batch one_row = batch_of(1), batch = batch_of(rows);
        const std::map<std::string, Recompute> modes{
            {"none", Recompute::none}, {"mlp", Recompute::mlp}, {"block", Recompute::block}};
        const Tensor loss_sum = arena_.take(Type::f32, 1, 1);
        Model model(profiler_, arena_, config, weights, length, {modes.at(recompute)});
        const Scales scales = scales_for(config);
        const auto train = [&](const Batch& on, RoundedWeights* rounded) {
            model.train(on, 1 / float(rows * length), loss_sum, *this, scales, rounded);
        };
        calibrate(scales, [&] { train(one_row, nullptr); });
        RoundedWeights rounded = model.take_rounded_weights(scales);
        train(one_row, &rounded);  // only a step's first pass rounds them
        time(concat("pass ", preset, " ", rows, "x", length, " ", recompute, fp8 ? " fp8" : ""), "",
             [&] { train(batch, &rounded); });
    }

private:
    Type wide_type() const { return fp8 ? Type::e4m3 : Type::bf16; }
    Scales scales_for(const Config& config) { return fp8 ? Scales({gpu_, arena_}, config) : Scales(); }

    // Operands that round to zero would draw less power, and so run faster than real ones.
    void calibrate(const Scales& scales, const std::function<void()>& work) {
        for (int round = 0; round < (scales ? 4 : 1); ++round) {
            const Arena::Scope scope(arena_);
            work();
            if (scales) gpu_.run(scales.rescale(upload(std::vector{0.0f})));
        }
    }

    void report(const std::string& name, const Scales& scales, const std::function<void()>& fill_input,
                const std::function<void(Device)>& layer) {
        IdleBackend idle(gpu_.info());
        Arena counter;
        layer({idle, counter});
        calibrate(scales, [&] { fill_input(), layer({gpu_, arena_}); });
        const std::string memory = std::format("{:.3f} GiB", double(counter.peak()) / (1 << 30));
        time(name + (scales ? " fp8" : ""), memory, [&] {
            const Arena::Scope scope(arena_);
            layer({profiler_, arena_});
        });
    }

    // The median of runs back to back, for long enough that the card's clock settles under its power limit.
    void time(const std::string& name, const std::string& memory, const std::function<void()>& work) {
        const auto median_of = [&](int repeats) {
            std::vector<Event> marks{gpu_.record()};
            for (int i = 0; i < repeats; ++i) work(), marks.push_back(gpu_.record());
            std::vector<double> seconds(repeats);
            for (int i = 0; i < repeats; ++i) seconds[i] = gpu_.seconds_between(marks[i], marks[i + 1]);
            std::ranges::sort(seconds);
            return seconds[(repeats - 1) / 2];
        };
        for (int i = 0; i < ReplayingBackend::sightings_to_capture; ++i) work(), gpu_.record();
        const int repeats = std::max(1, int(duration / median_of(1)));
        profiler_.take_floor();
        const double seconds = median_of(repeats), floor = profiler_.take_floor() / repeats;
        std::println("{:50} {:8.3f} ms, floor {:7.3f}  {}", name, 1e3 * seconds, 1e3 * floor, memory);
        if (shows_ops_) {
            work();  // keeps the queue full when timing starts
            profiler_.start();
            median_of(repeats);
            profiler_.print(repeats);
        }
        std::fflush(stdout);
    }

    template <class Element>
    Tensor upload(std::vector<Element> values) {
        const Tensor on_device = arena_.take(type_of<Element>, 1, int64_t(values.size()));
        gpu_.copy(on_device, {values.data(), type_of<Element>, 1, on_device.cols});
        gpu_.finish_all();
        return on_device;
    }

    // Runs of the same noise, each from another offset.
    Tensor normal(int64_t rows, int64_t cols, float deviation = 1) {
        const Tensor flat = arena_.take(Type::bf16, 1, rows * cols), scale = upload(std::vector{deviation});
        for (int64_t first = 0; first < flat.cols; first += noise_size / 2) {
            const int64_t count = std::min(noise_size / 2, flat.cols - first),
                          offset = int64_t(random_() % (noise_size / 16)) * 8;
            gpu_.run(CopyRows{.from = noise_.col_range(offset, count),
                              .to = flat.col_range(first, count),
                              .scales = scale});
        }
        return flat.reshaped(rows, cols);
    }

    std::vector<int32_t> tokens(int64_t count, int64_t vocab) {
        std::vector<int32_t> ids(count);
        for (int32_t& id : ids) id = int32_t(random_() % vocab);
        return ids;
    }

    void await_weights(int) override {}
    Tensor open_gradients(int stage) override {
        return gradients_.col_range(stages_[stage].begin, stages_[stage].size());
    }
    void finish_gradients(int) override {}

    static constexpr int64_t noise_size = 1 << 21;
    static constexpr int64_t spare_bytes = 512 << 20;  // for the kernels' code and the graphs
    std::unique_ptr<Backend> card_;
    ReplayingBackend replaying_{*card_};
    Backend& gpu_;
    Profiler profiler_{gpu_};
    Arena arena_{gpu_, gpu_.info().free_bytes - spare_bytes};
    bool shows_ops_;
    std::mt19937 random_;
    Tensor noise_, gradients_;
    std::vector<Stage> stages_;
};

}  // namespace

int main(int argc, char** argv) try {
    std::deque<std::string> words(argv + 1, argv + argc);
    const bool shows_ops = std::erase(words, "--ops"), portable = std::erase(words, "--portable"),
               queued = std::erase(words, "--queued");
    const auto word = [&] {
        require(!words.empty(), "a case is missing or cut short; the top of dev/bench/layers.cpp lists them");
        std::string first = words.front();
        words.pop_front();
        return first;
    };
    const auto number = [&] { return int64_t(std::stoll(word())); };

    Bench bench(portable ? CudaPath::portable : CudaPath::fastest, queued, shows_ops);
    do {  // braces, unlike parentheses, take their arguments in order
        const std::string kind = word();
        if (kind == "bf16" || kind == "fp8") {
            bench.fp8 = kind == "fp8";
        } else if (kind == "seconds") {
            bench.duration = std::stod(word());
        } else if (kind == "head") {
            std::apply(&Bench::head, std::tuple{&bench, number(), number(), number(), number()});
        } else if (kind == "mlp") {
            std::apply(&Bench::mlp, std::tuple{&bench, number(), number(), number()});
        } else if (kind == "attention") {
            std::apply(&Bench::attention, std::tuple{&bench, number(), number(), number(), number()});
        } else if (kind == "pass") {
            std::apply(&Bench::pass, std::tuple{&bench, word(), number(), number(), word()});
        } else {
            fail("unknown case ", kind, "; the top of dev/bench/layers.cpp lists them");
        }
    } while (!words.empty());
} catch (const std::exception& error) {
    std::println(stderr, "bench: {}", error.what());
    return 1;
}
