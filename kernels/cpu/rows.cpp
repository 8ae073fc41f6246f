// Ops that move rows about: copies, and the embedding tables.
#include <atomic>

#include "kernels/cpu/workspace.h"

namespace cpu {
namespace {

// A stray index would corrupt memory in silence.
const int32_t* checked_indices(Tensor indices, int64_t limit) {
    const int32_t* values = indices.as<int32_t>();
    require(std::all_of(values, values + indices.size(), [=](int32_t i) { return i >= 0 && i < limit; }),
            "internal error: a row index lies outside its table");
    return values;
}

float scale_of(Tensor tensor) { return tensor.scaling ? tensor.scaling->scale : 1; }

void raise(float& largest, float value) {
    const std::atomic_ref shared(largest);
    for (float seen = shared; value > seen && !shared.compare_exchange_weak(seen, value);) continue;
}

// Fills the twin of an FP8 matrix, a cache line of each of its rows at a time.
void write_twin(Tensor matrix) {
    const auto* from = static_cast<const std::byte*>(matrix.data);
    auto* to = static_cast<std::byte*>(matrix.twin_data);
    parallel_chunks(matrix.rows, 64, [&](int64_t first, int64_t end) {
        for (int64_t col = 0; col < matrix.cols; ++col) {
            for (int64_t row = first; row < end; ++row) {
                to[col * matrix.twin_stride + row] = from[row * matrix.stride + col];
            }
        }
    });
}

template <class From, class To>
void copy_rows(const CopyRows& op) {
    const int64_t count = op.from_rows ? op.from_rows.cols : op.to_rows ? op.to_rows.cols : op.from.rows;
    require(op.from.cols == op.to.cols && (op.to_rows || count <= op.to.rows),
            "internal error: copied rows do not fit");
    const int32_t* from_rows = checked_indices(op.from_rows, op.from.rows);
    const int32_t* to_rows = checked_indices(op.to_rows, op.to.rows);
    const float* scales = op.scales.as<float>();
    const From* from = op.from.as<From>();
    To* to = op.to.as<To>();

    // A flat range of parameters is one very long row, so rows are cut into pieces.
    const int64_t width = op.from.cols, pieces = ceil_div(width, chunk_elements);
    parallel_rows(count * pieces, width, [&](int64_t piece) {
        const int64_t i = piece / pieces, first = piece % pieces * chunk_elements;
        const int64_t end = std::min(first + chunk_elements, width);
        const From* source = from + (from_rows ? from_rows[i] : i) * op.from.stride;
        To* target = to + (to_rows ? to_rows[i] : i) * op.to.stride;
        const float factor = (scales ? scales[i] : 1) / scale_of(op.from), scale = scale_of(op.to);
        if (op.to.scaling) {
            float most = 0;
#pragma omp simd reduction(max : most)
            for (int64_t col = first; col < end; ++col) most = std::max(most, std::abs(float(source[col])));
            raise(op.to.scaling->largest, std::abs(factor) * most);
        }
#pragma GCC ivdep
        for (int64_t col = first; col < end; ++col) target[col] = To(factor * float(source[col]) * scale);
    });
    if (op.to.twin_data) write_twin(op.to.row_range(0, count));
}

// Calls body with a value of the floating type that `type` names.
template <class Body>
void with_element(Type type, const Body& body) {
    if (type == Type::e4m3) return body(E4M3());
    if (type == Type::e5m2) return body(E5M2());
    type == Type::bf16 ? body(BF16()) : body(float());
}

}  // namespace

void convert(const CopyRows& op) {
    with_element(op.from.type, [&]<class From>(From) {
        with_element(op.to.type, [&]<class To>(To) { copy_rows<From, To>(op); });
    });
}

void run(const CopyRows& op) {
    require(op.from.type != Type::e5m2 && op.to.type != Type::e5m2, "internal error: CopyRows takes no E5M2");
    if (op.to_rows) require_no_twins(op.to);
    require_aligned(op.from), require_aligned(op.to);
    convert(op);
}

void run(const Zero& op) {
    require(op.out.contiguous(), "internal error: only a contiguous tensor can be zeroed");
    parallel_chunks(op.out.bytes(), 64 * chunk_elements, [&](int64_t first, int64_t end) {
        memset(static_cast<std::byte*>(op.out.data) + first, 0, end - first);
    });
}

void run(Workspace& workspace, const Embed& op) {
    const Matrix out = workspace.write(op.out);
    run(CopyRows{op.table, out.tensor(), op.tokens});
    if (!op.position_table) return;
    const Matrix table = workspace.read(op.position_table);
    const int32_t* positions = checked_indices(op.positions, table.rows);
    parallel_rows(out.rows, out.cols, [&](int64_t row) {
        for (int64_t col = 0; col < out.cols; ++col) out[row][col] += table[positions[row]][col];
    });
}

// Each thread takes some columns of every row, so that repeated indices add up in order.
void run(Workspace& workspace, const EmbedBackward& op) {
    const Matrix dout = workspace.read(op.dout), dtable = workspace.update(op.dtable);
    const int32_t* indices = checked_indices(op.indices, dtable.rows);
    parallel_chunks(dout.cols, 128, [&](int64_t first, int64_t end) {
        for (int64_t row = 0; row < dout.rows; ++row) {
            for (int64_t col = first; col < end; ++col) dtable[indices[row]][col] += dout[row][col];
        }
    });
}

}  // namespace cpu
