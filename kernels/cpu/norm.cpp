// LayerNorm and RMSNorm, and rotary positions, whose heads may have a norm of their own.
#include "kernels/cpu/workspace.h"

namespace cpu {
namespace {

// The rows that share one partial sum of a parameter's gradient.
constexpr int64_t rows_per_part = 32;

// One row, or one head, and its statistics.
struct Normalized {
    const float* x;
    int64_t width;
    bool centred;
    float mean = 0, inverse_deviation = 0;

    Normalized(NormKind kind, float epsilon, const float* x, int64_t width)
        : x(x), width(width), centred(kind == NormKind::layer) {
        if (centred) mean = average([x](int64_t i) { return x[i]; });
        const float variance = average([x, mean = mean](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
        inverse_deviation = 1 / std::sqrt(variance + epsilon);
    }

    float operator[](int64_t i) const { return (x[i] - mean) * inverse_deviation; }

    template <class Term>
    float average(const Term& term) const {
        return sum_of(width, term) / float(width);
    }

    void forward(const float* gain, const float* bias, float* out) const {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) out[i] = (*this)[i] * gain[i] + (bias ? bias[i] : 0);
    }

    void backward(const float* gain, const float* dout, const float* dresidual, float* dx,
                  float* dgain) const {
        const float shift = centred ? average([=](int64_t i) { return dout[i] * gain[i]; }) : 0;
        const float stretch = average([&](int64_t i) { return dout[i] * gain[i] * (*this)[i]; });
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) {
            const float unit = (*this)[i], through = dout[i] * gain[i] - shift - unit * stretch;
            dgain[i] += dout[i] * unit;
            dx[i] = through * inverse_deviation + (dresidual ? dresidual[i] : 0);
        }
    }
};

void add_row(Matrix sums, int64_t part, const float* row) {
    for (int64_t col = 0; col < sums.cols; ++col) sums[part][col] += row[col];
}

// Turns one head by its position's angles, or back with a `direction` of -1.
void turn_head(const float* x, const float* angles, int64_t head_size, float direction, float* out) {
    const int64_t half = head_size / 2;
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
        float first = x[i], second = x[half + i];
        turn(first, second, angles[i], direction * angles[half + i]);
        out[i] = first, out[half + i] = second;
    }
}

}  // namespace

void run(Workspace& workspace, const Norm& op) {
    const Matrix x = workspace.read(op.x), gain = workspace.read(op.gain), bias = workspace.read(op.bias);
    const Matrix out = workspace.write(op.out, Type::e4m3);
    parallel_rows(x.rows, x.cols, [&](int64_t row) {
        Normalized(op.kind, op.epsilon, x[row], x.cols).forward(gain.data, bias.data, out[row]);
    });
}

void run(Workspace& workspace, const NormBackward& op) {
    const Matrix x = workspace.read(op.x), gain = workspace.read(op.gain), dout = workspace.read(op.dout);
    const Matrix dresidual = workspace.read(op.dresidual), dx = workspace.write(op.dx);
    workspace.write_again(dx, op.dx_fp8, Type::e5m2);
    const int64_t parts = ceil_div(x.rows, rows_per_part);
    const Matrix dgain = workspace.partial_sums(op.dgain, parts),
                 dbias = workspace.partial_sums(op.dbias, parts);
    const Matrix dx_sums = workspace.partial_sums(op.dx_sums, parts);
    parallel_chunks(x.rows, rows_per_part, [&](int64_t first, int64_t end) {
        const int64_t part = first / rows_per_part;
        for (int64_t row = first; row < end; ++row) {
            add_row(dbias, part, dout[row]);
            Normalized(op.kind, op.epsilon, x[row], x.cols)
                .backward(gain.data, dout[row], dresidual ? dresidual[row] : nullptr, dx[row], dgain[part]);
            add_row(dx_sums, part, dx[row]);
        }
    });
}

void run(Workspace& workspace, const Rotary& op) {
    const Matrix x = workspace.read(op.x), angles = workspace.read(op.angles), out = workspace.write(op.out);
    const Matrix query_gain = workspace.read(op.query_gain), key_gain = workspace.read(op.key_gain);
    const int32_t* positions = op.positions.as<int32_t>();
    const int64_t head_size = angles.cols;
    parallel_rows(x.rows, x.cols, [&](int64_t row) {
        for (int64_t col = 0; col < x.cols; col += head_size) {
            const Matrix gain = col < op.query_heads * head_size ? query_gain : key_gain;
            float *head = x[row] + col, *result = out[row] + col;
            if (gain)
                Normalized(NormKind::rms, op.epsilon, head, head_size).forward(gain.data, nullptr, result);
            turn_head(gain ? result : head, angles[positions[row]], head_size, 1, result);
        }
    });
}

void run(Workspace& workspace, const RotaryBackward& op) {
    const Rotary& forward = op.forward;
    const Matrix query_gain = workspace.read(forward.query_gain), key_gain = workspace.read(forward.key_gain);
    const Matrix x = query_gain || key_gain ? workspace.read(forward.x) : Matrix{};
    const Matrix angles = workspace.read(forward.angles), dout = workspace.read(op.dx);
    require_no_twins(op.dx_fp8);
    const Matrix dx = op.dx_fp8 ? workspace.scratch(dout.rows, dout.cols) : workspace.write(op.dx);
    workspace.write_again(dx, op.dx_fp8, Type::e5m2);
    const int32_t* positions = forward.positions.as<int32_t>();
    const int64_t head_size = angles.cols, parts = ceil_div(dx.rows, rows_per_part);
    const Matrix dquery_gain = workspace.partial_sums(op.dquery_gain, parts);
    const Matrix dkey_gain = workspace.partial_sums(op.dkey_gain, parts);
    parallel_chunks(dx.rows, rows_per_part, [&](int64_t first, int64_t end) {
        for (int64_t row = first; row < end; ++row) {
            for (int64_t col = 0; col < dx.cols; col += head_size) {
                const bool is_query = col < forward.query_heads * head_size;
                const Matrix gain = is_query ? query_gain : key_gain,
                             dgain = is_query ? dquery_gain : dkey_gain;
                float* dhead = dx[row] + col;
                turn_head(dout[row] + col, angles[positions[row]], head_size, -1, dhead);
                if (!gain) continue;
                Normalized(NormKind::rms, forward.epsilon, x[row] + col, head_size)
                    .backward(gain.data, dhead, nullptr, dhead, dgain[first / rows_per_part]);
            }
        }
    });
}

}  // namespace cpu
