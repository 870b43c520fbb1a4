/* Every format against the library that owns it. */
#include "sample.h"

#include "core/numbers.h"
#include "formats/importer.h"

#include <math.h>

static void check_values(const sample *record, void *user) {
    (void)user;
    float *values = tensor_values(&record->tensor);
    assert_sample_values(record, values);
    free(values);
}

static void values_are_the_librarys(void **state) {
    (void)state;
    for_each_sample(check_values, NULL);
}

static void assert_zero_past_the_end(const pm_scheme *scheme, const pm_strip *strip,
                                     uint32_t columns) {
    size_t size = pm_divide_up(scheme->bits, 8);
    for (size_t i = columns * size; i < PM_TILE_COLUMNS * size; i++)
        assert_int_equal(((const uint8_t *)strip->words)[i], 0);
    if (pm_scheme_is_dense(scheme)) return;
    uint32_t width = pm_scheme_strip_group(scheme);
    for (size_t g = pm_divide_up(columns, width); g < PM_TILE_COLUMNS / width; g++) {
        assert_int_equal(strip->scales[g], 0);
        if (scheme->has_offset) assert_int_equal(strip->offsets[g], 0);
    }
}

/* Back ends pack fields at their stated widths, so a stray high bit would spoil a neighbour. */
static void assert_fields_fit(const pm_scheme *scheme, const pm_strip *strip) {
    if (pm_scheme_is_dense(scheme)) return;
    static const uint32_t scale_bits[] = {
        [PM_SCALE_F16] = 16, [PM_SCALE_BF16] = 16, [PM_SCALE_F32] = 32,  [PM_SCALE_E8M0] = 8,
        [PM_SCALE_E4M3] = 8, [PM_SCALE_INT8] = 8,  [PM_SCALE_UINT8] = 8, [PM_SCALE_UINT4] = 4};
    uint64_t codes = 0, scales = 0;
    for (size_t i = 0; i < PM_TILE_COLUMNS; i++) codes |= strip->codes[i];
    for (size_t g = 0; g < PM_TILE_COLUMNS / pm_scheme_strip_group(scheme); g++)
        scales |= strip->scales[g] | (scheme->has_offset ? strip->offsets[g] : 0);
    assert_int_equal(codes >> scheme->bits, 0);
    assert_int_equal(scales >> scale_bits[scheme->scale], 0);
}

/* Last strip first, so that an exporter that writes past its own would show. */
static void copy_through_strips(const tensor *from, const tensor *to) {
    pm_shape shape;
    assert_succeeds(pm_shape_read(&from->desc, &shape, &error));
    uint64_t strips = pm_divide_up(shape.k, PM_TILE_COLUMNS);
    for (uint64_t i = shape.m * strips; i-- > 0;) {
        pm_place place = {shape.m, i / strips, i % strips * PM_TILE_COLUMNS};
        pm_strip strip;
        memset(&strip, 0xff, sizeof strip);
        pm_import_strip(&shape, &from->source, place, &strip);
        assert_zero_past_the_end(&shape.format.scheme, &strip, pm_strip_columns(&shape, place));
        assert_fields_fit(&shape.format.scheme, &strip);
        pm_export_strip(&shape, &strip, place, &to->target);
    }
}

static void check_export(const sample *record, void *user) {
    (void)user;
    tensor copy = tensor_like(&record->tensor);
    copy_through_strips(&record->tensor, &copy);
    assert_sample_copy(record, &copy);
    free_tensor(&copy);
}

static void exports_give_the_source_back(void **state) {
    (void)state;
    for_each_sample(check_export, NULL);
}

static bool is_searched(const char *format) {
    static const char *const names[] = {"q4_K",  "q5_K",  "q6_K",      "iq4_nl",   "iq4_xs",
                                        "mxfp4", "nvfp4", "mlx_mxfp4", "mlx_nvfp4"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        if (strcmp(format, names[i]) == 0) return true;
    }
    return false;
}

static bool has_quantizer(const char *format) {
    static const char *const prefixes[] = {"f32",  "f16",  "bf16", "q4_0",       "q4_1",
                                           "q5_0", "q5_1", "q8_0", "mlx_affine", "et_"};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
        if (strncmp(format, prefixes[i], strlen(prefixes[i])) == 0) return true;
    }
    return false;
}

static void check_quantizer(const sample *record, void *user) {
    (void)user;
    if (record->is_noise || is_searched(record->tensor.desc.format)) return;
    tensor ours = tensor_like(&record->tensor);
    float *input = sample_input(record);
    pm_status status = pm_quantize(&ours.desc, input, &ours.target, NULL);
    assert_int_equal(status, has_quantizer(ours.desc.format) ? PM_OK : PM_ERROR_UNSUPPORTED);
    if (status == PM_OK && !same_bytes(&ours, &record->tensor))
        fail_msg("%s: the quantized bytes differ from its library's", ours.desc.format);
    free(input);
    free_tensor(&ours);
}

static void quantizers_write_the_librarys_bytes(void **state) {
    (void)state;
    for_each_sample(check_quantizer, NULL);
}

static double squared_error(const float *values, const float *input, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += pow((double)values[i] - input[i], 2);
    return sum;
}

/* The rows are tiny, huge, one-sided, heavy-tailed, zero and constant. The libraries clip NVFP4's
 * huge row, where we refuse it. A row that they store almost exactly may be off by the rounding of
 * an f16 scale. */
static void check_search(const sample *record, void *user) {
    (void)user;
    const pm_weight_desc *desc = &record->tensor.desc;
    if (record->is_noise || !is_searched(desc->format)) return;
    float *input = sample_input(record), *theirs = tensor_values(&record->tensor);
    tensor ours = new_tensor(describe(desc->format, 1, desc->k));
    ours.desc.global_scale = desc->global_scale;
    for (size_t row = 0; row < desc->m; row++) {
        const float *given = input + row * desc->k;
        double largest = 0, limit = desc->global_scale ? desc->global_scale : 448 * 6;
        for (size_t c = 0; c < desc->k; c++) largest = fmax(largest, fabsf(given[c]));
        bool fits = !strstr(desc->format, "nvfp4") || largest <= limit;
        assert_int_equal(pm_quantize(&ours.desc, given, &ours.target, NULL),
                         fits ? PM_OK : PM_ERROR_ARGUMENT);
        if (!fits) continue;
        float *values = tensor_values(&ours);
        double error = squared_error(values, given, desc->k);
        double allowed = 1.02 * squared_error(theirs + row * desc->k, given, desc->k) +
                         (double)desc->k * pow(largest * 0x1p-11, 2);
        if (!(error <= allowed))
            fail_msg("%s, row %zu: the error is %g, above %g", desc->format, row, error, allowed);
        free(values);
    }
    free_tensor(&ours);
    free(theirs);
    free(input);
}

static void searches_come_as_close_as_the_libraries(void **state) {
    (void)state;
    for_each_sample(check_search, NULL);
}

enum { MOST_NAMES = 128 };

static void note_format(const sample *record, void *user) {
    unsigned *kinds = user;
    for (size_t i = 0; i < MOST_NAMES && pm_format_name(i); i++) {
        if (strcmp(pm_format_name(i), record->tensor.desc.format) == 0)
            kinds[i] |= 1u << record->is_noise;
    }
}

static void every_listed_format_has_fixtures(void **state) {
    (void)state;
    unsigned kinds[MOST_NAMES] = {0};
    assert_null(pm_format_name(MOST_NAMES));
    for_each_sample(note_format, kinds);
    for (size_t i = 0; pm_format_name(i); i++) {
        if (kinds[i] != 3) fail_msg("%s lacks a quantized or a noise fixture", pm_format_name(i));
    }
}

static void zero_strips_export_as_zeros(void **state) {
    (void)state;
    const char *format;
    for (size_t i = 0; (format = pm_format_name(i)); i++) {
        tensor zeros = new_tensor(describe(format, 1, columns_for(format, 257)));
        pm_shape shape;
        assert_succeeds(pm_shape_read(&zeros.desc, &shape, &error));
        static const pm_strip strip;
        for (uint64_t column = 0; column < shape.k; column += PM_TILE_COLUMNS)
            pm_export_strip(&shape, &strip, (pm_place){1, 0, column}, &zeros.target);
        float *values = tensor_values(&zeros);
        for (size_t c = 0; c < shape.k; c++) {
            if (values[c] != 0) fail_msg("%s: column %zu is %g", format, c, values[c]);
        }
        free(values);
        free_tensor(&zeros);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_are_the_librarys),
        cmocka_unit_test(exports_give_the_source_back),
        cmocka_unit_test(quantizers_write_the_librarys_bytes),
        cmocka_unit_test(searches_come_as_close_as_the_libraries),
        cmocka_unit_test(every_listed_format_has_fixtures),
        cmocka_unit_test(zero_strips_export_as_zeros),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
