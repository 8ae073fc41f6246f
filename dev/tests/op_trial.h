// A trial runs one op case on one back end. It hands the case seeded inputs and poisoned outputs, each inside
// a guard region, and keeps the results, so that two trials of one case can be compared.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernels/backend.h"

// A matrix on the host.
struct Values {
    int64_t rows = 0, cols = 0;
    std::vector<float> data = std::vector<float>(rows * cols);

    float& operator()(int64_t row, int64_t col) { return data[row * cols + col]; }
    float operator()(int64_t row, int64_t col) const { return data[row * cols + col]; }
};

// How far a result may lie from the reference, as a relative error of the whole tensor. FP32 arithmetic is
// allowed 1e-4. One BF16 rounding moves a number by at most 2^-8 of itself, and a BF16 run is allowed
// `roundings` times that on top. In an FP8 result, such an error may tip a number to the next FP8 value.
struct Tolerance {
    double roundings = 1;
    double floor = 0;  // for a result that may cancel to nothing: the least size that errors are relative to
    Type rounded_to = Type::f32;  // `expect` fills this in for a tensor
};
constexpr Tolerance fp32_only{0};

class Trial {
public:
    using Runner = std::function<void(const Op&)>;

    // `run` defaults to the back end's own.
    Trial(Backend& backend, Type type, Runner run = {});

    const Type type;  // of weights and activations
    const Runner run;
    bool on_gpu() const { return backend_.info().is_gpu; }

    float uniform();  // in [0, 1)
    Values normal(int64_t rows, int64_t cols, float deviation = 1, float mean = 0);
    std::vector<int32_t> indices(int64_t count, int64_t limit);

    // Rows of these lie further apart than they are wide, with NaN between and around them.
    Tensor input(const Values& values, std::optional<Type> type = {});  // must come through unchanged
    Tensor variable(const Values& values, std::optional<Type> type = {});
    Tensor output(int64_t rows, int64_t cols, std::optional<Type> type = {});

    // FP8 tensors come with scales, which differ from one to the next. An input's fits its values.
    float output_range = 16;       // outputs saturate between one and eight times this
    float largest_before = 0.01f;  // of outputs
    Tensor with_scaling(Tensor output);
    Tensor with_twin(Tensor tensor);

    Tensor integers(const std::vector<int32_t>& values);
    Tensor unguarded(int64_t rows, int64_t cols, std::optional<Type> type = {});  // for huge tensors

    Values read(Tensor tensor);
    void expect(const std::string& name, Values values, Tolerance tolerance = {});
    // Unless it is absent. With an FP8 tensor come its twin and its `largest`.
    void expect(const std::string& name, Tensor tensor, Tolerance tolerance = {});

    // Each of these describes what is wrong, and is empty if nothing is.
    std::string stray_writes();
    std::string errors_against(const Trial& reference) const;
    std::string bits_changed_since(const Trial& earlier) const;

private:
    struct Buffer {
        Allocation memory;
        Tensor tensor;
        std::vector<uint8_t> image;  // what the whole allocation held at first
        bool writable;
    };
    struct Result {
        std::string name;
        Values values;
        Tolerance tolerance;
    };

    Tensor place(Tensor shape, const void* elements, bool writable);
    Tensor place(const Values& values, Type type, bool writable);
    float next_scale(Type type, float range);
    Scaling* place(Scaling scaling, bool writable);
    void copy(Tensor to, Tensor from);

    Backend& backend_;
    uint64_t random_state_ = 1;
    int scales_made_ = 0;
    std::string wrong_twins_;
    std::vector<Buffer> buffers_;
    std::vector<Allocation> unguarded_;
    std::vector<Result> results_;
};

struct OpCase {
    std::string name;  // with "large" in it if it is for the GPU alone
    std::function<void(Trial&)> body;
};

std::vector<OpCase> op_cases();

// Runs an op on host memory, by the textbook and in double precision.
void run_formula(const Op& op);
