/* The contract of the CPU's kernels. They allocate nothing, start no thread, take pointers at any
 * alignment, and read no byte outside their operands. */
#ifndef PM_BACKENDS_CPU_KERNELS_H
#define PM_BACKENDS_CPU_KERNELS_H

#include "backends/cpu/layout.h"

/* How an instruction set multiplies bytes. */
typedef enum pm_dot_kind {
    PM_DOT_SIGNED,   /* four signed weights into 32 bits */
    PM_DOT_UNSIGNED, /* four unsigned weights into 32 bits */
    PM_DOT_PAIRS     /* two unsigned weights into 16 bits */
} pm_dot_kind;

/* A scheme as the kernels see it. They multiply operands, which are bytes worth T(code) + bias. A
 * segment is the 16 or 32 columns that are summed before a scale is applied. */
typedef struct pm_cpu_form {
    pm_scheme scheme;
    uint8_t operands[16]; /* of a table's codes */
    uint8_t flip;         /* turns an 8-bit code into its operand */
    int32_t bias;
    int32_t excess; /* with subblocks: what is added to the bias to centre the 16-bit sums */
    uint32_t segment;
    uint32_t group_shift; /* from a segment's index to its group's */
    bool two_levels;      /* if cleared, the scheme's two levels are multiplied out */
    bool paired;          /* a segment's sums fit in 16 bits, two for each row */
    bool in_subblocks; /* they do not, though the dot kind has no better: see kernels/subblocks.h */
} pm_cpu_form;

pm_cpu_form pm_cpu_form_of(const pm_scheme *scheme, pm_dot_kind dot);

/* One subblock may be rounded three times as coarsely as a block. It takes a chunk's worth of them
 * in a tile to be as precise. */
static inline bool pm_cpu_can_round(const pm_cpu_form *form, uint64_t k) {
    return !form->in_subblocks || (k - 1) % PM_TILE_COLUMNS + 1 >= PM_CHUNK_COLUMNS;
}

/* One token's 256 columns, rounded to 8 bits: with one scale for weights of two levels, so that
 * sums stay integers throughout, and otherwise with one for each segment. */
typedef struct pm_rounded {
    float scales[PM_STRIP_GROUPS];
    float totals[PM_STRIP_GROUPS];    /* each segment's sum, for the weights' offsets */
    uint32_t starts[PM_STRIP_GROUPS]; /* what its integer sum starts from, to cancel the bias */
    int8_t codes[PM_TILE_COLUMNS];
} pm_rounded;

enum { PM_TILE_CHUNKS = PM_TILE_COLUMNS / PM_CHUNK_COLUMNS, PM_MOST_INTERVALS = 4 };

/* The same for a form with subblocks. Its head has one scale, starts that cancel the excess, and
 * codes as [step][chunk][4]. */
typedef struct pm_rounded_subblocks {
    pm_rounded head;
    uint32_t starts[PM_MOST_INTERVALS][PM_TILE_CHUNKS], factors[PM_MOST_INTERVALS][PM_TILE_CHUNKS];
} pm_rounded_subblocks;

static inline size_t pm_rounded_size(bool in_subblocks) {
    return in_subblocks ? sizeof(pm_rounded_subblocks) : sizeof(pm_rounded);
}

/* One token's 256 columns, rounded to 16 bits. */
typedef struct pm_shorts {
    int16_t codes[PM_TILE_COLUMNS];
    float scale;
} pm_shorts;

/* An activation that is multiplied in floats, while a 0 is rounded in its place. */
typedef struct pm_outlier {
    float value;
    uint16_t token, column;
} pm_outlier;

/* The outliers of one tile of several tokens. Rounding appends a token's, and counts the token.
 * They share one list, because a loop over each token's few would be mispredicted every time. */
typedef struct pm_outliers {
    uint32_t count, tokens;
    pm_outlier entries[];
} pm_outliers;

/* Of one token's tile. Any more than that are too many to be outliers, and are rounded. */
enum { PM_MOST_OUTLIERS = 47 };

/* A list takes this much for each of its tokens. */
enum { PM_OUTLIER_BYTES = sizeof(pm_outliers) + PM_MOST_OUTLIERS * sizeof(pm_outlier) };

/* One token's part of a tile, as the caller gave it. */
typedef struct pm_x_tile {
    const char *x;
    pm_dtype type;
    uint32_t columns;
} pm_x_tile;

/* The packed weights that a kernel fetches while it works, which need not exist. From `at` to `end`
 * in steps, it fetches PM_FETCH_LINES lines that lie `stride` apart. */
enum { PM_FETCH_LINES = 4 };

typedef struct pm_fetch {
    uintptr_t at, end;
    size_t step, stride;
} pm_fetch;

/* The same for unpacked weights, of which a kernel fetches as many bytes as it reads. It starts at
 * `place` in the row that lies `ahead` of w, and takes `length` bytes of each row. */
typedef struct pm_row_fetch {
    size_t ahead, place, length;
} pm_row_fetch;

typedef float pm_band_sums[PM_TILE_ROWS];

/* One tile times some tokens, to be added to their sums. A wide kernel takes that tile of several
 * bands, and its sums are [band][token]. */
typedef struct pm_tile_product {
    const pm_cpu_form *form;
    const pm_tile_plan *plan;
    size_t whole_tiles; /* for PM_KERNEL_FLOAT_DOTS: more tiles, before that of `plan` */
    const uint8_t *w;
    size_t band_bytes;
    pm_fetch fetch;
    size_t row_bytes; /* if w is not packed */
    pm_row_fetch row_fetch;
    bool packed;
    size_t rows, tokens;
    const uint8_t *rounded;      /* for integer kernels: a pm_rounded or the like for each token */
    const pm_outliers *outliers; /* and what rounding set aside */
    const char *const *x;        /* for float kernels: each token's row, */
    size_t x_offset;             /* and the tile's place in it, in bytes */
    pm_dtype x_type;
    pm_band_sums *sums;
} pm_tile_product;

/* One token's rows of the operands that finish a product. bias and extra may be NULL. */
typedef struct pm_token_rows {
    char *y;
    const char *bias, *extra;
    float factor; /* of the token's matrix */
} pm_token_rows;

typedef enum pm_kernel {
    PM_KERNEL_INTEGER_VECTOR, /* decodes in registers, anew for each token */
    PM_KERNEL_INTEGER_PANEL,  /* expands the tile once, for two tokens or more; gives the same bits
                               */
    PM_KERNEL_SHORT_PANEL,    /* for packed dense weights, in 16-bit integers; may be NULL */
    PM_KERNEL_FLOAT_VECTOR,   /* for packed dense weights */
    PM_KERNEL_FLOAT_PANEL,    /* gives the float vector kernel's bits */
    PM_KERNEL_FLOAT_DOTS,     /* its lanes run along k, so it neither pads nor transposes rows */
    PM_KERNELS
} pm_kernel;

enum { PM_MOST_DOTS_TILES = 16 };

/* Where one vector holds a whole band, loading an activation takes as long as multiplying by it. A
 * wide kernel shares each load among several bands, and gives the bits of the plain one. */
typedef struct pm_wide_kernel {
    void (*multiply)(const pm_tile_product *product);
    size_t bands;
    double speedup; /* of its multiplications, for the cost model */
} pm_wide_kernel;

typedef struct pm_cpu_kernels {
    pm_dot_kind dot;
    double integer_macs, float_macs; /* that one instruction does, for the cost model */
    double transposing_ops;          /* the same model's, for one unpacked weight */
    void (*round)(const pm_cpu_form *form, pm_x_tile x, pm_rounded *rounded, pm_outliers *outliers);
    void (*round_to_shorts)(pm_x_tile x, pm_shorts *rounded, pm_outliers *outliers);
    void (*multiply[PM_KERNELS])(const pm_tile_product *product);
    pm_wide_kernel wide[PM_KERNELS]; /* zero where there is none */
    /* The integer vector kernel leaves its outliers to this, which takes `rows` of any number of
     * bands. For one band alone, the loop over so few would cost more than their products. */
    void (*add_outliers)(const pm_tile_product *product);
    /* Applies the factor, the bias and the epilogue to one band, and stores it. */
    void (*finish)(const pm_job *job, const pm_token_rows *token, size_t first_row,
                   const float *sums);
} pm_cpu_kernels;

/* Each overrides the entries that it does better. It may be called only if the processor has the
 * feature, and is false if the compiler lacked it. */
typedef bool pm_install_fn(pm_cpu_kernels *kernels);
pm_install_fn pm_install_portable, pm_install_avx2, pm_install_avx_vnni, pm_install_avx512_vnni,
    pm_install_dotprod, pm_install_i8mm;

#define PM_NOT_COMPILED(install)                                                                   \
    bool install(pm_cpu_kernels *kernels) {                                                        \
        (void)kernels;                                                                             \
        return false;                                                                              \
    }

/* The pm_feature bits that the processor and the system support. */
uint64_t pm_cpu_features(void);
/* Fills the table with the best that is not disabled, and returns the features that it uses. */
uint64_t pm_cpu_choose_kernels(uint64_t disabled, pm_cpu_kernels *kernels);

#endif
