// Producing the flat range's values, and moving them to a device.
#include <algorithm>
#include <array>

#include "gpt/model/parameters.h"
#include "gpt/random.h"

FlatValues flatten(const ParameterTable& table, ParameterValues fill) {
    return [parameters = table.parameters, fill = std::move(fill)](int64_t first, std::span<float> values) {
        constexpr int64_t piece = 1 << 16;
        const int64_t last = first + std::ssize(values);
        const auto end_of = [](const Parameter& parameter) {
            return parameter.offset + parameter.unpadded_size();
        };
#pragma omp parallel for schedule(dynamic) if (last - first > piece)
        for (int64_t begin = first; begin < last; begin += piece) {
            const int64_t end = std::min(begin + piece, last);
            std::ranges::fill(values.subspan(begin - first, end - begin), 0.0f);
            for (auto parameter = std::ranges::upper_bound(parameters, begin, {}, end_of);
                 parameter != parameters.end() && parameter->offset < end; ++parameter) {
                const int64_t from = std::max(begin, parameter->offset),
                              to = std::min(end, end_of(*parameter));
                fill(*parameter, from - parameter->offset, values.subspan(from - first, to - from));
            }
        }
    };
}

FlatValues random_values(const ParameterTable& table, uint64_t seed) {
    return flatten(table, [seed](const Parameter& parameter, int64_t first, std::span<float> values) {
        uint64_t stream = random_bits(seed, 0);
        for (const char letter : parameter.name) stream = random_bits(stream, letter);

        // The sum of four uniform 16-bit numbers is close to normal, and needs no function from the C
        // library, whose last bit differs from one machine to the next.
        constexpr int32_t sum_mean = 2 * 0xffff;
        constexpr float sum_deviation = 37837.227f;  // 65536 / sqrt(3)
        const float mean = parameter.init_mean, scale = parameter.init_deviation / sum_deviation;
        for (int64_t i = 0; i < std::ssize(values); ++i) {
            const uint64_t bits = random_bits(stream, first + i);
            const auto sum =
                int32_t((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
            values[i] = mean + scale * float(sum - sum_mean);
        }
    });
}

void upload_values(Backend& backend, const FlatValues& values, Tensor weights) {
    const int64_t piece = std::min<int64_t>(weights.cols, 1 << 22);
    std::vector<float> wide(piece);
    std::vector<BF16> narrow(weights.type == Type::bf16 ? piece : 0);
    for (int64_t first = 0; first < weights.cols; first += piece) {
        const int64_t count = std::min(piece, weights.cols - first);
        values(first, std::span(wide).first(count));
        Tensor from{wide.data(), weights.type, 1, count};
        if (weights.type == Type::bf16) {
#pragma omp parallel for
            for (int64_t i = 0; i < count; ++i) narrow[i] = BF16(wide[i]);
            from.data = narrow.data();
        }
        backend.copy(weights.col_range(first, count), from);
        backend.finish(backend.record());
    }
}
