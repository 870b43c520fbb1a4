/* What products and gathers refuse, and how they say so. */
#include "scenario.h"

#include <math.h>

enum { M = 16, N = 3, K = 32, BYTES = 4096 };

/* Takes a valid product and the changes that spoil it, as statements about `p`. */
#define REFUSED(words, changes)                                                                    \
    do {                                                                                           \
        pm_product p = valid;                                                                      \
        changes;                                                                                   \
        ASSERT_FAILS(f, pm_multiply(f->context, &p, &f->error), PM_ERROR_ARGUMENT, words);         \
    } while (0)

static pm_weight *zeros(fixture *f, uint64_t m, uint64_t count, const pm_weight_options *options) {
    pm_weight_desc desc = {sizeof desc, "q4_0", .m = m, .k = K, .count = count};
    return fixture_weight(f, &desc, NULL, options);
}

static pm_view spare(fixture *f) {
    return (pm_view){.buffer = fixture_buffer(f, fixture_alloc(f, BYTES), BYTES)};
}

static pm_product valid_product(fixture *f) {
    pm_product valid = {sizeof valid, zeros(f, M, 1, NULL), spare(f), spare(f), .n = N};
    ASSERT_OK(f, pm_multiply(f->context, &valid, &f->error));
    return valid;
}

static void wrong_combinations(void **state) {
    fixture *f = fixture_open(state, NULL);
    const pm_product valid = valid_product(f);
    ASSERT_FAILS(f, pm_multiply(f->context, NULL, &f->error), PM_ERROR_ARGUMENT, "is NULL");
    REFUSED("PM_INIT(pm_product)", p.struct_size = 0);
    REFUSED("weight is NULL", p.weight = NULL);
    REFUSED("both weight and unpacked", p.unpacked = p.x);
    REFUSED("unpacked_m is 0", p.weight = NULL; p.unpacked = p.x);
    REFUSED("unpacked_k is 0", p.weight = NULL; p.unpacked = p.x; p.unpacked_m = 1);
    REFUSED("experts needs a packed", p.weight = NULL; p.unpacked = p.x;
            p.experts.buffer = p.x.buffer);
    REFUSED("gate needs a packed", p.gate = p.weight; p.weight = NULL; p.unpacked = p.x);
    REFUSED("both gate and residual", p.gate = p.weight; p.residual = p.y);
    REFUSED("gate_bias is set, but gate is NULL", p.gate_bias = p.x);
    REFUSED("glu or glu_limit is set, but gate is NULL", p.glu = PM_GLU_GEGLU);
    REFUSED("glu or glu_limit is set, but gate is NULL", p.glu_limit = 7);
    REFUSED("glu is not PM_GLU_SWIGLU_OAI", p.gate = p.weight; p.glu_alpha = 2);
    REFUSED("glu is 6", p.gate = p.weight; p.glu = (pm_glu)6);
    REFUSED("glu_limit is -7", p.gate = p.weight; p.glu_limit = -7);
    REFUSED("glu_alpha is -1", p.gate = p.weight; p.glu = PM_GLU_SWIGLU_OAI; p.glu_alpha = -1);
    REFUSED("gate has m 17, k 32 and count 1", p.gate = zeros(f, M + 1, 1, NULL));
    REFUSED("precision is 4", p.precision = 4);
    REFUSED("input_rounding is 3", p.input_rounding = 3);
    REFUSED("input_scale is 0", p.input_rounding = PM_INPUT_INT8_STATIC);
    REFUSED("input_scale is -1", p.input_rounding = PM_INPUT_INT8_STATIC; p.input_scale = -1);
    REFUSED("input_scale is nan", p.input_rounding = PM_INPUT_INT8_STATIC; p.input_scale = NAN);
    REFUSED("input_zero_point is 128", p.input_rounding = PM_INPUT_INT8_STATIC; p.input_scale = 1;
            p.input_zero_point = 128);
}

static void wrong_batches(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_product valid = valid_product(f);
    REFUSED("n is 2147483648; it must be from 0 to 2147483647", p.n = 1u << 31);
    REFUSED("batch[1] is 2147483648", p.batch[1] = 1u << 31);
    REFUSED("batch[0] is 3; it must be a multiple of the 2 matrices",
            p.weight = zeros(f, M, 2, NULL);
            p.batch[0] = 3);
    REFUSED("weight_batch is {1, 2}; their product must be the weight's count, 1",
            p.batch[1] = p.weight_batch[1] = 2);
    REFUSED("with experts they must stay 0", p.experts.buffer = p.x.buffer; p.batch[1] = 2);
    REFUSED("with experts they must stay 0", p.experts.buffer = p.x.buffer; p.weight_batch[0] = 1);
    valid.weight = NULL;
    valid.unpacked = spare(f);
    valid.unpacked_m = valid.unpacked_k = 4;
    REFUSED("weight_batch[0] is 0", p.batch[0] = 2; p.unpacked.batch_stride[0] = 16);
    REFUSED("unpacked needs a buffer of at least 4160 bytes", p.unpacked.offset = BYTES);
}

static void wrong_views(void **state) {
    fixture *f = fixture_open(state, NULL);
    const pm_product valid = valid_product(f);
    REFUSED("x.buffer is NULL", p.x.buffer = NULL);
    REFUSED("y.buffer is NULL", p.y.buffer = NULL);
    REFUSED("y.type is 3", p.y.type = 3);
    REFUSED("x.offset is 2; it must be a multiple of 4", p.x.offset = 2);
    REFUSED("y.offset is 1; it must be a multiple of 2", p.y.offset = 1; p.y.type = PM_F16);
    REFUSED("x.row_stride is 4294967296", p.x.row_stride = (uint64_t)1 << 32);
    REFUSED("x needs a buffer of at least 4100 bytes, but its buffer has 4096",
            p.x.offset = BYTES - sizeof(float[N][K]) + 4);
    REFUSED("x needs a buffer of at least 18446744073709551615", p.x.offset = UINT64_MAX - 3);
    REFUSED("x needs a buffer of at least 18446744073709551615", p.n = INT32_MAX;
            p.x.row_stride = UINT32_MAX);
    REFUSED("y needs a buffer", p.batch[1] = 2; p.y.batch_stride[1] = BYTES);
    REFUSED("residual needs a buffer", p.residual = p.x; p.residual.row_stride = BYTES);
    REFUSED("bias needs a buffer", p.bias = p.x; p.bias.offset = BYTES - 4);
    REFUSED("gate_bias needs a buffer", p.gate = p.weight; p.gate_bias = p.x;
            p.gate_bias.offset = BYTES);
    REFUSED("experts needs a buffer", p.experts = ((pm_indices){p.x.buffer, BYTES - 8, 0}));
    REFUSED("experts.offset is 2", p.experts = ((pm_indices){p.x.buffer, 2, 0}));
}

static void handles_of_another_context(void **state) {
    fixture *f = fixture_open(state, NULL);
    const pm_product foreign = valid_product(f);
    pm_context *first = f->context;
    ASSERT_OK(f, pm_context_open(&f->options, &f->context, &f->error));
    pm_context_release(first);
    const pm_product valid = valid_product(f);
    REFUSED("weight belongs to another context", p.weight = foreign.weight);
    REFUSED("gate belongs to another context", p.gate = foreign.weight);
    REFUSED("x.buffer belongs to another context", p.x = foreign.x);
}

static void overlaps(void **state) {
    fixture *f = fixture_open(state, NULL);
    const pm_product valid = valid_product(f);
    REFUSED("y overlaps itself", p.y.row_stride = M - 1);
    REFUSED("y overlaps itself", p.batch[0] = 2);
    REFUSED("y overlaps x", p.x = p.y; p.y.offset = sizeof(float[N][K]) - 4);
    REFUSED("y overlaps bias", p.bias = p.y);
    REFUSED("y overlaps experts", p.experts.buffer = p.y.buffer);
    REFUSED("y overlaps residual", p.residual = p.y; p.residual.offset = 4);
    REFUSED("y overlaps residual", p.residual = p.y; p.residual.type = PM_BF16; p.y.type = PM_F16);
    pm_weight_options in_y = {sizeof in_y, .storage = valid.y.buffer};
    REFUSED("y overlaps weight", p.weight = zeros(f, M, 1, &in_y));

    pm_product beside = valid;
    beside.x = beside.y = (pm_view){.buffer = valid.y.buffer, .row_stride = K + M};
    beside.y.offset = sizeof(float[K]);
    ASSERT_OK(f, pm_multiply(f->context, &beside, &f->error));
}

static void dependent_products(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_recording *recording = fixture_recording(f);
    pm_product first = valid_product(f), second = first;
    const pm_product *both[] = {&first, &second};
    const pm_status wrong = PM_ERROR_ARGUMENT;
    ASSERT_FAILS(f, pm_record_products(recording, both, 2, &f->error), wrong,
                 "y of products[0] overlaps y of products[1]");
    second.y = spare(f);
    first.x = second.y;
    ASSERT_FAILS(f, pm_record_products(recording, both, 2, &f->error), wrong,
                 "y of products[1] overlaps x of products[0]");
    second.x.offset = 1;
    ASSERT_FAILS(f, pm_record_products(recording, both, 2, &f->error), wrong,
                 "products[1]: x.offset is 1");
    ASSERT_FAILS(f, pm_record_products(recording, NULL, 2, &f->error), wrong, "products is NULL");
    ASSERT_OK(f, pm_record_products(recording, NULL, 0, &f->error));
}

static void assert_gather_refused(fixture *f, pm_gather gather, const char *words) {
    gather.struct_size = sizeof gather;
    ASSERT_FAILS(f, pm_record_gather(fixture_recording(f), &gather, &f->error), PM_ERROR_ARGUMENT,
                 words);
}

static void wrong_gathers(void **state) {
    fixture *f = fixture_open(state, NULL);
    const pm_weight *weight = zeros(f, M, 1, NULL);
    pm_view y = spare(f);
    pm_buffer *ids = spare(f).buffer;
    assert_gather_refused(f, (pm_gather){0, NULL, {ids, 0, 0}, y, N}, "weight is NULL");
    assert_gather_refused(f, (pm_gather){0, weight, {NULL, 0, 0}, y, N}, "ids.buffer is NULL");
    assert_gather_refused(f, (pm_gather){0, weight, {ids, BYTES - 8, 0}, y, N},
                          "ids needs a buffer");
    assert_gather_refused(f, (pm_gather){0, weight, {ids, 0, 2}, y, N}, "ids.row_stride is 2");
    assert_gather_refused(f, (pm_gather){0, weight, {ids, 0, 0}, y, 33}, "y needs a buffer");
    assert_gather_refused(f, (pm_gather){0, weight, {y.buffer, 0, 0}, y, N}, "y overlaps ids");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(wrong_combinations), ON_CPU(wrong_batches),
        ON_CPU(wrong_views),        ON_CPU(handles_of_another_context),
        ON_CPU(overlaps),           ON_CPU(dependent_products),
        ON_CPU(wrong_gathers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
