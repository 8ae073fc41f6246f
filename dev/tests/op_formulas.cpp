// Each op by its textbook formula, in double precision. None of this shares code with a back end.
#include <algorithm>
#include <numbers>
#include <numeric>

#include "dev/tests/op_trial.h"

namespace {

using Vector = std::vector<double>;

double scale_of(Tensor tensor) { return tensor.scaling ? tensor.scaling->scale : 1; }

// An absent tensor reads as zero, and ignores writes.
double get(Tensor tensor, int64_t row, int64_t col) {
    const int64_t offset = row * tensor.stride + col;
    if (!tensor) return 0;
    if (tensor.type == Type::bf16) return float(static_cast<BF16*>(tensor.data)[offset]);
    if (tensor.type == Type::i32) return static_cast<int32_t*>(tensor.data)[offset];
    if (tensor.type == Type::e4m3) return float(static_cast<E4M3*>(tensor.data)[offset]) / scale_of(tensor);
    if (tensor.type == Type::e5m2) return float(static_cast<E5M2*>(tensor.data)[offset]) / scale_of(tensor);
    return static_cast<float*>(tensor.data)[offset];
}

void set(Tensor tensor, int64_t row, int64_t col, double value) {
    const int64_t offset = row * tensor.stride + col;
    if (!tensor) return;
    if (tensor.type == Type::bf16) {
        tensor.as<BF16>()[offset] = BF16(float(value));
    } else if (tensor.type == Type::e4m3) {
        tensor.as<E4M3>()[offset] = E4M3(float(value * scale_of(tensor)));
    } else if (tensor.type == Type::e5m2) {
        tensor.as<E5M2>()[offset] = E5M2(float(value * scale_of(tensor)));
    } else {
        tensor.as<float>()[offset] = float(value);
    }
    if (tensor.scaling) tensor.scaling->largest = std::max(tensor.scaling->largest, float(std::abs(value)));
    if (tensor.twin_data) set(tensor.twin(), col, row, value);
}

void add(Tensor tensor, int64_t row, int64_t col, double value) {
    set(tensor, row, col, get(tensor, row, col) + value);
}

int64_t index(Tensor indices, int64_t i) { return indices ? indices.as<int32_t>()[i] : i; }

std::vector<Vector> rows_of(Operand matrix) {
    std::vector<Vector> rows(matrix.rows(), Vector(matrix.cols()));
    for (int64_t i = 0; i < matrix.rows(); ++i) {
        for (int64_t j = 0; j < matrix.cols(); ++j) {
            rows[i][j] = matrix.transposed ? get(matrix.values, j, i) : get(matrix.values, i, j);
        }
    }
    return rows;
}

Vector row_of(Tensor matrix, int64_t row) { return rows_of(matrix.row_range(row, 1))[0]; }

void set_row(Tensor matrix, int64_t row, const Vector& values) {
    for (int64_t col = 0; col < matrix.cols; ++col) set(matrix, row, col, values[col]);
}

double sum(const Vector& values) { return std::accumulate(values.begin(), values.end(), 0.0); }
double dot(const Vector& a, const Vector& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void add_scaled(Vector& total, double scale, const Vector& values) {
    for (size_t i = 0; i < total.size(); ++i) total[i] += scale * values[i];
}

double log_sum_exp(const Vector& values) {
    const double most = *std::max_element(values.begin(), values.end());
    double total = 0;
    for (const double value : values) total += std::exp(value - most);
    return most + std::log(total);
}

double activation_of(Activation activation, double x, double gated) {
    if (activation == Activation::swiglu) return x / (1 + std::exp(-x)) * gated;
    if (activation == Activation::none) return x;
    return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

// The epilogues, for one row of the product.
void finish(const Matmul& op, const epilogue::Store& store, int64_t row, const Vector& product) {
    for (int64_t col = 0; col < op.out.cols; ++col) {
        set(op.out, row, col, product[col] + get(store.bias, 0, col) + get(store.residual, row, col));
    }
}

void finish(const Matmul& op, const epilogue::Accumulate& accumulate, int64_t row, const Vector& product) {
    for (int64_t col = 0; col < op.out.cols; ++col) add(op.out, row, col, product[col]);
    const Tensor a = op.a.values;
    add(accumulate.bias_gradient, 0, row,
        sum(op.a.transposed ? rows_of(transposed(a.col_range(row, 1)))[0] : row_of(a, row)));
}

void finish(const Matmul& op, const epilogue::Activate& activate, int64_t row, const Vector& product) {
    constexpr double step = 1e-6;
    const bool gated = int64_t(product.size()) > op.out.cols;
    const auto input = [&](int64_t col) { return product[col] + get(activate.bias, 0, col); };
    for (int64_t col = 0; col < op.out.cols; ++col) {
        const auto at = [&](double nudge, double gated_nudge) {
            return activation_of(activate.activation, input(col) + nudge,
                                 gated ? input(op.out.cols + col) + gated_nudge : 0);
        };
        set(op.out, row, col, at(0, 0));
        set(activate.slopes, row, col, (at(step, 0) - at(-step, 0)) / (2 * step));
        if (gated) set(activate.slopes, row, op.out.cols + col, (at(0, step) - at(0, -step)) / (2 * step));
    }
}

void finish(const Matmul& op, const epilogue::TimesSlopes& times, int64_t row, const Vector& product) {
    for (int64_t col = 0; col < op.out.cols; ++col) {
        set(op.out, row, col, product[col % product.size()] * get(times.slopes, row, col));
    }
}

Vector dots(const Vector& row, const std::vector<Vector>& columns) {
    Vector product;
    product.reserve(columns.size());
    for (const Vector& column : columns) product.push_back(dot(row, column));
    return product;
}

void formula(const Matmul& op) {
    const auto rows = rows_of(op.a), columns = rows_of({op.b.values, !op.b.transposed});
    for (int64_t row = 0; row < op.out.rows; ++row) {
        std::visit([&](const auto& epilogue) { finish(op, epilogue, row, dots(rows[row], columns)); },
                   op.epilogue);
    }
}

void formula(const LogitsLoss& op) {
    const auto weight = rows_of(op.weight.row_range(0, op.vocab));
    for (int64_t row = 0; row < op.x.rows; ++row) {
        const Vector logits = dots(row_of(op.x, row), weight);
        const int64_t target = index(op.targets, row);
        const double log_sum = log_sum_exp(logits);
        set(op.losses, 0, row, target < 0 ? 0 : log_sum - logits[target]);
        Vector gradient(op.dlogits.cols);
        for (int64_t col = 0; target >= 0 && col < op.vocab; ++col) {
            gradient[col] = std::exp(logits[col] - log_sum) - (col == target);
        }
        const double unit =
            is_fp8(op.dlogits.type) && target >= 0 ? -gradient[target] / fp8_target_gradient : 1;
        for (double& entry : gradient) entry /= unit;
        set_row(op.dlogits, row, gradient);
        set(op.row_scales, 0, row, op.scale * unit);
    }
}

void formula(const Embed& op) {
    for (int64_t row = 0; row < op.out.rows; ++row) {
        Vector values = row_of(op.table, index(op.tokens, row));
        if (op.position_table) add_scaled(values, 1, row_of(op.position_table, index(op.positions, row)));
        set_row(op.out, row, values);
    }
}

void formula(const EmbedBackward& op) {
    for (int64_t row = 0; row < op.dout.rows; ++row) {
        for (int64_t col = 0; col < op.dout.cols; ++col) {
            add(op.dtable, index(op.indices, row), col, get(op.dout, row, col));
        }
    }
}

// Centres x if the norm does, and returns its deviation.
double centre(NormKind kind, double epsilon, Vector& x) {
    const auto width = double(x.size());
    if (kind == NormKind::layer) add_scaled(x, -sum(x) / width, Vector(x.size(), 1));
    return std::sqrt(dot(x, x) / width + epsilon);
}

Vector norm(NormKind kind, double epsilon, Vector x, Tensor gain, Tensor bias) {
    const double deviation = centre(kind, epsilon, x);
    for (int64_t i = 0; i < gain.cols; ++i) x[i] = x[i] / deviation * get(gain, 0, i) + get(bias, 0, i);
    return x;
}

Vector norm_backward(NormKind kind, double epsilon, Vector x, Tensor gain, Vector dout, Tensor dgain) {
    const double deviation = centre(kind, epsilon, x);
    for (int64_t i = 0; i < gain.cols; ++i) {
        add(dgain, 0, i, dout[i] * x[i] / deviation);
        dout[i] *= get(gain, 0, i) / deviation;
    }
    add_scaled(dout, -dot(dout, x) / (double(x.size()) * deviation * deviation), x);
    centre(kind, epsilon, dout);
    return dout;
}

void formula(const Norm& op) {
    for (int64_t row = 0; row < op.x.rows; ++row) {
        set_row(op.out, row, norm(op.kind, op.epsilon, row_of(op.x, row), op.gain, op.bias));
    }
}

void formula(const NormBackward& op) {
    for (int64_t row = 0; row < op.x.rows; ++row) {
        Vector dx =
            norm_backward(op.kind, op.epsilon, row_of(op.x, row), op.gain, row_of(op.dout, row), op.dgain);
        for (int64_t col = 0; col < op.x.cols; ++col) {
            dx[col] += get(op.dresidual, row, col);
            add(op.dbias, 0, col, get(op.dout, row, col));
            add(op.dx_sums, 0, col, dx[col]);
        }
        set_row(op.dx, row, dx);
        set_row(op.dx_fp8, row, dx);
    }
}

Vector turned(const Vector& x, const Vector& angles, double direction) {
    const size_t half = x.size() / 2;
    Vector out(x.size());
    for (size_t i = 0; i < x.size(); ++i) {
        const double partner = i < half ? -x[i + half] : x[i - half];
        out[i] = x[i] * angles[i % half] + direction * partner * angles[half + i % half];
    }
    return out;
}

Tensor head_of(Tensor heads, int64_t head, int64_t size) { return heads.col_range(head * size, size); }

void formula(const Rotary& op) {
    const int64_t size = op.angles.cols;
    for (int64_t head = 0; head < op.x.cols / size; ++head) {
        const Tensor gain = head < op.query_heads ? op.query_gain : op.key_gain;
        for (int64_t row = 0; row < op.x.rows; ++row) {
            Vector x = row_of(head_of(op.x, head, size), row);
            if (gain) x = norm(NormKind::rms, op.epsilon, x, gain, {});
            set_row(head_of(op.out, head, size), row,
                    turned(x, row_of(op.angles, index(op.positions, row)), 1));
        }
    }
}

void formula(const RotatedMatmul& op) { formula(op.projection), formula(op.rotary); }

void formula(const RotaryBackward& op) {
    const Rotary& forward = op.forward;
    const int64_t size = forward.angles.cols;
    for (int64_t head = 0; head < op.dx.cols / size; ++head) {
        const bool is_query = head < forward.query_heads;
        const Tensor gain = is_query ? forward.query_gain : forward.key_gain,
                     dhead = head_of(op.dx, head, size);
        for (int64_t row = 0; row < op.dx.rows; ++row) {
            Vector dx = turned(row_of(dhead, row), row_of(forward.angles, index(forward.positions, row)), -1);
            if (gain) {
                dx =
                    norm_backward(NormKind::rms, forward.epsilon, row_of(head_of(forward.x, head, size), row),
                                  gain, dx, is_query ? op.dquery_gain : op.dkey_gain);
            }
            set_row(op.dx_fp8 ? head_of(op.dx_fp8, head, size) : dhead, row, dx);
        }
    }
}

// The weights that a query gives to keys first..last, and zero for the earlier ones.
Vector attention_weights(const Vector& query, const std::vector<Vector>& keys, int64_t first, int64_t last) {
    Vector scores(last + 1, -INFINITY);
    for (int64_t key = first; key <= last; ++key)
        scores[key] = dot(query, keys[key]) / std::sqrt(query.size());
    const double log_sum = log_sum_exp(scores);
    for (double& score : scores) score = std::exp(score - log_sum);
    return scores;
}

// `visible(row)` gives the first and the last key that a row sees.
template <class Visible>
void attend(Tensor q, Tensor k, Tensor v, int64_t size, Tensor out, const Visible& visible) {
    for (int64_t head = 0; head < q.cols / size; ++head) {
        const int64_t shared = head / (q.cols / k.cols);
        const auto keys = rows_of(head_of(k, shared, size)), values = rows_of(head_of(v, shared, size));
        for (int64_t row = 0; row < q.rows; ++row) {
            const auto [first, last] = visible(row);
            const Vector weights = attention_weights(row_of(head_of(q, head, size), row), keys, first, last);
            Vector mix(size);
            for (int64_t key = first; key <= last; ++key) add_scaled(mix, weights[key], values[key]);
            set_row(head_of(out, head, size), row, mix);
        }
    }
}

int64_t first_key(const Attention& op, int64_t row) {
    return row - row % op.length + int64_t(get(op.documents, row, 0));
}

void formula(const Attention& op) {
    const auto visible = [&](int64_t row) { return std::pair(first_key(op, row), row); };
    attend(op.q, op.k, op.v, op.head_size, op.out, visible);
    if (op.out_fp8) attend(op.q, op.k, op.v, op.head_size, op.out_fp8, visible);
}

void formula(const CachedAttention& op) {
    attend(op.q, op.keys, op.values, op.head_size, op.out,
           [&](int64_t row) { return std::pair(int64_t(0), index(op.positions, row)); });
}

void formula(const AttentionBackward& op) {
    const Attention& forward = op.forward;
    const int64_t size = forward.head_size, rows = forward.q.rows, group = forward.q.cols / forward.k.cols;
    for (int64_t shared = 0; shared < forward.k.cols / size; ++shared) {
        const auto keys = rows_of(head_of(forward.k, shared, size));
        const auto values = rows_of(head_of(forward.v, shared, size));
        std::vector<Vector> dkeys(rows, Vector(size)), dvalues = dkeys;
        for (int64_t item = 0; item < group * rows; ++item) {
            const int64_t head = shared * group + item / rows, row = item % rows,
                          first = first_key(forward, row);
            const Vector query = row_of(head_of(forward.q, head, size), row);
            const Vector dout = row_of(head_of(op.dout, head, size), row);
            const Vector weights = attention_weights(query, keys, first, row);
            Vector dweights(row + 1), dquery(size);
            for (int64_t key = first; key <= row; ++key) dweights[key] = dot(dout, values[key]);
            const double average = dot(weights, dweights);
            for (int64_t key = first; key <= row; ++key) {
                const double dscore = weights[key] * (dweights[key] - average) / std::sqrt(size);
                add_scaled(dquery, dscore, keys[key]);
                add_scaled(dkeys[key], dscore, query);
                add_scaled(dvalues[key], weights[key], dout);
            }
            set_row(head_of(op.dq, head, size), row, dquery);
        }
        for (int64_t row = 0; row < rows; ++row) {
            set_row(head_of(op.dk, shared, size), row, dkeys[row]);
            set_row(head_of(op.dv, shared, size), row, dvalues[row]);
        }
    }
}

void formula(const ProjectedAttentionBackward& op) { formula(op.projection), formula(op.attention); }

void formula(const CopyRows& op) {
    const int64_t count =
        op.from_rows || op.to_rows ? std::max(op.from_rows.cols, op.to_rows.cols) : op.from.rows;
    for (int64_t i = 0; i < count; ++i) {
        Vector row(op.from.cols);
        add_scaled(row, op.scales ? get(op.scales, 0, i) : 1, row_of(op.from, index(op.from_rows, i)));
        set_row(op.to, index(op.to_rows, i), row);
    }
}

void formula(const Zero& op) {
    for (int64_t row = 0; row < op.out.rows; ++row) set_row(op.out, row, Vector(op.out.cols));
}

void formula(const Sum& op) {
    const Vector x = row_of(op.x.reshaped(1, op.x.size()), 0);
    add(op.total, 0, 0, op.squares ? dot(x, x) : sum(x));
}

void formula(const Rescale& op) {
    const bool finite = std::isfinite(get(op.squared_norm, 0, 0));
    bool any_misfit = false;
    for (int64_t i = 0; i < op.peaks.cols; ++i) {
        const bool e4m3 = Type(get(op.types, 0, i)) == Type::e4m3;
        const double most = e4m3 ? 448 : 57344, aim = most / (e4m3 ? 4 : 16),
                     least = aim / (e4m3 ? 64 : 2048);
        const double scale = get(op.scalings, 0, 2 * i);
        double largest = 0;
        for (int64_t rank = 0; finite && rank < op.scalings.rows; ++rank)
            largest = std::max(largest, get(op.scalings, rank, 2 * i + 1));
        const bool misfit = largest > 0 && (largest * scale > most || largest * scale < least);
        if (largest > 0) set(op.peaks, 0, i, std::max(largest, misfit ? 0 : 0.97 * get(op.peaks, 0, i)));
        const double peak = get(op.peaks, 0, i);
        const double next =
            peak == 0 ? 1 : std::exp2(std::clamp(std::floor(std::log2(aim / peak)), -60.0, 60.0));
        for (int64_t rank = 0; rank < op.scalings.rows; ++rank)
            set(op.scalings, rank, 2 * i, next), set(op.scalings, rank, 2 * i + 1, 0);
        any_misfit |= misfit && next != scale;
    }
    *op.misfit.as<int32_t>() = any_misfit;
    if (any_misfit) set(op.squared_norm, 0, 0, INFINITY);
}

void formula(const AdamW& op) {
    const auto [lr, beta1, beta2, epsilon, weight_decay] = op.settings;
    const double length = std::sqrt(get(op.squared_norm, 0, 0)), step = double(op.updates + 1);
    for (int64_t i = 0; std::isfinite(length) && i < op.master.cols; ++i) {
        const double gradient = get(op.gradients, 0, i) * (op.clip > 0 ? std::min(1.0, op.clip / length) : 1);
        const double mean = std::lerp(gradient, get(op.mean, 0, i), beta1);
        const double variance = std::lerp(gradient * gradient, get(op.variance, 0, i), beta2);
        const double deviation = std::sqrt(variance / (1 - std::pow(beta2, step)));
        const double weight = get(op.master, 0, i) * (1 - double(lr) * weight_decay) -
                              lr * mean / (1 - std::pow(beta1, step)) / (deviation + epsilon);
        set(op.mean, 0, i, mean);
        set(op.variance, 0, i, variance);
        set(op.master, 0, i, weight);
        set(op.weights, 0, i, weight);
    }
}

Tensor nth(Tensor stack, int64_t index, int64_t count) {
    return stack.row_range(index * (stack.rows / count), stack.rows / count);
}

void formula(const Momentum& op) {
    const double length = std::sqrt(get(op.squared_norm, 0, 0));
    for (int64_t i = 0; std::isfinite(length) && i < std::ssize(op.matrices); ++i) {
        const auto flat = [](Tensor matrix) { return matrix.reshaped(1, matrix.size()); };
        const Tensor means = flat(op.matrices[i].mean);
        Vector direction = row_of(flat(op.matrices[i].gradients), 0);
        for (int64_t at = 0; at < means.cols; ++at) {
            const double gradient = direction[at] * (op.clip > 0 ? std::min(1.0, op.clip / length) : 1);
            set(means, 0, at, std::lerp(gradient, get(means, 0, at), op.momentum));
            direction[at] = std::lerp(gradient, get(means, 0, at), op.momentum);
        }
        Vector unit(direction.size());
        if (const double squares = dot(direction, direction); squares > 0)
            add_scaled(unit, 1 / std::sqrt(squares), direction);
        set_row(flat(nth(op.directions, i, std::ssize(op.matrices))), 0, unit);
    }
}

void formula(const StackedMatmul& op) {
    for (int64_t i = 0; i < op.count; ++i) {
        const auto a = rows_of({nth(op.a.values, i, op.count), op.a.transposed});
        const auto b = rows_of({nth(op.b.values, i, op.count), !op.b.transposed});
        const Tensor out = nth(op.out, i, op.count), addend = nth(op.addend, i, op.count);
        for (int64_t row = 0; row < out.rows; ++row)
            for (int64_t col = 0; col < out.cols; ++col)
                set(out, row, col,
                    op.scale * dot(a[row], b[col]) + op.addend_scale * get(addend, row, col) +
                        (row == col ? op.diagonal : 0));
    }
}

void formula(const Descend& op) {
    for (int64_t i = 0; std::isfinite(get(op.squared_norm, 0, 0)) && i < std::ssize(op.matrices); ++i) {
        const MuonMatrix& matrix = op.matrices[i];
        const Tensor direction = nth(op.directions, i, std::ssize(op.matrices));
        for (int64_t row = 0; row < direction.rows; ++row) {
            Vector master(direction.cols);
            add_scaled(master, op.kept, row_of(matrix.master, row));
            add_scaled(master, -op.rate * matrix.rate, row_of(direction, row));
            set_row(matrix.master, row, master);
            set_row(matrix.weights, row, master);
        }
    }
}

}  // namespace

void run_formula(const Op& op) {
    std::visit([](const auto& typed) { formula(typed); }, op);
}
