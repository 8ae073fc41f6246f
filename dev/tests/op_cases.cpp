// The one table of op cases, which every back end runs.
#include "dev/tests/op_bodies/huge.h"
#include "dev/tests/op_bodies/optimizer.h"
#include "dev/tests/op_bodies/rows.h"

using namespace op_bodies;

namespace {

// A row of the table: a name, and a call in which `t` is the trial.
#define CASE(name, ...) cases.push_back({name, [=](Trial& t) { __VA_ARGS__; }})

void add_matmul_cases(std::vector<OpCase>& cases, const std::string& prefix, int64_t tokens, int64_t n,
                      int64_t k) {
    const std::string shape = concat("_", tokens, "x", n, "x", k);
    const Product forward{tokens, n, k, "nt"}, backward{tokens, n, k, "nn"}, weight{n, k, tokens, "tn"};
    CASE(prefix + "store_plain" + shape, store(t, forward, 0));
    CASE(prefix + "store_bias" + shape, store(t, forward, bias));
    CASE(prefix + "store_residual" + shape, store(t, forward, bias | residual));
    CASE(prefix + "store_in_place" + shape, store(t, forward, residual | in_place));
    CASE(prefix + "store_fp32" + shape, store(t, forward, fp32_out));
    CASE(prefix + "store_backward" + shape, store(t, backward, 0));
    CASE(prefix + "accumulate_plain" + shape, accumulate(t, weight, 0));
    CASE(prefix + "accumulate_bias" + shape, accumulate(t, weight, bias));
    CASE(prefix + "gelu_plain" + shape, activate(t, forward, Activation::gelu, bias));
    CASE(prefix + "gelu_slopes" + shape, activate(t, forward, Activation::gelu, bias | slopes));
    CASE(prefix + "swiglu_plain" + shape, activate(t, forward, Activation::swiglu, 0));
    CASE(prefix + "swiglu_slopes" + shape, activate(t, forward, Activation::swiglu, slopes));
    CASE(prefix + "times_slopes_in_place" + shape, times_slopes(t, backward, in_place));
    CASE(prefix + "times_slopes_gated_in_place" + shape, times_slopes(t, backward, gated | in_place));
}

void add_fp8_matmul_cases(std::vector<OpCase>& cases, const std::string& prefix, int64_t tokens, int64_t n,
                          int64_t k) {
    const std::string shape = concat("_", tokens, "x", n, "x", k);
    const Product forward{tokens, n, k, "nt", fp8}, both_halves{tokens, round_up(n, 32), k, "nt", fp8};
    const Product backward{tokens, n, k, "nn", fp8, fp8 | twin};
    CASE(prefix + "store_residual" + shape, store(t, forward, bias | residual));
    CASE(prefix + "store_backward" + shape, store(t, backward, 0));
    CASE(prefix + "accumulate_twin_a" + shape, accumulate(t, {k, n, tokens, "tn", fp8 | twin, fp8}, 0));
    CASE(prefix + "accumulate_bias" + shape, accumulate(t, {n, k, tokens, "tn", fp8, fp8 | twin}, bias));
    CASE(prefix + "gelu_slopes" + shape, activate(t, forward, Activation::gelu, bias | slopes));
    CASE(prefix + "swiglu_slopes" + shape, activate(t, both_halves, Activation::swiglu, slopes));
    CASE(prefix + "times_slopes_in_place" + shape, times_slopes(t, backward, in_place));
    CASE(prefix + "times_slopes_gated_in_place" + shape, times_slopes(t, backward, gated | in_place));
    if (prefix.contains("large")) return;
    CASE(prefix + "store_plain" + shape, store(t, forward, 0));
    CASE(prefix + "store_in_place" + shape, store(t, forward, residual | in_place));
    CASE(prefix + "store_backward_fp32" + shape, store(t, backward, fp32_out));
    CASE(prefix + "accumulate_twin_b" + shape, accumulate(t, {n, k, tokens, "tn", fp8, fp8 | twin}, 0));
    CASE(prefix + "gelu_plain" + shape, activate(t, forward, Activation::gelu, 0));
    CASE(prefix + "swiglu_plain" + shape, activate(t, both_halves, Activation::swiglu, bias));
    CASE(prefix + "times_slopes_apart" + shape, times_slopes(t, backward, 0));
}

// Hopper takes the deltas in the matmul for the first three: part of a tile, several, and many for each
// block.
void add_projected_attention_cases(std::vector<OpCase>& cases, const std::string& prefix, Options precision) {
    const Options options = precision | projected;
    CASE(prefix + "two_heads", attention(t, 1, 128, {2, 2, 64}, options));
    CASE(prefix + "grouped_documents", attention(t, 3, 128, {4, 2, 64}, options | documents));
    CASE(prefix + "large", attention(t, 37, 256, {14, 14, 64}, options));
    CASE(prefix + "padded", attention(t, 2, 100, {2, 2, 64}, options));
    CASE(prefix + "head128", attention(t, 1, 128, {2, 1, 128}, options));
}

// The keys end inside a tile of columns in some of these, and at its edge in others.
void add_rotated_matmul_cases(std::vector<OpCase>& cases, const std::string& prefix, Options precision) {
    for (const int64_t size : {64, 128}) {
        const std::string name = concat(prefix, "head", size);
        CASE(name, rotated_matmul(t, 256, 128, {4, 2, size}, precision));
        CASE(name + "_bias", rotated_matmul(t, 333, 80, {3, 1, size}, precision | bias));
        CASE(name + "_gains", rotated_matmul(t, 70, 64, {2, 1, size}, precision | gains));
        CASE(name + "_large", rotated_matmul(t, 4999, 272, {12, 2, size}, precision | bias));
    }
    CASE(prefix + "head80", rotated_matmul(t, 130, 64, {2, 2, 80}, precision | bias));
    CASE(prefix + "one_row", rotated_matmul(t, 1, 208, {4, 2, 64}, precision | bias));
}

// Each op that writes FP8 must saturate, report what it met before saturating, and never lower `largest`.
void add_fp8_range_cases(std::vector<OpCase>& cases, const std::string& name, void (*body)(Trial&)) {
    CASE(name + "_saturates", t.output_range = 0.25f, body(t));
    CASE(name + "_keeps_largest", t.largest_before = 1000, body(t));
}

void add_fp8_cases(std::vector<OpCase>& cases) {
    constexpr Type f32 = Type::f32, bf16 = Type::bf16, e4m3 = Type::e4m3;
    add_fp8_matmul_cases(cases, "matmul_fp8_", 256, 384, 384);
    add_fp8_matmul_cases(cases, "matmul_fp8_", 333, 208, 80);
    add_fp8_matmul_cases(cases, "matmul_fp8_", 130, 1600, 320);
    add_fp8_matmul_cases(cases, "matmul_fp8_", 5, 16, 16);
    add_fp8_matmul_cases(cases, "matmul_fp8_large_", 4999, 2304, 400);
    CASE("matmul_fp8_large_deep_twin_a", accumulate(t, {64, 144, 65536, "tn", fp8 | twin, fp8}, 0));
    CASE("matmul_fp8_large_deep_twin_b", accumulate(t, {144, 64, 65536, "tn", fp8, fp8 | twin}, bias));
    CASE("matmul_fp8_large_deep_backward", store(t, {130, 64, 65536, "nn", fp8, fp8 | twin}, 0));
    CASE("matmul_fp8_large_deep_input_gradient", store(t, {130, 64, 50304, "nn", fp8, fp8 | twin}, fp32_out));
    CASE("matmul_fp8_large_many_lots", accumulate(t, {16, 4112, 16500, "tn", fp8 | twin, fp8}, 0));
    CASE("matmul_fp8_large_split_tail", accumulate(t, {17408, 64, 4000, "tn", fp8, fp8 | twin}, bias));
    CASE("matmul_fp8_large_many_tiles", accumulate(t, {12416, 768, 300, "tn", fp8, fp8 | twin}, 0));
    add_fp8_range_cases(cases, "matmul_fp8_gelu",
                        [](Trial& t) { activate(t, {70, 192, 64, "nt", fp8}, Activation::gelu, slopes); });
    add_fp8_range_cases(cases, "matmul_fp8_times_slopes",
                        [](Trial& t) { times_slopes(t, {70, 192, 64, "nn", fp8, fp8 | twin}, gated); });

    CASE("loss_fp8_one_row", loss(t, 1, 64, 1000, fp8));
    CASE("loss_fp8_mostly_padding", loss(t, 70, 32, 65, fp8));
    CASE("loss_fp8_no_padding", loss(t, 256, 128, 768, fp8));
    CASE("loss_fp8_masked", loss(t, 333, 80, 1100, fp8 | masked));
    CASE("loss_fp8_all_masked", loss(t, 1, 64, 300, fp8 | masked));
    CASE("loss_fp8_gpt2_vocabulary", loss(t, 9, 64, 50257, fp8));
    CASE("loss_fp8_logits_near_100", extreme_loss(t, 100, 100, 100, fp8));
    CASE("loss_fp8_logits_near_minus_100", extreme_loss(t, -100, -100, -100, fp8));
    CASE("loss_fp8_target_200_below", extreme_loss(t, 0, 100, -100, fp8));
    CASE("loss_fp8_target_nearly_certain", extreme_loss(t, 0, 0, 16, fp8));
    CASE("loss_fp8_large_gpt2", loss(t, 300, 384, 50257, fp8 | masked));
    CASE("loss_fp8_large_many_rows", loss(t, 4999, 192, 2300, fp8));

    for (const int64_t size : {16, 64, 80, 128}) {
        const std::string name = concat("attention_fp8_head", size);
        CASE(name, attention(t, 2, 200, {2, 2, size}, fp8));
        CASE(name + "_only_dv", attention(t, 2, 129, {4, 2, size}, fp8 | only_dv | documents));
    }
    CASE("attention_fp8_head8", attention(t, 2, 63, {4, 2, 8}, fp8));
    CASE("attention_fp8_wide_groups", attention(t, 1, 130, {14, 2, 64}, fp8));  // in two passes on Hopper too
    CASE("attention_fp8_large", attention(t, 4, 1024, {12, 12, 64}, fp8));
    add_fp8_range_cases(cases, "attention_fp8", [](Trial& t) { attention(t, 1, 70, {2, 1, 64}, fp8); });

    for (const int64_t width : {16, 80, 384, 768, 896, 1536, 1600, 2048, 2560, 8192}) {
        CASE(concat("norm_fp8_layer_", width), norm(t, 77, width, fp8 | twin | bias | residual | in_place));
        CASE(concat("norm_fp8_rms_", width), norm(t, 35, width, fp8 | twin | rms));
    }
    CASE("norm_fp8_one_row", norm(t, 1, 768, fp8 | twin | bias));
    CASE("norm_fp8_no_twin", norm(t, 100, 896, fp8 | rms | residual));
    CASE("norm_fp8_large", norm(t, 30001, 48, fp8 | twin | bias | residual));
    CASE("norm_fp8_large_gpt2", norm(t, 4300, 768, fp8 | twin | bias | residual | in_place));
    add_fp8_range_cases(cases, "norm_fp8", [](Trial& t) { norm(t, 40, 128, fp8 | twin); });

    for (const int64_t size : {8, 64, 80, 128}) {
        CASE(concat("rotary_fp8_head", size), rotary(t, 77, {3, 1, size}, fp8));
        CASE(concat("rotary_fp8_gains_head", size), rotary(t, 77, {4, 2, size}, fp8 | gains));
    }
    add_rotated_matmul_cases(cases, "rotated_matmul_fp8_", fp8);
    add_projected_attention_cases(cases, "projected_attention_fp8_", fp8);
    CASE("rotary_fp8_large", rotary(t, 5001, {3, 3, 128}, fp8 | gains));
    add_fp8_range_cases(cases, "rotary_fp8", [](Trial& t) { rotary(t, 40, {2, 2, 64}, fp8); });

    CASE("copy_rows_fp8_weight", copy_rows(t, 768, 320, bf16, e4m3, twin));
    CASE("copy_rows_fp8_master", copy_rows(t, 208, 80, f32, e4m3, twin));
    CASE("copy_rows_fp8_one_row", copy_rows(t, 1, 16, bf16, e4m3, twin));
    CASE("copy_rows_fp8_gather", copy_rows(t, 333, 1600, bf16, e4m3, gather | scaled | twin));
    CASE("copy_rows_fp8_scatter", copy_rows(t, 333, 80, bf16, e4m3, scatter));
    CASE("copy_rows_fp8_rescale", copy_rows(t, 333, 272, e4m3, e4m3, scaled | twin));
    CASE("copy_rows_fp8_widen", copy_rows(t, 77, 80, e4m3, bf16, gather | scaled));
    CASE("copy_rows_fp8_to_fp32", copy_rows(t, 77, 80, e4m3, f32, 0));
    add_fp8_range_cases(cases, "copy_rows_fp8", [](Trial& t) { copy_rows(t, 40, 64, bf16, e4m3, twin); });

    CASE("rescale_fp8_fitting", rescale(t, 1500, 3, 2));
    CASE("rescale_fp8_misfits", rescale(t, 300, 1000, 2));
    CASE("rescale_fp8_infinite_norm", rescale(t, 20, 1000, INFINITY));
}

}  // namespace

std::vector<OpCase> op_cases() {
    std::vector<OpCase> cases;
    const Type f32 = Type::f32, bf16 = Type::bf16;

    add_matmul_cases(cases, "matmul_", 256, 512, 128);
    add_matmul_cases(cases, "matmul_", 333, 208, 72);
    add_matmul_cases(cases, "matmul_", 130, 1600, 200);
    add_matmul_cases(cases, "matmul_", 1, 1600, 328);
    add_matmul_cases(cases, "matmul_", 5, 16, 8);
    add_matmul_cases(cases, "matmul_large_", 4999, 2304, 192);
    for (int64_t m = 2; m <= 8; ++m) {
        CASE(concat("matmul_store_rows_", m), store(t, {m, 264, 1600, "nt"}, bias | residual));
        CASE(concat("matmul_swiglu_rows_", m), activate(t, {m, 528, 136, "nt"}, Activation::swiglu, bias));
    }
    for (const char* layout : {"nn", "nt", "tn", "tt"}) {
        const Product product{136, 272, 520, layout};
        CASE(concat("matmul_store_", layout), store(t, product, bias | residual | in_place));
        CASE(concat("matmul_store_fp32_", layout), store(t, product, bias | residual | fp32_out));
        CASE(concat("matmul_accumulate_", layout), accumulate(t, product, bias));
        CASE(concat("matmul_gelu_", layout), activate(t, product, Activation::gelu, slopes));
        CASE(concat("matmul_swiglu_", layout), activate(t, product, Activation::swiglu, bias | slopes));
        CASE(concat("matmul_times_slopes_", layout), times_slopes(t, product, 0));
        CASE(concat("matmul_times_slopes_gated_", layout), times_slopes(t, product, gated));
    }
    CASE("matmul_no_activation", activate(t, {70, 64, 64, "nt"}, Activation::none, bias | slopes));
    CASE("matmul_large_split_tail", accumulate(t, {17408, 64, 2000, "tn"}, bias));
    CASE("matmul_large_deep", store(t, {300, 192, 50304, "nn"}, 0));

    CASE("loss_one_row", loss(t, 1, 64, 1000, 0));
    CASE("loss_mostly_padding", loss(t, 70, 32, 65, 0));
    CASE("loss_no_padding", loss(t, 256, 128, 512, 0));
    CASE("loss_masked", loss(t, 333, 72, 1100, masked));
    CASE("loss_all_masked", loss(t, 1, 64, 300, masked));
    CASE("loss_no_gradient", loss(t, 333, 72, 1100, masked | no_gradient));
    CASE("loss_width_1600", loss(t, 37, 1600, 700, 0));
    CASE("loss_gpt2_vocabulary", loss(t, 9, 64, 50257, 0));
    CASE("loss_logits_near_100", extreme_loss(t, 100, 100, 100));
    CASE("loss_logits_near_minus_100", extreme_loss(t, -100, -100, -100));
    CASE("loss_target_100_below", extreme_loss(t, 0, 100, 0));
    CASE("loss_target_200_below", extreme_loss(t, 0, 100, -100));
    CASE("loss_target_nearly_certain", extreme_loss(t, 0, 0, 16.625f));  // 1 - 999 e^0.5 / e^16.625 = 0.9999
    CASE("loss_large_gpt2", loss(t, 300, 768, 50257, masked));
    CASE("loss_large_qwen", loss(t, 130, 128, 151936, 0));
    CASE("loss_large_no_gradient", loss(t, 4999, 192, 2300, no_gradient));
    CASE("loss_large_offsets", huge_loss(t));
    CASE("matmul_large_offsets", huge_mlp(t));

    for (const int64_t size : {8, 32, 64, 80, 128}) {
        const std::string name = concat("attention_head", size);
        for (const int64_t length : {1, 63, 200}) {
            CASE(concat(name, "_length", length), attention(t, 2, length, {2, 2, size}, 0));
        }
        CASE(name + "_grouped", attention(t, 2, 129, {6, 2, size}, 0));
        CASE(name + "_documents", attention(t, 3, 333, {2, 1, size}, documents));
    }
    for (const int64_t size : {64, 128}) {
        const std::string name = concat("attention_head", size);
        CASE(name + "_length1000", attention(t, 1, 1000, {1, 1, size}, 0));
        CASE(name + "_length1024", attention(t, 1, 1024, {1, 1, size}, 0));
        CASE(name + "_sharp", attention(t, 1, 300, {2, 2, size}, sharp));
        CASE(name + "_sharp_documents", attention(t, 1, 600, {2, 1, size}, sharp | documents));
        CASE(name + "_large", attention(t, 512 / size, 1024, {12, 12, size}, 0));
        CASE(name + "_large_documents", attention(t, 6, 1000, {14, 2, size}, documents));
    }
    CASE("attention_25_heads", attention(t, 1, 70, {25, 25, 64}, 0));
    CASE("attention_large_many_sequences", attention(t, 150, 40, {4, 4, 32}, 0));
    // More heads than Hopper's workspace has sums for, so that they are used again.
    CASE("attention_large_many_heads", attention(t, 48, 130, {12, 12, 8}, documents));
    CASE("attention_large_offsets", huge_attention(t));

    CASE("cached_attention_first_token", cached_attention(t, 1, 0, {3, 3, 64}));
    CASE("cached_attention_one_token", cached_attention(t, 1, 1000, {12, 12, 64}));
    CASE("cached_attention_grouped", cached_attention(t, 1, 4200, {4, 2, 128}));
    CASE("cached_attention_prompt", cached_attention(t, 70, 0, {6, 2, 80}));
    CASE("cached_attention_later_prompt", cached_attention(t, 5, 130, {2, 1, 8}));

    CASE("embed_one_row", embed(t, 1, 8, 3, positions));
    CASE("embed_positions", embed(t, 333, 1600, 100, positions));
    CASE("embed_no_positions", embed(t, 200, 72, 5000, 0));
    CASE("embed_skewed", embed(t, 5000, 136, 1000, skewed));
    CASE("embed_large_skewed", embed(t, 70000, 64, 50304, skewed | positions));

    for (const int64_t width : {8, 72, 768, 1600, 4096}) {
        CASE(concat("norm_layer_", width), norm(t, 77, width, bias | residual | in_place));
        CASE(concat("norm_rms_", width), norm(t, 77, width, rms | residual));
    }
    CASE("norm_rms_with_sums", norm(t, 77, 896, rms | bias));
    CASE("norm_one_row", norm(t, 1, 768, bias));
    CASE("norm_over_dout", norm(t, 100, 128, rms | in_place));
    CASE("norm_far_from_zero", norm(t, 40, 768, bias, 100));
    CASE("norm_large", norm(t, 3001, 768, bias | residual));

    for (const int64_t size : {8, 32, 64, 80, 128}) {
        CASE(concat("rotary_head", size), rotary(t, 77, {3, 1, size}, in_place));
        CASE(concat("rotary_gains_head", size), rotary(t, 77, {4, 2, size}, gains));
    }
    add_rotated_matmul_cases(cases, "rotated_matmul_", 0);
    add_projected_attention_cases(cases, "projected_attention_", 0);
    CASE("rotary_one_row", rotary(t, 1, {16, 8, 128}, gains | in_place));
    CASE("rotary_large", rotary(t, 1201, {16, 8, 128}, gains));

    CASE("copy_rows_round", copy_rows(t, 1, 100003, f32, bf16, 0));
    CASE("copy_rows_widen", copy_rows(t, 33, 72, bf16, f32, 0));
    CASE("copy_rows_gather", copy_rows(t, 333, 1600, bf16, bf16, gather));
    CASE("copy_rows_scatter", copy_rows(t, 333, 72, bf16, bf16, scatter | scaled));
    CASE("copy_rows_both", copy_rows(t, 70, 8, f32, f32, gather | scatter | scaled));
    CASE("copy_rows_in_place", copy_rows(t, 333, 768, bf16, bf16, scaled | in_place));

    CASE("zero_one", zero(t, 1, 1));
    CASE("zero_many", zero(t, 1000003, 3));
    CASE("sum_one", sum(t, 1, 0));
    CASE("sum_few", sum(t, 333, 1));
    CASE("sum_many", sum(t, 3000001, 0));

    CASE("adamw_first_step", adamw(t, 4096, 0, 0, 0.25f, 1));
    CASE("adamw_clipped", adamw(t, 300007, 0, 7, 16, 1));
    CASE("adamw_unclipped", adamw(t, 1001, 3, 1000, 16, 0));
    CASE("adamw_no_weights", adamw(t, 1, 0, 2, 16, 1, false));
    CASE("adamw_infinite_norm", adamw(t, 1000, 0, 2, INFINITY, 1));
    CASE("adamw_nan_norm", adamw(t, 1000, 0, 2, NAN, 0));

    CASE("muon_passes_clipped", momentum_and_descent(t, 3, 77, 520, 16));
    CASE("muon_passes_most", momentum_and_descent(t, most_muon_matrices, 16, 8, 0.25f));
    CASE("muon_passes_infinite_norm", momentum_and_descent(t, 2, 8, 64, INFINITY));
    CASE("muon_matmul_one", stacked_matmul(t, 1, 72, 168, 72, "nn", 0));
    CASE("muon_matmul_tall", stacked_matmul(t, 3, 64, 64, 168, "tn", 0));
    CASE("muon_matmul_polynomial", stacked_matmul(t, 5, 136, 136, 136, "nt", residual));

    add_fp8_cases(cases);
    return cases;
}
