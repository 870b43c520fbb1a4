/* The search has two rounds. The first rounds a group on a number of grids, fits a scale and an
 * offset to each result by least squares, and keeps the best. The second tries the nearby scales
 * and offsets that the format can store. */
#include "formats/search.h"

#include <math.h>

/* A round's candidates are tried side by side, which compilers turn into vectors. A strip has room
 * for just as many scales, so one holds the second round's. */
enum { CANDIDATES = PM_STRIP_GROUPS, GRID_SIDE = 4, LARGEST_GROUP = 32 };
enum { LARGEST_F16 = 65504, LARGEST_E4M3_BYTE = 0x7e };
enum { LARGEST_E8M0_BYTE = 252 }; /* that keeps every FP4 level finite */

/* A group's values, divided by their largest magnitude so that no square overflows. */
typedef struct group {
    float values[LARGEST_GROUP];
    uint32_t count;
    double unit; /* that magnitude, or 1 if all are zero */
    float low, high, sum;
} group;

/* A weight is scale * level + offset, in the group's unit. */
typedef struct line {
    double scale, offset;
} line;

/* For each candidate, sums over the group of the nearest level q, of q * q and of q * value. */
typedef struct sums {
    float levels[CANDIDATES], squares[CANDIDATES], products[CANDIDATES];
} sums;

static float clamp(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

static int clamp_integer(long value, int low, int high) {
    return value < low ? low : value > high ? high : (int)value;
}

static group read_group(const float *values, uint32_t count) {
    group read = {.count = count};
    float largest = 0;
    for (uint32_t i = 0; i < count; i++)
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    read.unit = largest > 0 ? largest : 1;
    for (uint32_t i = 0; i < count; i++) {
        float value = read.values[i] = values[i] / (float)read.unit;
        read.low = value < read.low ? value : read.low;
        read.high = value > read.high ? value : read.high;
        read.sum += value;
    }
    return read;
}

/* ---- Rounding ------------------------------------------------------------------------------- */

/* A value's position is value * slope + start. Its whole part is an integer scheme's code, or the
 * index of a table's half step. */
typedef struct ruler {
    float slope[CANDIDATES], start[CANDIDATES], last;
} ruler;

static void mark_ruler(const pm_search *search, line candidate, size_t c, ruler *marks) {
    bool is_table = search->scheme.code == PM_CODE_TABLE;
    double slope = fabs(candidate.scale) > 1e-20 ? (is_table ? 2 : 1) / candidate.scale : 0;
    double middle = is_table ? PM_HALF_STEPS / 2.0 : search->scheme.zero + 0.5;
    marks->slope[c] = (float)slope;
    marks->start[c] = (float)fmax(fmin(middle - candidate.offset * slope, 1e30), -1e30);
    marks->last = is_table ? PM_HALF_STEPS - 1 : search->highest - search->lowest;
}

static inline int position(const ruler *marks, size_t c, float value) {
    return (int)clamp(value * marks->slope[c] + marks->start[c], 0, marks->last);
}

static sums round_group(const pm_search *search, const group *x, const line *candidates) {
    ruler marks;
    for (size_t c = 0; c < CANDIDATES; c++) mark_ruler(search, candidates[c], c, &marks);
    int positions[LARGEST_GROUP][CANDIDATES];
    for (uint32_t i = 0; i < x->count; i++)
        for (size_t c = 0; c < CANDIDATES; c++) positions[i][c] = position(&marks, c, x->values[i]);

    float levels[LARGEST_GROUP][CANDIDATES];
    bool is_table = search->scheme.code == PM_CODE_TABLE;
    for (uint32_t i = 0; i < x->count; i++)
        for (size_t c = 0; c < CANDIDATES; c++)
            levels[i][c] = is_table ? search->nearest_level[positions[i][c]]
                                    : (float)positions[i][c] + search->lowest;

    sums total = {0};
    for (size_t c = 0; c < CANDIDATES; c++) {
        for (uint32_t i = 0; i < x->count; i++) {
            total.levels[c] += levels[i][c];
            total.squares[c] += levels[i][c] * levels[i][c];
            total.products[c] += levels[i][c] * x->values[i];
        }
    }
    return total;
}

/* The candidate with the least squared error. The sum of the values' squares is left out, since it
 * is the same for all. */
static size_t find_best(const group *x, const sums *total, const line *candidates) {
    size_t best = 0;
    double least = INFINITY;
    for (size_t c = 0; c < CANDIDATES; c++) {
        double scale = candidates[c].scale, offset = candidates[c].offset;
        double error = scale * (scale * total->squares[c] - 2 * total->products[c]) +
                       offset * (offset * x->count + 2 * (scale * total->levels[c] - x->sum));
        best = error < least ? c : best;
        least = error < least ? error : least;
    }
    return best;
}

/* ---- The first round: any scale and offset --------------------------------------------------- */

/* Grids whose ends lie up to about a step inside or outside the group's range. */
static line draw_grid(const pm_search *search, const group *x, size_t c) {
    if (search->scheme.has_offset) {
        static const double trims[GRID_SIDE] = {-0.35, 0, 0.3, 0.6};
        double step = (x->high - x->low) / search->highest;
        double low = x->low + trims[c % GRID_SIDE] * step;
        double high = x->high - trims[c / GRID_SIDE] * step;
        return (line){(high - low) / search->highest, low};
    }
    /* The extreme value may go to either end, since a scale may be negative. The lowest level lies
     * further out, so it gets most of the candidates. */
    enum { AT_LOWEST = 10 };
    double extreme = -x->low > x->high ? x->low : x->high;
    double step = 0.4 / (1 << search->scheme.bits);
    if (c < AT_LOWEST) return (line){extreme / (search->lowest * (1 + ((int)c - 6) * step)), 0};
    return (line){extreme / (search->highest * (1 + ((int)c - AT_LOWEST - 2) * step)), 0};
}

/* The two-level formats cannot store a positive offset. */
static line least_squares(const pm_search *search, const group *x, const sums *total, size_t c) {
    double levels = total->levels[c], squares = total->squares[c], products = total->products[c];
    double spread = x->count * squares - levels * levels;
    if (search->scheme.has_offset) {
        double scale = spread > 0 ? (x->count * products - levels * x->sum) / spread : 0;
        double offset = (x->sum - scale * levels) / x->count;
        if (offset <= 0) return (line){scale, offset};
    }
    return (line){squares > 0 ? products / squares : 0, 0};
}

/* The result is in the weights' own unit. */
static line fit_group(const pm_search *search, const group *x) {
    /* These scales are so coarse that the second round tries all that are worth trying. */
    if (search->scheme.scale == PM_SCALE_E8M0 || search->scheme.scale == PM_SCALE_E4M3)
        return (line){fmaxf(-x->low, x->high) * x->unit / search->highest / search->scheme.factor,
                      0};
    line candidates[CANDIDATES];
    for (size_t c = 0; c < CANDIDATES; c++) candidates[c] = draw_grid(search, x, c);
    sums total = round_group(search, x, candidates);
    for (size_t c = 0; c < CANDIDATES; c++) candidates[c] = least_squares(search, x, &total, c);
    line best = candidates[find_best(x, &total, candidates)];
    return (line){best.scale * x->unit, best.offset * x->unit};
}

/* ---- The second round: what the format can store --------------------------------------------- */

static uint16_t to_finite_f16(double value) {
    return pm_f32_to_f16(clamp((float)value, -LARGEST_F16, LARGEST_F16));
}

/* A subnormal f16 is so coarse that rounding down would cut off the largest inner scales. */
static uint16_t to_outer_scale(double value) {
    uint16_t half = to_finite_f16(value);
    return half + (fabs(value) < 0x1p-14 && fabsf(pm_f16_to_f32(half)) < fabs(value));
}

/* The largest scale and the largest offset get the inner ones of the largest magnitude. */
static void set_outer_scales(const pm_search *search, const line *fits, uint32_t groups,
                             pm_strip *strip) {
    line largest = {0};
    for (uint32_t g = 0; g < groups; g++) {
        if (fabs(fits[g].scale) > fabs(largest.scale)) largest.scale = fits[g].scale;
        if (fits[g].offset < largest.offset) largest.offset = fits[g].offset;
    }
    strip->outer_scale = to_outer_scale(largest.scale / search->inner_limit);
    strip->outer_offset = to_outer_scale(fabs(largest.offset / search->inner_limit));
}

static long floor_quotient(double value, uint16_t outer) {
    return outer & 0x7fff ? (long)floor(value / pm_f16_to_f32(outer)) : 0;
}

/* Fills the scales and offsets of `nearby`, which has its outer scales. */
static void list_nearby(const pm_search *search, line fit, pm_strip *nearby) {
    pm_scale_kind kind = search->scheme.scale;
    int limit = search->inner_limit;
    long scale = floor_quotient(fit.scale, nearby->outer_scale);
    long offset = floor_quotient(-fit.offset, nearby->outer_offset);
    int exponent = fit.scale > 0 ? ilogb(fit.scale) + 128 : 0;
    /* An E4M3's bits are those of an f16 that is 256 times smaller, shifted. */
    int e4m3 = to_finite_f16(fit.scale / 256) >> 7;
    for (int c = 0; c < CANDIDATES; c++) {
        int away = c - CANDIDATES / 2, bits;
        if (kind == PM_SCALE_F16) {
            bits = to_finite_f16(fit.scale * (1 + away / 256.0));
        } else if (kind == PM_SCALE_E8M0) {
            bits = clamp_integer(exponent + away, 0, LARGEST_E8M0_BYTE);
        } else if (kind == PM_SCALE_E4M3) {
            /* The extreme value may do better on a lower level, so most of these are larger. */
            bits = clamp_integer(e4m3 + c - 4, 0, LARGEST_E4M3_BYTE);
        } else if (kind == PM_SCALE_INT8) {
            bits = clamp_integer(scale + away + 1, limit, -limit - 1) & 0xff;
        } else {
            bits = clamp_integer(scale + c % GRID_SIDE - 1, 0, limit);
            nearby->offsets[c] = (uint32_t)clamp_integer(offset + c / GRID_SIDE - 1, 0, limit);
        }
        nearby->scales[c] = (uint32_t)bits;
    }
}

static void store_group(const pm_search *search, const group *x, line fit, uint32_t g,
                        pm_strip *strip) {
    const pm_scheme *scheme = &search->scheme;
    pm_strip nearby;
    nearby.outer_scale = strip->outer_scale;
    nearby.outer_offset = strip->outer_offset;
    list_nearby(search, fit, &nearby);
    line candidates[CANDIDATES];
    double factor = scheme->factor / x->unit;
    for (uint32_t c = 0; c < CANDIDATES; c++)
        candidates[c] = (line){pm_strip_scale(scheme, &nearby, c) * factor,
                               pm_strip_offset(scheme, &nearby, c) * factor};
    sums total = round_group(search, x, candidates);
    size_t best = find_best(x, &total, candidates);

    strip->scales[g] = nearby.scales[best];
    if (scheme->has_offset) strip->offsets[g] = nearby.offsets[best];
    ruler marks;
    mark_ruler(search, candidates[best], 0, &marks);
    for (uint32_t i = 0; i < x->count; i++) {
        int at = position(&marks, 0, x->values[i]);
        strip->codes[g * x->count + i] =
            scheme->code == PM_CODE_TABLE ? search->nearest_code[at] : (uint8_t)at;
    }
}

void pm_search_strip(const pm_search *search, const float *values, uint32_t columns,
                     pm_strip *strip) {
    uint32_t width = search->scheme.group, count = columns / width;
    group groups[PM_STRIP_GROUPS];
    line fits[PM_STRIP_GROUPS];
    for (uint32_t g = 0; g < count; g++) {
        groups[g] = read_group(values + (size_t)g * width, width);
        fits[g] = fit_group(search, &groups[g]);
    }
    if (pm_scheme_has_two_levels(&search->scheme)) set_outer_scales(search, fits, count, strip);
    for (uint32_t g = 0; g < count; g++) store_group(search, &groups[g], fits[g], g, strip);
}

/* ---- A format's levels ---------------------------------------------------------------------- */

static void index_table(pm_search *search) {
    const int8_t *table = search->scheme.table;
    for (int step = 0; step < PM_HALF_STEPS; step++) {
        float middle = ((float)step + 0.5f) / 2 - 128;
        int nearest = 0;
        for (int code = 1; code < 1 << search->scheme.bits; code++)
            if (fabsf(table[code] - middle) < fabsf(table[nearest] - middle)) nearest = code;
        search->nearest_code[step] = (uint8_t)nearest;
        search->nearest_level[step] = table[nearest];
    }
    search->lowest = search->nearest_level[0];
    search->highest = search->nearest_level[PM_HALF_STEPS - 1];
}

static float find_largest_weight(const pm_search *search) {
    const pm_scheme *scheme = &search->scheme;
    if (scheme->scale == PM_SCALE_E8M0) return pm_e8m0_to_f32(LARGEST_E8M0_BYTE) * search->highest;
    if (scheme->scale == PM_SCALE_E4M3)
        return pm_e4m3_to_f32(LARGEST_E4M3_BYTE) * scheme->factor * search->highest;
    float scale = LARGEST_F16 * fmaxf(fabsf((float)search->inner_limit), 1);
    /* Negative weights reach only as far as the offset does. */
    return scheme->has_offset ? scale : scale * search->highest;
}

void pm_search_init(pm_search *search, const pm_format *format) {
    const pm_scheme *scheme = &format->scheme;
    search->scheme = *scheme;
    search->inner_limit = format->importer->inner_limit;
    search->lowest = -(float)scheme->zero;
    search->highest = search->lowest + (float)((1u << scheme->bits) - 1);
    if (scheme->code == PM_CODE_TABLE) index_table(search);
    search->largest_weight = find_largest_weight(search);
}
