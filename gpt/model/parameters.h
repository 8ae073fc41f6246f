// The one table of parameters, which allocation, the optimizer, checkpoints, import and export all walk.
//
// Parameters lie in one flat range, grouped into stages in the order that backward finishes them: the head,
// the blocks from last to first, the embedding. Gaps and padding hold zeros, and their gradients stay zero.
#pragma once

#include <functional>
#include <span>

#include "gpt/model/config.h"
#include "kernels/backend.h"

// A matrix [outputs, inputs] or a norm's gain [1, width], and its bias if it has one.
struct Module {
    Tensor weight, bias;
};

// One stage's weights, or their gradients. What the stage or the family lacks is absent.
struct Modules {
    Module tokens, positions;                               // the embedding
    Module attention_norm, qkv, query_norm, key_norm, out;  // a block
    Module mlp_norm, up, down;                              //
    Module final_norm, head;                                // the head
};

struct Parameter {
    // A run of rows that Hugging Face keeps as one tensor. Rows beyond the last part are padding.
    struct Part {
        std::string name;
        int64_t size;                // elements
        std::vector<int64_t> shape;  // as stored
        bool transposed;             // stored [inputs, outputs]
    };

    // One of the linear maps in a block's matrix, such as q, k or v.
    struct Projection {
        int64_t rows = 0, cols = 0;
        bool residual = false;  // its outputs are added to the residual stream
    };

    std::string name;  // such as "blocks.3.qkv.weight"
    int64_t rows, cols;
    int64_t offset;  // in the flat range
    int stage;
    bool decays;
    float init_mean, init_deviation;
    std::vector<Part> parts;
    std::vector<Projection> projections;  // one below the other; empty but for a block's matrices
    Module Modules::* module;
    Tensor Module::* member;

    int64_t size() const { return rows * cols; }
    int64_t unpadded_size() const;
};

// [begin, decay_end) takes weight decay, and [decay_end, end) does not.
struct Stage {
    int64_t begin, decay_end, end;

    int64_t size() const { return end - begin; }
};

struct ParameterTable {
    static constexpr int64_t alignment = 128;  // elements; divides every offset and stage bound

    std::vector<Parameter> parameters;  // by offset
    std::vector<Stage> stages;

    explicit ParameterTable(const Config& config);

    int64_t size() const { return stages.back().end; }
    int64_t count() const;  // without padding

    static int head_stage() { return 0; }
    int block_stage(int64_t layer) const { return embedding_stage() - 1 - int(layer); }
    int embedding_stage() const { return int(stages.size()) - 1; }

    // Views into `slice`, which is [1, the stage's size].
    Modules modules(int stage, Tensor slice) const;
};

// Fills `values` with the flat range's elements from `first` on. Those made here are threaded inside, may be
// called from several threads, and give zeros past the table's end.
using FlatValues = std::function<void(int64_t first, std::span<float> values)>;

// Builds FlatValues from a function that fills a run of one parameter's elements, never its padding.
using ParameterValues = std::function<void(const Parameter&, int64_t first, std::span<float> values)>;
FlatValues flatten(const ParameterTable& table, ParameterValues fill);

// Each element depends only on the seed, its parameter's name and its index.
FlatValues random_values(const ParameterTable& table, uint64_t seed);

// Fills `weights`, [1, n] in FP32 or BF16, a piece at a time, and waits until they are there.
void upload_values(Backend& backend, const FlatValues& values, Tensor weights);
