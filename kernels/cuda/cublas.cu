// cuBLASLt is column-major, so it sees each of our matrices transposed, and computes out' = b' a'.
#include "kernels/cuda/cublas.cuh"

#include <algorithm>
#include <bit>

#include "kernels/cuda/fp8.cuh"

namespace {

void check(cublasStatus_t status, const char* doing) {
    require(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt failed while ", doing, ": ",
            cublasLtGetStatusString(status));
}

cudaDataType cuda_type(Type type) {
    if (is_fp8(type)) return type == Type::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
    return type == Type::bf16 ? CUDA_R_16BF : CUDA_R_32F;
}

// The library multiplies an FP8 product by a number in device memory. That takes the end of its workspace.
constexpr int64_t fp8_workspace_bytes = Cublas::workspace_bytes - 256;

int64_t library_bytes(const Operand& a) {
    return is_fp8(a.values.type) ? fp8_workspace_bytes : Cublas::workspace_bytes;
}

float* fp8_factor(void* workspace) {
    return static_cast<float*>(workspace) + fp8_workspace_bytes / sizeof(float);
}

__global__ void unscale_kernel(const Scaling* a, const Scaling* b, float* factor) {
    *factor = 1 / (scale_of(a) * scale_of(b));
}

// The library's kernels tell alignments apart up to 16 bytes. Promising no more than that means that the
// choice of kernel, and so the result's bits, does not depend on where a tensor happens to lie.
uint32_t alignment(const Tensor& tensor) {
    return 1u << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) | 16);
}

// Of `count` matrices, one below the other, of which `tensor` is the first.
cublasLtMatrixLayoutOpaque_t layout(const Tensor& tensor, int32_t count) {
    cublasLtMatrixLayoutOpaque_t layout;
    check(cublasLtMatrixLayoutInit(&layout, cuda_type(tensor.type), tensor.cols, tensor.rows, tensor.stride),
          "describing a matrix");
    if (count == 1) return layout;
    const auto set = [&](cublasLtMatrixLayoutAttribute_t name, auto value) {
        check(cublasLtMatrixLayoutSetAttribute(&layout, name, &value, sizeof value), "describing a stack");
    };
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count);
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, tensor.rows * tensor.stride);
    return layout;
}

template <class Value>
void set(cublasLtMatmulDescOpaque_t& matmul, cublasLtMatmulDescAttributes_t name, Value value) {
    check(cublasLtMatmulDescSetAttribute(&matmul, name, &value, sizeof value), "describing a matmul");
}

template <class Value>
void set(cublasLtMatmulPreferenceOpaque_t& wishes, cublasLtMatmulPreferenceAttributes_t name, Value value) {
    check(cublasLtMatmulPreferenceSetAttribute(&wishes, name, &value, sizeof value), "describing a search");
}

}  // namespace

struct Cublas::Problem {
    Operand a, b;
    Tensor addend, out, bias;
    int32_t count = 1;  // of stacked matrices

    // All that a plan depends on.
    std::array<int64_t, 19> key() const {
        return {out.rows,
                out.cols,
                a.cols(),
                int64_t(a.values.type),
                int64_t(b.values.type),
                int64_t(out.type),
                a.transposed,
                b.transposed,
                a.values.stride,
                b.values.stride,
                addend.stride,
                out.stride,
                alignment(a.values),
                alignment(b.values),
                alignment(addend),
                alignment(out),
                bool(bias),
                alignment(bias),
                count};
    }
};

struct Cublas::Plan {
    cublasLtMatmulDescOpaque_t matmul;
    cublasLtMatrixLayoutOpaque_t a, b, addend, out;
    cublasLtMatmulAlgo_t algorithm;
};

Cublas::Cublas(void* workspace) : workspace_(workspace) {
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle), "starting");
    handle_.reset(handle, cublasLtDestroy);
}

// Takes the heuristic's first choice. Timing the candidates would make results differ from run to run.
std::shared_ptr<Cublas::Plan> Cublas::make_plan(const Problem& problem) const {
    const auto& [a, b, addend, out, bias, count] = problem;
    auto plan = std::make_shared<Plan>(Plan{.a = layout(a.values, count),
                                            .b = layout(b.values, count),
                                            .addend = layout(addend, count),
                                            .out = layout(out, count)});
    check(cublasLtMatmulDescInit(&plan->matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a matmul");
    set(plan->matmul, CUBLASLT_MATMUL_DESC_TRANSA, b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(plan->matmul, CUBLASLT_MATMUL_DESC_TRANSB, a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (bias) {
        set(plan->matmul, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
        set(plan->matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);
    }
    if (is_fp8(a.values.type)) {
        const bool forward = a.values.type == Type::e4m3 && b.values.type == Type::e4m3;
        set(plan->matmul, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t(forward));
        set(plan->matmul, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, fp8_factor(workspace_));
    }

    cublasLtMatmulPreferenceOpaque_t wishes;
    check(cublasLtMatmulPreferenceInit(&wishes), "describing a search");
    set(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(library_bytes(a)));
    set(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(b.values));
    set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(a.values));
    set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(addend));
    set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, std::min(alignment(out), alignment(bias)));

    cublasLtMatmulHeuristicResult_t choice{};
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_.get(), &plan->matmul, &plan->b, &plan->a, &plan->addend,
                                       &plan->out, &wishes, 1, &choice, &found);
    require(status == CUBLAS_STATUS_SUCCESS && found > 0, "cuBLASLt has no kernel for a matmul of ", out.rows,
            " x ", out.cols, " x ", a.cols(), ": ", cublasLtGetStatusString(status));
    plan->algorithm = choice.algo;
    return plan;
}

void Cublas::multiply(cudaStream_t stream, const Operand& a, const Operand& b, const Tensor& out,
                      const Tensor& bias, const Tensor& addend) {
    const bool fp8 = is_fp8(a.values.type);
    if (fp8 && !b.transposed) return multiply(stream, a, transposed(b.values.twin()), out, bias, addend);
    const bool types_fit = fp8 ? is_fp8(b.values.type) && !a.transposed
                               : a.values.type == Type::bf16 && b.values.type == Type::bf16;
    require(types_fit && a.rows() == out.rows && b.cols() == out.cols && a.cols() == b.rows(),
            "internal error: a matmul's operands do not fit");
    if (fp8) unscale_kernel<<<1, 1, 0, stream>>>(a.values.scaling, b.values.scaling, fp8_factor(workspace_));
    run(stream, {a, b, addend ? addend : out, out, bias}, 1, addend ? 1 : 0);
}

void Cublas::multiply(cudaStream_t stream, const StackedMatmul& op) {
    const auto first = [&](const Tensor& stack) { return stack.row_range(0, stack.rows / op.count); };
    const Operand a{first(op.a.values), op.a.transposed}, b{first(op.b.values), op.b.transposed};
    run(stream, {a, b, first(op.addend ? op.addend : op.out), first(op.out), {}, int32_t(op.count)}, op.scale,
        op.addend ? op.addend_scale : 0);
}

void Cublas::run(cudaStream_t stream, const Problem& problem, float alpha, float beta) {
    const auto& [a, b, addend, out, bias, count] = problem;
    std::shared_ptr<Plan>& plan = plans_[problem.key()];
    if (!plan) plan = make_plan(problem);

    if (bias) set(plan->matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);
    check(cublasLtMatmul(handle_.get(), &plan->matmul, &alpha, b.values.data, &plan->b, a.values.data,
                         &plan->a, &beta, addend.data, &plan->addend, out.data, &plan->out, &plan->algorithm,
                         workspace_, library_bytes(a), stream),
          "multiplying");
}
