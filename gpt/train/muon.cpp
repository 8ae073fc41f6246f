#include "gpt/train/muon.h"

#include <map>

namespace {

// A Newton-Schulz iteration maps each singular value x to linear x + cubic x^3 + quintic x^5.
struct Polynomial {
    float linear, cubic, quintic;
};

// Each is the one that brings the range left by the last closest to one, as in "The Polar Express" (Amsel et
// al., 2025), with 2% of room above for rounding. Together they take [0.003, 1] into [0.77, 1.23].
constexpr Polynomial polynomials[] = {{7.5598f, -20.8383f, 14.7170f},
                                      {4.0953f, -3.3128f, 0.6866f},
                                      {3.5965f, -2.7605f, 0.5630f},
                                      {2.5207f, -1.8038f, 0.4084f}};

// Of the matrices that go together. More would be no faster.
constexpr int64_t most_elements = 40'000'000;

// Takes a stack of `count` matrices X with no singular value above one, and overwrites it.
//
// An iteration multiplies X by a polynomial in its Gram matrix, which is square in X's shorter side. Where
// the other side is much longer, it is cheaper to take the next Gram matrix from this one, and to multiply X
// by two iterations' factors at once. Any more than two would magnify BF16's rounding too far.
Tensor orthogonalize(Backend& backend, Arena& arena, Tensor x, int64_t count) {
    const bool tall = x.rows / count > x.cols;
    const auto [side, length] = std::minmax({x.rows / count, x.cols});
    const bool in_pairs = length >= 2 * side;

    const auto square = [&, rows = side] { return arena.take(x.type, count * rows, rows); };
    const Tensor gram = square(), factor = square(), spare = in_pairs ? square() : Tensor{};
    Tensor next = arena.take(x.type, x.rows, x.cols);

    // All the squares are symmetric, so each may be read in the way that tensor cores prefer.
    const auto multiply = [&](Tensor a, Tensor b, Tensor out) {
        backend.run(StackedMatmul{count, a, transposed(b), out});
    };
    const auto evaluate = [&](const Polynomial& p, Tensor out) {
        backend.run(StackedMatmul{count, gram, transposed(gram), out, p.quintic, gram, p.cubic, p.linear});
    };
    for (const Polynomial* polynomial = polynomials; polynomial != std::end(polynomials);
         std::swap(x, next)) {
        backend.run(StackedMatmul{count, {x, tall}, {x, !tall}, gram});
        evaluate(*polynomial++, factor);
        Tensor whole = factor;
        if (in_pairs && (std::end(polynomials) - polynomial) % 2) {
            multiply(factor, gram, spare);
            multiply(spare, factor, gram);
            evaluate(*polynomial++, spare);
            multiply(spare, factor, whole = gram);
        }
        backend.run(StackedMatmul{count, tall ? x : whole, tall ? transposed(whole) : x, next});
    }
    return x;
}

}  // namespace

void MuonUpdate::apply(Backend& backend, Arena& arena, const std::vector<MuonMatrix>& matrices) const {
    std::map<std::pair<int64_t, int64_t>, std::vector<MuonMatrix>> by_shape;
    for (const MuonMatrix& matrix : matrices)
        by_shape[{matrix.master.rows, matrix.master.cols}].push_back(matrix);

    for (const auto& [shape, alike] : by_shape) {
        const auto [rows, cols] = shape;
        // Whatever the shape, outputs then change by about `lr` times the size of the inputs.
        const float rate = lr * std::sqrt(std::max(1.0f, float(rows) / float(cols)));
        const int64_t most = std::clamp<int64_t>(most_elements / (rows * cols), 1, most_muon_matrices);
        const int64_t total = std::ssize(alike), turns = ceil_div(total, most);
        for (int64_t turn = 0; turn < turns; ++turn) {
            const std::vector together(alike.begin() + total * turn / turns,
                                       alike.begin() + total * (turn + 1) / turns);
            const int64_t count = std::ssize(together);
            const Arena::Scope scope(arena);
            const Tensor directions = arena.take(together[0].weights.type, count * rows, cols);
            backend.run(Momentum{together, momentum, squared_norm, clip, directions});
            backend.run(Descend{together, orthogonalize(backend, arena, directions, count), rate,
                                1 - lr * weight_decay, squared_norm});
        }
    }
}
