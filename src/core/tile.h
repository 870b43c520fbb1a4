/* The canonical tile: the one meaning of all formats, and all that a back end knows of them.
 *
 *     w = factor * (S * T(code) + O)
 *
 * S and O belong to a group of consecutive weights in a row. */
#ifndef PM_CORE_TILE_H
#define PM_CORE_TILE_H

#include "packmul.h"

enum {
    PM_TILE_ROWS = 16,     /* a matrix fragment's height, and one AVX-512 register of sums */
    PM_TILE_COLUMNS = 256, /* the span of a two-level format's outer scale */
    PM_SMALLEST_GROUP = 16,
    PM_STRIP_GROUPS = PM_TILE_COLUMNS / PM_SMALLEST_GROUP
};

/* What T is. */
typedef enum pm_code_kind {
    PM_CODE_INTEGER, /* code - zero, of 1 to 6 or 8 bits; codes are unsigned */
    PM_CODE_TABLE,   /* table[code], of 1 to 4 bits */
    PM_CODE_E4M3,    /* pm_e4m3_to_f32(code) */
    PM_CODE_F16,     /* the three dense kinds have no scale */
    PM_CODE_BF16,
    PM_CODE_F32
} pm_code_kind;

/* What a strip's scales[] and offsets[] hold the bits of. */
typedef enum pm_scale_kind {
    PM_SCALE_NONE,
    PM_SCALE_F16,
    PM_SCALE_BF16,
    PM_SCALE_F32,
    PM_SCALE_E8M0, /* pm_e8m0_to_f32(); never with offsets */
    PM_SCALE_E4M3, /* pm_e4m3_to_f32(); never with offsets */
    /* Two levels: S = outer_scale * scale and O = -(outer_offset * offset). */
    PM_SCALE_INT8,  /* signed; never with offsets */
    PM_SCALE_UINT8, /* always with offsets */
    PM_SCALE_UINT4  /* always with offsets */
} pm_scale_kind;

/* How a vector of codes may differ from its entry in a codebook. */
typedef enum pm_variation {
    PM_VARIATION_SIGNS,      /* each code's top bit negates its T, which is from 1 to 63 */
    PM_VARIATION_EVEN_SIGNS, /* likewise, and an even count of every eight codes has it */
    /* With these two, the entries' codes 0, 1 and 2 have a T of -7, 1 and 9. */
    PM_VARIATION_LOWERED, /* the whole vector may have the top bit, which takes 2 from T */
    PM_VARIATION_MIRRORED /* a group whose scale is negative has 2 - code */
} pm_variation;

/* A scheme with a codebook has only its vectors among its codes, so a layout may store indices in
 * their place. It has PM_SCALE_INT8, with groups of 16 or 32 and odd scales from 1 to 31, or from
 * -15 to 15 if it mirrors. Rows are whole strips. */
typedef struct pm_codebook {
    const uint64_t *entries; /* a byte for each code, the first one lowest */
    uint32_t length;         /* of a vector: 8, or 4 with signs */
    uint32_t index_bits;     /* from 8 to 11 */
    pm_variation variation;
} pm_codebook;

typedef struct pm_scheme {
    pm_code_kind code;
    pm_scale_kind scale;
    uint32_t bits;
    uint32_t group; /* a power of two from 16 to 256, or 0: the whole row, or no scale */
    uint32_t zero;  /* 0 or a power of two, at most 2^(bits - 1) */
    /* If it is 4 or 8, offsets[] holds zero points of that many bits, and O = -(S * zero point).
     * The scales then have 16 bits, so that O and the weights are exact in f32. */
    uint32_t zero_bits;
    bool has_offset;
    /* The factor is a divisor of S, which is E4M3. Only those who need exact values see this: the
     * scheme of a product has the reciprocal. */
    bool divides;
    bool is_ternary; /* no code is above 2, and a row is whole strips with one f16 scale each */
    int8_t table[16];
    float factor;
    const pm_codebook *codebook; /* or NULL */
} pm_scheme;

/* Up to 256 columns of one row, from a multiple of 256. Everything past the row's end is zero bits,
 * which decode to finite values. A whole-row scale is repeated in scales[0] of every strip. */
typedef struct pm_strip {
    union {
        uint8_t codes[PM_TILE_COLUMNS];
        uint16_t halves[PM_TILE_COLUMNS]; /* PM_CODE_F16 and PM_CODE_BF16 */
        uint32_t words[PM_TILE_COLUMNS];  /* PM_CODE_F32 */
    };
    /* With a codebook, each vector's entry. An import gives them besides the codes, and so does the
     * unpacking of a layout that stores them. */
    uint16_t indices[PM_TILE_COLUMNS / 4];
    uint32_t scales[PM_STRIP_GROUPS], offsets[PM_STRIP_GROUPS]; /* bits, zero-extended */
    uint16_t outer_scale, outer_offset;                         /* f16 bits */
} pm_strip;

/* Rows past the matrix's end are zero bits too. */
typedef struct pm_tile {
    pm_strip rows[PM_TILE_ROWS];
} pm_tile;

static inline bool pm_scheme_is_dense(const pm_scheme *scheme) {
    return scheme->code >= PM_CODE_F16;
}

static inline bool pm_scheme_has_two_levels(const pm_scheme *scheme) {
    return scheme->scale >= PM_SCALE_INT8;
}

/* Whether offsets[] holds numbers of the scales' kind. */
static inline bool pm_scheme_stores_offsets(const pm_scheme *scheme) {
    return scheme->has_offset && !scheme->zero_bits;
}

/* The same weights, to within a rounding, with a factor that multiplies. */
static inline pm_scheme pm_scheme_multiplying(pm_scheme scheme) {
    if (scheme.divides) scheme.factor = 1 / scheme.factor;
    scheme.divides = false;
    return scheme;
}

/* The columns of a strip that one entry of scales[] covers. */
static inline uint32_t pm_scheme_strip_group(const pm_scheme *scheme) {
    return scheme->group ? scheme->group : PM_TILE_COLUMNS;
}

pm_scheme pm_dense_scheme(pm_dtype type);

/* S and O of one group, without the factor. Both are exact in f32. */
float pm_strip_scale(const pm_scheme *scheme, const pm_strip *strip, uint32_t group);
float pm_strip_offset(const pm_scheme *scheme, const pm_strip *strip, uint32_t group);

/* The first `columns` weights. This defines their exact values: in f32, (S * factor) * T, rounded,
 * plus O * factor if the scheme has offsets, with no fused multiply-add. Dense weights have an S
 * of 1. A scheme that divides has S / factor there. A zero point is subtracted from T instead. */
void pm_strip_values(const pm_scheme *scheme, const pm_strip *strip, uint32_t columns,
                     float *values);

#endif
