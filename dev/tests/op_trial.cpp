#include "dev/tests/op_trial.h"

#include <algorithm>

namespace {

constexpr int64_t guard_bytes = 4096;
constexpr uint8_t poison = 0xff;  // NaN in every floating type

Tensor words(void* data, size_t bytes) { return {data, Type::bf16, 1, int64_t(bytes / 2)}; }

double mean_square(const float* values, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += double(values[i]) * values[i];
    return sum / double(count);
}

Tensor as_tensor(Scaling* scaling) { return {scaling, Type::f32, 1, 2}; }

// The widest gap between neighbouring FP8 values, relative to them.
double fp8_step(Type type) { return type == Type::e4m3 ? 0x1p-3 : type == Type::e5m2 ? 0x1p-2 : 0; }

// One wrong element hardly moves a large tensor's error, so each element has a bound of its own, too.
std::string compare(const Values& got, const Values& want, double tolerance, double floor, double step) {
    constexpr double element_slack = 16;
    const double size = std::max(floor, std::sqrt(mean_square(want.data.data(), want.rows * want.cols)));
    double squared_error = 0;
    int64_t wrong = 0, last_wrong_row = -1, wrong_rows = 0;
    std::string examples;
    for (int64_t row = 0; row < want.rows; ++row) {
        const double row_size =
            std::max(size, std::sqrt(mean_square(&want.data[row * want.cols], want.cols)));
        for (int64_t col = 0; col < want.cols; ++col) {
            const double error = std::abs(double(got(row, col)) - want(row, col));
            squared_error += error * error;
            const double magnitude = std::abs(want(row, col));
            if (error <= element_slack * tolerance * (magnitude + row_size) + step * magnitude) continue;
            const bool new_row = row != last_wrong_row;
            wrong_rows += new_row;
            last_wrong_row = row;
            if (++wrong <= 4 || (new_row && wrong_rows <= 5)) {
                examples += concat("    (", row, ", ", col, "): got ", got(row, col), ", want ",
                                   want(row, col), "\n");
            }
        }
    }
    const double error = std::sqrt(squared_error / double(want.data.size()));
    // A share of tolerance / step of the elements may move by a step, and in a small tensor a few may.
    const double allowed = tolerance + std::sqrt(tolerance * step) + 3 * step / std::sqrt(want.data.size());
    if (wrong == 0 && error <= allowed * size) return "";
    if (wrong == 0) examples = concat("    (0, 0): got ", got(0, 0), ", want ", want(0, 0), "\n");
    return concat(" [", want.rows, ", ", want.cols, "]: relative error ", error / size, ", allowed ", allowed,
                  "; ", wrong, " elements far off in ", wrong_rows, " rows, the last being ", last_wrong_row,
                  "\n", examples);
}

}  // namespace

Trial::Trial(Backend& backend, Type type, Runner run)
    : type(type),
      run(run ? std::move(run) : [&backend](const Op& op) { backend.run(op); }),
      backend_(backend) {}

float Trial::uniform() {
    random_state_ = random_state_ * 6364136223846793005 + 1442695040888963407;
    return float(random_state_ >> 40) * 0x1p-24f;
}

// Three uniform numbers add up to something bell-shaped with a deviation of a half.
Values Trial::normal(int64_t rows, int64_t cols, float deviation, float mean) {
    Values values{rows, cols};
    for (float& value : values.data)
        value = mean + 2 * deviation * (uniform() + uniform() + uniform() - 1.5f);
    return values;
}

std::vector<int32_t> Trial::indices(int64_t count, int64_t limit) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = int32_t(double(uniform()) * double(limit));
    return values;
}

void Trial::copy(Tensor to, Tensor from) {
    backend_.copy(to, from);
    backend_.finish(backend_.record());
}

Tensor Trial::place(Tensor shape, const void* elements, bool writable) {
    const int64_t unit = is_fp8(shape.type) ? 16 : 8;
    if (shape.rows > 1) shape.stride = round_up(shape.cols, unit) + unit;
    const int64_t row_bytes = shape.cols * size_of(shape.type), pitch = shape.stride * size_of(shape.type);
    std::vector<uint8_t> image(shape.rows * pitch + 2 * guard_bytes, poison);
    for (int64_t row = 0; elements && row < shape.rows; ++row) {
        memcpy(&image[guard_bytes + row * pitch], static_cast<const uint8_t*>(elements) + row * row_bytes,
               row_bytes);
    }
    const Allocation memory = backend_.allocate(int64_t(image.size()));
    copy(words(memory.get(), image.size()), words(image.data(), image.size()));
    shape.data = memory.get() + guard_bytes;
    buffers_.push_back({memory, shape, std::move(image), writable});
    return shape;
}

Tensor Trial::place(const Values& values, Type type, bool writable) {
    const Tensor shape{nullptr, type, values.rows, values.cols};
    if (type == Type::f32) return place(shape, values.data.data(), writable);
    if (type == Type::bf16)
        return place(shape, std::vector<BF16>(values.data.begin(), values.data.end()).data(), writable);

    float largest = 0;
    for (const float value : values.data) largest = std::max(largest, std::abs(value));
    const float scale = next_scale(type, largest);
    std::vector<uint8_t> bytes(values.data.size());
    std::transform(values.data.begin(), values.data.end(), bytes.begin(), [=](float value) {
        return type == Type::e4m3 ? E4M3(value * scale).bits : E5M2(value * scale).bits;
    });
    Tensor tensor = place(shape, bytes.data(), writable);
    tensor.scaling = place({scale, largest_before}, writable);
    return tensor;
}

float Trial::next_scale(Type type, float range) {
    const float most = type == Type::e4m3 ? E4M3::most : E5M2::most;
    return std::ldexp(1.0f, std::ilogb(most / range) - scales_made_++ % 3);
}

Scaling* Trial::place(Scaling scaling, bool writable) {
    return static_cast<Scaling*>(place(as_tensor(nullptr), &scaling, writable).data);
}

Tensor Trial::with_scaling(Tensor output) {
    output.scaling = place({next_scale(output.type, output_range), largest_before}, true);
    return output;
}

Tensor Trial::with_twin(Tensor tensor) {
    const auto buffer = std::find_if(buffers_.begin(), buffers_.end(),
                                     [&](const Buffer& known) { return known.tensor.data == tensor.data; });
    std::vector<uint8_t> bytes(tensor.size());
    for (int64_t row = 0; row < tensor.rows; ++row) {
        for (int64_t col = 0; col < tensor.cols; ++col) {
            bytes[col * tensor.rows + row] = buffer->image[guard_bytes + row * tensor.stride + col];
        }
    }
    const Tensor twin =
        place({nullptr, tensor.type, tensor.cols, tensor.rows}, bytes.data(), buffer->writable);
    tensor.twin_data = twin.data, tensor.twin_stride = twin.stride;
    return tensor;
}

Tensor Trial::input(const Values& values, std::optional<Type> type) {
    return place(values, type.value_or(this->type), false);
}

Tensor Trial::variable(const Values& values, std::optional<Type> type) {
    return place(values, type.value_or(this->type), true);
}

Tensor Trial::output(int64_t rows, int64_t cols, std::optional<Type> type) {
    const Tensor tensor = place({nullptr, type.value_or(this->type), rows, cols}, nullptr, true);
    return is_fp8(tensor.type) ? with_scaling(tensor) : tensor;
}

Tensor Trial::integers(const std::vector<int32_t>& values) {
    return place({nullptr, Type::i32, 1, int64_t(values.size())}, values.data(), true);
}

Tensor Trial::unguarded(int64_t rows, int64_t cols, std::optional<Type> type) {
    Tensor tensor{nullptr, type.value_or(this->type), rows, cols};
    tensor.data = unguarded_.emplace_back(backend_.allocate(tensor.bytes())).get();
    return tensor;
}

Values Trial::read(Tensor tensor) {
    const auto read_as = [&]<class Element>(std::vector<Element> elements) {
        copy({elements.data(), tensor.type, tensor.rows, tensor.cols}, tensor);
        return Values{tensor.rows, tensor.cols, std::vector<float>(elements.begin(), elements.end())};
    };
    if (tensor.type == Type::bf16) return read_as(std::vector<BF16>(tensor.size()));
    if (tensor.type == Type::i32) return read_as(std::vector<int32_t>(tensor.size()));
    if (tensor.type == Type::f32) return read_as(std::vector<float>(tensor.size()));

    Values values = tensor.type == Type::e4m3 ? read_as(std::vector<E4M3>(tensor.size()))
                                              : read_as(std::vector<E5M2>(tensor.size()));
    const float scale = tensor.scaling ? read(as_tensor(tensor.scaling))(0, 0) : 1;
    for (float& value : values.data) value /= scale;
    return values;
}

void Trial::expect(const std::string& name, Values values, Tolerance tolerance) {
    results_.push_back({name, std::move(values), tolerance});
}

void Trial::expect(const std::string& name, Tensor tensor, Tolerance tolerance) {
    if (!tensor) return;
    if (tensor.scaling) {
        // The worst element is further off than the average one.
        expect(name + "'s largest", as_tensor(tensor.scaling).col_range(1, 1), {2 * tolerance.roundings});
    }
    tolerance.rounded_to = tensor.type;
    expect(name, read(tensor), tolerance);
    if (!tensor.twin_data) return;
    const Values &values = results_.back().values, twin = read(tensor.twin());
    for (int64_t row = 0; row < tensor.rows; ++row) {
        for (int64_t col = 0; col < tensor.cols; ++col) {
            if (values(row, col) == twin(col, row)) continue;
            wrong_twins_ += concat(name, "'s twin differs at (", row, ", ", col, "): ", twin(col, row),
                                   " for ", values(row, col), "\n");
            return;
        }
    }
}

std::string Trial::stray_writes() {
    std::string report;
    for (const auto& [memory, tensor, image, writable] : buffers_) {
        std::vector<uint8_t> now(image.size());
        copy(words(now.data(), now.size()), words(memory.get(), now.size()));
        const int64_t element = size_of(tensor.type);
        for (int64_t row = 0; writable && row < tensor.rows; ++row) {
            const int64_t start = guard_bytes + row * tensor.stride * element;
            memcpy(&now[start], &image[start], tensor.cols * element);
        }
        if (now == image) continue;
        const int64_t byte = std::mismatch(now.begin(), now.end(), image.begin()).first - now.begin();
        const int64_t offset = byte / element - guard_bytes / element;
        report +=
            concat("a stray write at (", offset / tensor.stride, ", ", offset % tensor.stride, ") of the [",
                   tensor.rows, ", ", tensor.cols, "] ", writable ? "output" : "input", "\n");
    }
    return report;
}

std::string Trial::errors_against(const Trial& reference) const {
    require(!results_.empty() && results_.size() == reference.results_.size(),
            "a case must expect something");
    std::string report = wrong_twins_;
    for (size_t i = 0; i < results_.size(); ++i) {
        const auto& [name, values, tolerance] = results_[i];
        const double allowed = 1e-4 + (type == Type::bf16 ? tolerance.roundings * 0x1p-8 : 0);
        const std::string errors = compare(values, reference.results_[i].values, allowed, tolerance.floor,
                                           fp8_step(tolerance.rounded_to));
        if (!errors.empty()) report += name + errors;
    }
    return report;
}

std::string Trial::bits_changed_since(const Trial& earlier) const {
    std::string report;
    for (size_t i = 0; i < results_.size(); ++i) {
        const Values &now = results_[i].values, &before = earlier.results_[i].values;
        const auto same = [](float a, float b) {
            return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
        };
        const auto [first, second] =
            std::mismatch(now.data.begin(), now.data.end(), before.data.begin(), same);
        if (first == now.data.end()) continue;
        const int64_t offset = first - now.data.begin();
        report += concat(results_[i].name, " changed between two runs at (", offset / now.cols, ", ",
                         offset % now.cols, "): ", *second, ", then ", *first, "\n");
    }
    return report;
}
