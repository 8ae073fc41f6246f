// Shows where a training step's time goes, from events on every stream: that reductions and downloads run
// while backward still does, and how the offloaded update is shared between the host and the bus.
//
// It takes train_gpt's flags, trains for --steps steps, and reports the last:
//     build/overlap --model gpt2-124m --train shard.bin --batch 16 --steps 4 --ranks 2
#include <iostream>
#include <print>

#include "dev/forwarding_backend.h"
#include "gpt/train/cadence.h"
#include "gpt/train/loader.h"
#include "gpt/train/plan_text.h"

namespace {

enum Phase : uint8_t { forward, backward };

// The pieces of one kind of work, as their stream ran them.
struct Track {
    struct Span {
        Event begin, end;
    };
    std::vector<Span> spans;
    int64_t bytes = 0;

    void time(Backend& backend, Stream stream, int64_t size, const std::function<void()>& work) {
        const Event begin = backend.record(stream);
        work();
        spans.push_back({begin, backend.record(stream)});
        bytes += size;
    }
};

struct Timeline {
    Event start, forward_end, backward_end;
    Track reductions, gathers;
    std::array<Track, 2> uploads, downloads;  // by the phase that queued them
    double host_seconds = 0;
};

class WatchedDevice : public ForwardingBackend {
public:
    WatchedDevice(Backend& inner, Timeline& timeline) : ForwardingBackend(inner), timeline_(timeline) {}

    // The head ends a forward pass, and the embedding a backward one. With several passes the last counts.
    void run(const Op& op, Stream stream) override {
        if (std::holds_alternative<Embed>(op)) phase_ = forward;
        if (std::holds_alternative<LogitsLoss>(op) && std::exchange(phase_, backward) == forward)
            timeline_.forward_end = record(stream);
        inner_.run(op, stream);
        if (std::holds_alternative<EmbedBackward>(op)) timeline_.backward_end = record(stream);
    }

    void copy(Tensor to, Tensor from, Stream stream) override {
        const auto work = [&] { inner_.copy(to, from, stream); };
        if (stream != Stream::upload && stream != Stream::download) return work();
        auto& tracks = stream == Stream::upload ? timeline_.uploads : timeline_.downloads;
        tracks[phase_].time(inner_, stream, to.bytes(), work);
    }

    void begin_step() {
        timeline_ = {record(Stream::compute)};
        phase_ = forward;
    }

private:
    Timeline& timeline_;
    Phase phase_ = forward;
};

class WatchedHost : public ForwardingBackend {
public:
    WatchedHost(Backend& inner, Timeline& timeline) : ForwardingBackend(inner), timeline_(timeline) {}

    void run(const Op& op, Stream stream) override {
        const Stopwatch watch;
        inner_.run(op, stream);
        timeline_.host_seconds += watch.seconds();
    }

private:
    Timeline& timeline_;
};

class WatchedCollectives : public Collectives {
public:
    WatchedCollectives(Collectives& inner, Backend& backend, Timeline& timeline)
        : inner_(inner), backend_(backend), timeline_(timeline) {}

    int rank() const override { return inner_.rank(); }
    int size() const override { return inner_.size(); }
    void all_reduce(Tensor values) override { inner_.all_reduce(values); }
    void reduce_scatter(Tensor whole) override {
        timeline_.reductions.time(backend_, Stream::collective, whole.bytes(),
                                  [&] { inner_.reduce_scatter(whole); });
    }
    void all_gather(Tensor whole) override {
        timeline_.gathers.time(backend_, Stream::collective, whole.bytes(),
                               [&] { inner_.all_gather(whole); });
    }
    void reduce(Tensor values, int owner) override {
        timeline_.reductions.time(backend_, Stream::collective, values.bytes(),
                                  [&] { inner_.reduce(values, owner); });
    }
    void broadcast(Tensor values, int owner) override {
        timeline_.gathers.time(backend_, Stream::collective, values.bytes(),
                               [&] { inner_.broadcast(values, owner); });
    }

private:
    Collectives& inner_;
    Backend& backend_;
    Timeline& timeline_;
};

void report(Backend& backend, const Timeline& timeline) {
    const auto at = [&](const Event& event) { return 1000 * backend.seconds_between(timeline.start, event); };
    const double backward_end = at(timeline.backward_end);
    std::println(
        "last forward pass ends at {:.1f} ms, and backward at {:.1f} ms; the host's AdamW took {:.1f} ms",
        at(timeline.forward_end), backward_end, 1000 * timeline.host_seconds);

    const auto show = [&](const char* name, const Track& track) {
        if (track.spans.empty()) return;
        double busy = 0;
        int early = 0;
        for (const auto& [begin, end] : track.spans)
            busy += at(end) - at(begin), early += at(begin) < backward_end;
        std::println(
            "{}: {:.1f} MB from {:.1f} to {:.1f} ms, busy for {:.1f} ms; {} of {} began before backward "
            "ended",
            name, double(track.bytes) / 1e6, at(track.spans.front().begin), at(track.spans.back().end), busy,
            early, track.spans.size());
    };
    show("uploads for the update", timeline.uploads[forward]);
    show("downloads of the updated state", timeline.downloads[forward]);
    show("all-gathers", timeline.gathers);
    show("reduce-scatters", timeline.reductions);
    show("downloads of gradients", timeline.downloads[backward]);
    show("uploads of earlier sums", timeline.uploads[backward]);
}

void run(const Options& options, const Ranks& ranks) {
    const Job job(options, std::nullopt, ranks);
    const Inputs& inputs = job.inputs;
    const Recipe& recipe = job.recipe;
    const std::unique_ptr<Backend> opened = open_device(options, ranks);
    const std::unique_ptr<Backend> cpu = open_cpu();
    const std::unique_ptr<Collectives> connection = ranks.connect(*opened);

    Timeline timeline;
    WatchedDevice device(*opened, timeline);
    WatchedHost host(*cpu, timeline);
    WatchedCollectives collectives(*connection, *opened, timeline);
    const Machine machine{device, host, collectives};

    const Hardware hardware(options, device.info(), ranks);
    const TrainingPlan plan = plan_training(options, job, hardware, std::nullopt);
    say(ranks, describe_plan(plan, hardware));
    Loader loader(*inputs.train, recipe, plan, ranks, 1);
    Arenas arenas = allocate_arenas(plan, job, hardware, machine, ranks);
    Trainer trainer(machine, arenas, inputs.model.config, plan);
    trainer.optimizer().load({recipe.starting_values(inputs.model)}, 0);

    for (int64_t step = 1; step <= recipe.steps; ++step) {
        const Stopwatch watch;
        device.begin_step();
        trainer.step(loader.next(), recipe.update(step), float(recipe.clip));
        if (ranks.rank() == 0)
            std::println("step {}: {:.1f} ms, {:.0f} tokens/s", step, 1000 * watch.seconds(),
                         double(recipe.step_tokens) / watch.seconds());
    }
    if (ranks.rank() == 0) report(device, timeline);
}

}  // namespace

int main(int argc, char** argv) try {
    const std::optional<Options> options = parse_options(argc, argv);
    return options
               ? run_on_ranks(int(options->ranks), argv, [&](const Ranks& ranks) { run(*options, ranks); })
               : 0;
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
