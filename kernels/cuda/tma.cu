#include "kernels/cuda/tma.cuh"

#include <cudaTypedefs.h>

#include "kernels/cuda/device.cuh"

// Asking the runtime for the driver's function keeps libcuda out of the link.
static PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "looking for tensor maps in the driver");
    require(function, "this NVIDIA driver has no tensor maps; install one for CUDA 12 or later");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

template <int Dimensions>
static CUtensorMap make_map(Tensor matrix, const uint64_t (&extents)[Dimensions], const uint64_t* strides,
                            const uint32_t* box) {
    static const auto encode = find_encoder();
    const uint32_t steps[] = {1, 1, 1, 1, 1};
    const auto type = is_fp8(matrix.type)        ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                      : matrix.type == Type::f32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                                 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    const int box_bytes = box[0] * size_of(matrix.type);
    const auto swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
    CUtensorMap map{};
    const CUresult status = encode(&map, type, Dimensions, matrix.data, extents, strides, box, steps,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    require(status == CUDA_SUCCESS, "internal error: the driver refused a tensor map (", status, ")");
    return map;
}

CUtensorMap map_shaped_boxes(Tensor matrix, int box_rows, int box_cols, int64_t pieces_across,
                             int64_t pieces_down) {
    if (!matrix) return {};
    const uint64_t element = size_of(matrix.type), row_bytes = matrix.stride * element;
    const uint64_t cols = matrix.cols / pieces_across, rows = matrix.rows / pieces_down;
    const uint64_t extents[] = {cols, uint64_t(pieces_across), rows, uint64_t(pieces_down)};
    const uint64_t strides[] = {round_up(cols * element, 16), row_bytes, rows * row_bytes};
    const uint32_t box[] = {uint32_t(box_cols), 1, uint32_t(box_rows), 1};
    return make_map(matrix, extents, strides, box);
}

CUtensorMap map_boxes(Tensor matrix, int box_rows, int64_t pieces_across, int64_t pieces_down) {
    return map_shaped_boxes(matrix, box_rows, panel_row_bytes / size_of(matrix.type), pieces_across,
                            pieces_down);
}

// Row 4 run g + run t + 2 j + e has the coordinates (e, t, j, g), which a box takes in that order.
CUtensorMap map_dealt_rows(Tensor matrix, int run) {
    const uint64_t row = matrix.stride, length = run;
    const uint64_t extents[] = {uint64_t(matrix.cols), 2, 4, length / 2, matrix.rows / (4 * length)};
    const uint64_t strides[] = {row, length * row, 2 * row, 4 * length * row};
    const uint32_t box[] = {panel_row_bytes, 2, 4, dealt_rows / 8, 1};
    return make_map(matrix, extents, strides, box);
}
