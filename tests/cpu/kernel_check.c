#include "kernel_check.h"

#include "core/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 13 /* at most: whole groups and a remainder, for every instruction set */ };

/* Extreme data has the largest sums that a kernel's integers must hold. HOSTILE is for kernels that
 * fit x to those: extreme codes, and unrounded x of one sign. OUTLIERS is RANDOM with a few far
 * larger activations, and at times a far larger plain float among the weights. */
typedef enum data_kind {
    RANDOM,
    OUTLIERS,
    LOWEST_CODES,
    HIGHEST_CODES,
    UNROUNDED,
    HOSTILE
} data_kind;

/* Where that weight is. It meets a 0, so the other weights carry the result. */
enum { LARGE_WEIGHT_COLUMN = 1 };

typedef struct trial {
    const pm_cpu_kernels *kernels;
    pm_scheme scheme;
    pm_cpu_form form; /* for the integer kernels */
    pm_tile_plan plan;
    data_kind data;
    pm_dtype x_type;
    size_t tokens;
    pm_tile tile, neighbour; /* which goes before it in a wide kernel */
    float w[PM_TILE_ROWS][PM_TILE_COLUMNS], x[TOKENS][PM_TILE_COLUMNS];
    float offsets[PM_TILE_ROWS][PM_TILE_COLUMNS];
    uint64_t seed;
    size_t faults;
} trial;

static uint32_t next(trial *t, uint32_t bound) {
    t->seed = t->seed * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(t->seed >> 33) % bound;
}

static float next_float(trial *t) { return (float)next(t, 20001) / 1e4f - 1; }

/* Exactly this size, so that a sanitizer sees any access beyond it. */
static void *allocate(size_t size) {
    void *memory = calloc(size, 1);
    if (!memory) abort();
    return memory;
}

static uint32_t next_level(trial *t, pm_scale_kind kind) {
    switch (kind) {
    case PM_SCALE_F16: return pm_f32_to_f16(next_float(t));
    case PM_SCALE_BF16: return pm_f32_to_bf16(next_float(t));
    case PM_SCALE_F32: return pm_f32_bits(next_float(t));
    case PM_SCALE_E8M0: return 120 + next(t, 8);
    case PM_SCALE_UINT4: return next(t, 16);
    default: return next(t, 256);
    }
}

static void make_strip(trial *t, pm_strip *strip) {
    const pm_scheme *scheme = &t->scheme;
    bool dense = pm_scheme_is_dense(scheme);
    *strip = (pm_strip){.outer_scale = pm_f32_to_f16(next_float(t)),
                        .outer_offset = pm_f32_to_f16(next_float(t))};
    data_kind data = t->data == HOSTILE ? LOWEST_CODES + next(t, 2) : t->data;
    pm_dtype type = scheme->code == PM_CODE_F32   ? PM_F32
                    : scheme->code == PM_CODE_F16 ? PM_F16
                                                  : PM_BF16;
    for (size_t i = 0; i < t->plan.columns && dense; i++) {
        pm_store_float(type, strip->words, i,
                       data == HIGHEST_CODES  ? 1
                       : data == LOWEST_CODES ? -1
                                              : next_float(t));
    }
    if (dense && data == OUTLIERS && next(t, 2 * PM_TILE_ROWS) == 0)
        pm_store_float(type, strip->words, LARGE_WEIGHT_COLUMN, 4096);
    for (size_t i = 0; i < t->plan.columns && !dense; i++) {
        uint32_t count = 1u << scheme->bits;
        strip->codes[i] = (uint8_t)(data == LOWEST_CODES    ? 0
                                    : data == HIGHEST_CODES ? count - 1
                                                            : next(t, count));
    }
    for (size_t g = 0; g < t->plan.groups; g++) {
        strip->scales[g] = next_level(t, scheme->scale);
        strip->offsets[g] =
            scheme->zero_bits ? next(t, 1u << scheme->zero_bits) : next_level(t, scheme->scale);
    }
}

/* In steps. Each subblock starts with its largest code, and every other chunk has half the scale.
 */
static float next_in_subblock(trial *t, size_t column) {
    size_t run = t->form.segment < PM_CHUNK_COLUMNS ? 8 : 12,
           place = column % PM_CHUNK_COLUMNS % run;
    float code = place == 0 || place == 2 ? 126
                 : place < 4              ? -(float)next(t, 26)
                                          : (float)next(t, 51) - 25;
    return column / PM_CHUNK_COLUMNS % 2 ? code / 2 : code;
}

/* Unless it is to be unrounded, x survives rounding to 8 bits in any blocks or subblocks. */
static float next_x(trial *t, size_t token, size_t column) {
    float step = ldexpf(token % 2 ? 1 : -1, (int)token - 9), stored;
    if (t->data == OUTLIERS && column == LARGE_WEIGHT_COLUMN) return 0;
    /* The other elements keep their scale, which those in even columns set. */
    if (t->data == OUTLIERS && column % 2 && next(t, 32) == 0)
        return step * (next(t, 2) ? 127 * 64 : -127 * 32);
    if (t->data <= OUTLIERS && t->form.in_subblocks) return step * next_in_subblock(t, column);
    if (t->data <= OUTLIERS && column % PM_SMALLEST_GROUP)
        return step * ((float)next(t, 255) - 127);
    if (t->data < UNROUNDED) return step * 127;
    float value = t->data == HOSTILE ? fabsf(next_float(t)) : next_float(t);
    pm_store_float(t->x_type, &stored, 0, step * value);
    return pm_load_float(t->x_type, &stored, 0);
}

static void fault(trial *t, const char *what, size_t kernel) {
    if (t->faults++ >= 20) return;
    printf("kernel %zu %s: code %d, scale %d, %u bits, group %u, zero %u, %u columns, data %d\n",
           kernel, what, t->scheme.code, t->scheme.scale, t->scheme.bits, t->scheme.group,
           t->scheme.zero, t->plan.columns, t->data);
}

/* Rounding moves each x by at most half a step, which is 1/254 of the token's largest. */
static bool is_right(const trial *t, pm_band_sums *sums, size_t rows, bool rounds) {
    for (size_t token = 0; token < t->tokens; token++) {
        double slack = rounds && t->data >= UNROUNDED ? ldexp(1.0 / 254, (int)token - 9) : 0;
        for (size_t row = 0; row < rows; row++) {
            double sum = 0, allowed = 0;
            for (size_t i = 0; i < t->plan.columns; i++) {
                double w = t->w[row][i], x = t->x[token][i];
                sum += w * x;
                allowed +=
                    1e-5 * (fabs(w) + fabs((double)t->offsets[row][i])) * fabs(x) + slack * fabs(w);
            }
            if (!(fabs(sums[token][row] - sum) <= allowed)) return false;
        }
    }
    return true;
}

/* The trial's band goes last, as it may lack rows. Each band must get the plain kernel's bits. */
static void run_wide(trial *t, pm_kernel kernel, pm_tile_product product) {
    const pm_wide_kernel *wide = &t->kernels->wide[kernel];
    if (!wide->bands) return;
    size_t last = wide->bands - 1, tokens = product.tokens;
    size_t apart = product.packed ? t->plan.bytes + 24 : PM_TILE_ROWS * product.row_bytes;
    size_t own = product.packed ? t->plan.bytes : product.rows * product.row_bytes;
    uint8_t *w = allocate(last * apart + own);
    pm_band_sums *got = allocate(wide->bands * tokens * sizeof *got);
    pm_band_sums *want = allocate(wide->bands * tokens * sizeof *want);
    memcpy(w + last * apart, product.w, own);
    memcpy(want + last * tokens, product.sums, tokens * sizeof *want);
    size_t rows = last * PM_TILE_ROWS + product.rows;
    for (size_t band = 0; band < last; band++) {
        uint8_t *at = w + band * apart;
        if (product.packed) pm_cpu_layout.pack(&t->scheme, t->plan.columns, 0, &t->neighbour, at);
        for (size_t row = 0; row < PM_TILE_ROWS && !product.packed; row++)
            memcpy(at + row * product.row_bytes, t->neighbour.rows[row].words, product.row_bytes);
        for (size_t i = 0; i < tokens; i++) /* sums that earlier tiles left */
            got[band * tokens + i][i] = want[band * tokens + i][i] = next_float(t);
        product.w = at;
        product.rows = PM_TILE_ROWS;
        product.sums = want + band * tokens;
        t->kernels->multiply[kernel](&product);
    }
    product.w = w;
    product.band_bytes = apart;
    product.rows = rows;
    product.sums = got;
    wide->multiply(&product);
    for (size_t row = 0; row < rows; row++)
        for (size_t token = 0; token < tokens; token++) {
            size_t at = row / PM_TILE_ROWS * tokens + token;
            if (got[at][row % PM_TILE_ROWS] != want[at][row % PM_TILE_ROWS])
                fault(t, "differs when wide", kernel);
        }
    free(w), free(got), free(want);
}

static pm_x_tile x_tile_of(const trial *t, const pm_tile_product *product, size_t token) {
    return (pm_x_tile){product->x[token], t->x_type, t->plan.columns};
}

static void run_kernel(trial *t, pm_kernel kernel, pm_tile_product product, pm_band_sums *sums) {
    bool rounds = kernel <= PM_KERNEL_INTEGER_PANEL;
    pm_cpu_form form = rounds ? t->form : pm_cpu_form_of(&t->scheme, PM_DOT_SIGNED);
    size_t size = pm_rounded_size(form.in_subblocks);
    uint8_t *rounded = allocate(t->tokens * size);
    pm_outliers *outliers = allocate(t->tokens * PM_OUTLIER_BYTES);
    for (size_t i = 0; i < t->tokens && rounds; i++)
        t->kernels->round(&form, x_tile_of(t, &product, i), (pm_rounded *)(rounded + i * size),
                          outliers);
    product.outliers = outliers;
    memset(sums, 0, TOKENS * sizeof *sums);
    product.form = &form;
    product.rounded = rounded;
    product.sums = sums;
    t->kernels->multiply[kernel](&product);
    if (kernel == PM_KERNEL_INTEGER_VECTOR) t->kernels->add_outliers(&product);
    if (!is_right(t, sums, product.rows, rounds)) fault(t, "is wrong", kernel);
    run_wide(t, kernel, product);
    free(rounded), free(outliers);
}

/* The vector kernel and the panel kernel after it. */
static void run_twins(trial *t, pm_kernel vector, pm_tile_product product) {
    pm_band_sums first[TOKENS], second[TOKENS];
    run_kernel(t, vector, product, first);
    run_kernel(t, vector + 1, product, second);
    for (size_t i = 0; i < t->tokens * PM_TILE_ROWS; i++)
        if (first[i / PM_TILE_ROWS][i % PM_TILE_ROWS] != second[i / PM_TILE_ROWS][i % PM_TILE_ROWS])
            fault(t, "differs from its twin", vector);
}

/* Half a step is 2^-14 of the largest ordinary weight, which is 1 at most, and under 2^-10 of the
 * largest ordinary x. Zeros and outliers are not rounded. */
static void run_shorts(trial *t, pm_tile_product product) {
    pm_band_sums sums[TOKENS] = {0};
    pm_shorts *rounded = allocate(t->tokens * sizeof *rounded);
    pm_outliers *outliers = allocate(t->tokens * PM_OUTLIER_BYTES);
    for (size_t i = 0; i < t->tokens; i++)
        t->kernels->round_to_shorts(x_tile_of(t, &product, i), rounded + i, outliers);
    product.outliers = outliers;
    product.form = &t->form;
    product.rounded = (const uint8_t *)rounded;
    product.sums = sums;
    t->kernels->multiply[PM_KERNEL_SHORT_PANEL](&product);
    for (size_t i = 0; i < t->tokens * PM_TILE_ROWS; i++) {
        const float *w = t->w[i % PM_TILE_ROWS], *x = t->x[i / PM_TILE_ROWS];
        double sum = 0, sizes = 0, largest = 0, ordinary = ldexp(127, (int)(i / PM_TILE_ROWS) - 9);
        for (size_t j = 0; j < t->plan.columns; j++) {
            sum += (double)w[j] * x[j];
            if (x[j] != 0) sizes += fabsf(w[j]) * 0x1p-10 + 0x1p-14;
            if (fabsf(x[j]) <= ordinary) largest = fmax(largest, fabsf(x[j]));
        }
        if (!(fabs(sums[i / PM_TILE_ROWS][i % PM_TILE_ROWS] - sum) <= sizes * largest))
            fault(t, "is wrong", PM_KERNEL_SHORT_PANEL);
    }
    run_wide(t, PM_KERNEL_SHORT_PANEL, product);
    pm_band_sums alone = {0};
    product.tokens = 1;
    product.sums = &alone;
    *outliers = (pm_outliers){0};
    t->kernels->round_to_shorts(x_tile_of(t, &product, 0), rounded, outliers);
    t->kernels->multiply[PM_KERNEL_SHORT_PANEL](&product);
    for (size_t row = 0; row < PM_TILE_ROWS; row++)
        if (alone[row] != sums[0][row]) fault(t, "differs for a lone token", PM_KERNEL_SHORT_PANEL);
    free(rounded), free(outliers);
}

static void run_unpacked(trial *t, pm_tile_product product) {
    pm_band_sums sums[TOKENS], alone[TOKENS];
    product.packed = false;
    product.rows = PM_TILE_ROWS - 3;
    product.row_bytes = t->plan.columns * t->scheme.bits / 8;
    uint8_t *rows = allocate(product.rows * product.row_bytes);
    for (size_t row = 0; row < product.rows; row++)
        memcpy(rows + row * product.row_bytes, t->tile.rows[row].words, product.row_bytes);
    product.w = rows;
    run_kernel(t, PM_KERNEL_FLOAT_PANEL, product, sums);
    size_t tokens = t->tokens;
    t->tokens = product.tokens = 1;
    run_kernel(t, PM_KERNEL_FLOAT_PANEL, product, alone);
    for (size_t row = 0; row < product.rows; row++)
        if (alone[0][row] != sums[0][row])
            fault(t, "differs for a lone token", PM_KERNEL_FLOAT_PANEL);
    t->tokens = product.tokens = tokens;
    run_kernel(t, PM_KERNEL_FLOAT_DOTS, product, sums);
    free(rows);
}

static void run_trial(trial *t) {
    size_t columns = t->plan.columns;
    for (size_t row = 0; row < PM_TILE_ROWS; row++) {
        make_strip(t, &t->neighbour.rows[row]);
        make_strip(t, &t->tile.rows[row]);
        pm_strip_values(&t->scheme, &t->tile.rows[row], t->plan.columns, t->w[row]);
        for (uint32_t i = 0; i < columns; i++)
            t->offsets[row][i] = pm_strip_offset(&t->scheme, &t->tile.rows[row],
                                                 i / pm_scheme_strip_group(&t->scheme));
    }
    uint8_t *band = allocate(t->plan.bytes);
    pm_cpu_layout.pack(&t->scheme, columns, 0, &t->tile, band);
    char *x[TOKENS];
    for (size_t token = 0; token < t->tokens; token++) {
        x[token] = allocate(columns * pm_dtype_size(t->x_type));
        for (size_t i = 0; i < columns; i++) {
            t->x[token][i] = next_x(t, token, i);
            pm_store_float(t->x_type, x[token], i, t->x[token][i]);
        }
    }
    pm_tile_product product = {.plan = &t->plan,
                               .w = band,
                               .packed = true,
                               .rows = PM_TILE_ROWS,
                               .tokens = t->tokens,
                               .x = (const char *const *)x,
                               .x_type = t->x_type};
    pm_band_sums sums[TOKENS];
    if (t->scheme.code <= PM_CODE_TABLE && pm_cpu_can_round(&t->form, columns))
        run_twins(t, PM_KERNEL_INTEGER_VECTOR, product);
    if (pm_scheme_is_dense(&t->scheme)) {
        run_twins(t, PM_KERNEL_FLOAT_VECTOR, product);
        run_unpacked(t, product);
        if (t->kernels->multiply[PM_KERNEL_SHORT_PANEL]) run_shorts(t, product);
    }
    if (t->data == RANDOM) run_kernel(t, PM_KERNEL_FLOAT_PANEL, product, sums);
    if (t->data == UNROUNDED) run_kernel(t, PM_KERNEL_FLOAT_DOTS, product, sums);
    for (size_t token = 0; token < t->tokens; token++) free(x[token]);
    free(band);
}

static void check_scheme(trial *t, pm_scheme scheme) {
    const pm_dtype types[] = {PM_F32, PM_F32, PM_F16, PM_BF16};
    t->scheme = scheme;
    t->scheme.factor = 1;
    t->form = pm_cpu_form_of(&t->scheme, t->kernels->dot);
    data_kind last = t->form.in_subblocks || pm_scheme_is_dense(&scheme) ? HOSTILE : UNROUNDED;
    for (t->data = RANDOM; t->data <= last; t->data++) {
        size_t columns = next(t, 2) ? PM_TILE_COLUMNS : 1 + next(t, PM_TILE_COLUMNS);
        /* Among too few columns, large elements are no outliers. */
        if (t->data == OUTLIERS) columns = pm_max(columns, 4 * PM_CHUNK_COLUMNS + 5);
        /* Five equal elements in a subblock would not survive rounding. */
        if (t->form.in_subblocks && t->data > OUTLIERS && t->data < UNROUNDED)
            columns += columns % 2;
        t->plan = pm_plan_tile(&scheme, columns);
        t->tokens = 2 + next(t, TOKENS - 1);
        t->x_type = types[next(t, PM_COUNT(types))];
        run_trial(t);
    }
    /* A lone token of plain floats takes another path if its columns fill vectors or cache lines.
     */
    for (size_t columns = 8; pm_scheme_is_dense(&scheme) && columns <= 96; columns += 8) {
        t->data = RANDOM;
        t->plan = pm_plan_tile(&scheme, columns);
        run_trial(t);
    }
}

/* The codes with each kind of scale, also in pairings that no format has yet. */
static void check_codes(trial *t, pm_scheme scheme) {
    for (scheme.scale = PM_SCALE_F16; scheme.scale <= PM_SCALE_UINT4; scheme.scale++) {
        const uint32_t groups[] = {16, 32, 16, 32, 64, 128, 256, 0};
        scheme.group = groups[next(t, PM_COUNT(groups))];
        scheme.has_offset =
            scheme.scale >= PM_SCALE_UINT8 || (scheme.scale <= PM_SCALE_F32 && next(t, 2));
        check_scheme(t, scheme);
    }
}

static void check_finish(trial *t, pm_epilogue epilogue, pm_dtype type, size_t rows) {
    pm_job job = {.m = rows,
                  .w.scheme.factor = 0.5f,
                  .y.type = type,
                  .bias.type = type,
                  .extra.type = type,
                  .epilogue = epilogue};
    size_t size = rows * pm_dtype_size(type);
    char *y = allocate(size), *bias = allocate(size), *extra = allocate(size);
    pm_band_sums sums = {0};
    for (size_t i = 0; i < rows; i++) {
        sums[i] = 4 + next_float(t);
        pm_store_float(type, bias, i, next_float(t));
        pm_store_float(type, extra, i, next_float(t) * (type == PM_F32 ? 80.0f : 0.5f));
    }
    pm_token_rows token = {y, bias, epilogue ? extra : NULL, job.w.scheme.factor};
    t->kernels->finish(&job, &token, 0, sums);
    for (size_t i = 0; i < rows; i++) {
        double want = sums[i] / 2.0 + pm_load_float(type, bias, i),
               other = pm_load_float(type, extra, i);
        if (epilogue)
            want = epilogue == PM_EPILOGUE_ADD ? want + other : want * other / (1 + exp(-other));
        double allowed = fabs(want) * (type == PM_F32 ? 1e-6 : 0x1p-8) +
                         (epilogue == PM_EPILOGUE_ADD ? 1e-6 : 0);
        if (!(fabs(pm_load_float(type, y, i) - want) <= allowed))
            fault(t, "finishes wrongly", PM_KERNELS);
    }
    free(y), free(bias), free(extra);
}

size_t count_kernel_faults(const pm_cpu_kernels *kernels) {
    trial *t = allocate(sizeof *t);
    t->kernels = kernels;
    for (uint32_t bits = 1; bits <= 8; bits += bits == 6 ? 2 : 1) {
        check_codes(t, (pm_scheme){.bits = bits});
        check_codes(t, (pm_scheme){.bits = bits, .zero = 1u << (bits - 1)});
        if (bits != 4 && bits != 8) continue;
        check_scheme(t, (pm_scheme){.scale = bits == 4 ? PM_SCALE_F16 : PM_SCALE_BF16,
                                    .bits = bits,
                                    .group = 32,
                                    .zero_bits = bits,
                                    .has_offset = true});
    }
    /* Each side of the sizes at which 16-bit sums get shorter, and then give way. */
    const int8_t sizes[] = {16, 17, 32, 33, 127};
    for (uint32_t i = 0; i < 2 * PM_COUNT(sizes); i++) {
        pm_scheme scheme = {.code = PM_CODE_TABLE, .bits = 1 + i % 4};
        int8_t size = sizes[i / 2];
        for (size_t code = 0; code < 1u << scheme.bits; code++)
            scheme.table[code] = (int8_t)(2 * size * (int)code / ((1 << scheme.bits) - 1) - size);
        check_codes(t, scheme);
    }
    check_scheme(t,
                 (pm_scheme){.code = PM_CODE_E4M3, .scale = PM_SCALE_E8M0, .bits = 8, .group = 32});
    const pm_dtype types[] = {PM_F32, PM_F16, PM_BF16};
    for (size_t i = 0; i < PM_COUNT(types); i++) {
        check_scheme(t, pm_dense_scheme(types[i]));
        for (pm_epilogue e = PM_EPILOGUE_NONE; e <= PM_EPILOGUE_GLU; e++) {
            check_finish(t, e, types[i], PM_TILE_ROWS);
            check_finish(t, e, types[i], 11);
        }
    }
    size_t faults = t->faults;
    free(t);
    return faults;
}
