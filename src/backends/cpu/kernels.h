/* The contract of the CPU's kernels. They allocate nothing, start no thread, take pointers at any
 * alignment, and read no byte outside their operands. */
#ifndef PM_BACKENDS_CPU_KERNELS_H
#define PM_BACKENDS_CPU_KERNELS_H

#include "backends/cpu/layout.h"

/* How an instruction set multiplies bytes. */
typedef enum pm_dot_kind {
    PM_DOT_SIGNED,   /* four signed weights into 32 bits */
    PM_DOT_UNSIGNED, /* four unsigned weights into 32 bits */
    PM_DOT_PAIRS     /* two unsigned weights into 16 bits, or two of 16 bits into 32 */
} pm_dot_kind;

/* A scheme as the kernels see it. They multiply operands, which are bytes worth T(code) + bias. A
 * segment is the 16 or 32 columns that are summed before a scale is applied. */
typedef struct pm_cpu_form {
    pm_scheme scheme;
    uint8_t operands[16]; /* of a table's codes */
    uint8_t flip;         /* turns an 8-bit code into its operand */
    int32_t bias;
    uint32_t segment;
    uint32_t group_shift; /* from a segment's index to its group's */
    bool two_levels;      /* if cleared, the scheme's two levels are multiplied out */
    bool paired;          /* a segment's sums fit in 16 bits, two for each row */
    bool wide; /* they do not, though the dot kind has no better, so x is held in 16 bits */
} pm_cpu_form;

pm_cpu_form pm_cpu_form_of(const pm_scheme *scheme, pm_dot_kind dot);

/* One token's 256 columns, rounded to 8 bits: with one scale for weights of two levels, so that
 * sums stay integers throughout, and otherwise with one for each segment. */
typedef struct pm_rounded {
    float scales[PM_STRIP_GROUPS];
    float totals[PM_STRIP_GROUPS];    /* each segment's sum, for the weights' offsets */
    uint32_t starts[PM_STRIP_GROUPS]; /* what its integer sum starts from, to cancel the bias */
    uint8_t codes[];                  /* int8_t; if wide, int16_t in the order 0, 2, 1, 3 */
} pm_rounded;

/* Wide codes are followed by other starts, for the panel kernel. */
enum { PM_CROSSED_STARTS = PM_TILE_COLUMNS * sizeof(int16_t) };

static inline size_t pm_rounded_size(bool wide) {
    return sizeof(pm_rounded) +
           (wide ? PM_CROSSED_STARTS + PM_STRIP_GROUPS * sizeof(uint32_t) : PM_TILE_COLUMNS);
}

typedef float pm_band_sums[PM_TILE_ROWS];

/* One tile times some tokens, to be added to their sums. */
typedef struct pm_tile_product {
    const pm_cpu_form *form;
    const pm_tile_plan *plan;
    const uint8_t *w;
    size_t ahead;     /* bytes from w to what to fetch meanwhile, which need not exist */
    size_t row_bytes; /* if w is not packed */
    bool packed;
    size_t rows, tokens;
    const uint8_t *rounded; /* for integer kernels: a pm_rounded for each token */
    const char *const *x;   /* for float kernels: each token's row, */
    size_t x_offset;        /* and the tile's place in it, in bytes */
    pm_dtype x_type;
    pm_band_sums *sums;
} pm_tile_product;

/* One token's rows of the operands that finish a product. bias and extra may be NULL. */
typedef struct pm_token_rows {
    char *y;
    const char *bias, *extra;
} pm_token_rows;

typedef enum pm_kernel {
    PM_KERNEL_INTEGER_VECTOR, /* decodes in registers, anew for each token */
    PM_KERNEL_INTEGER_PANEL,  /* expands the tile once; gives the vector kernel's bits */
    PM_KERNEL_FLOAT_VECTOR,   /* for packed dense weights */
    PM_KERNEL_FLOAT_PANEL,    /* gives the float vector kernel's bits */
    PM_KERNEL_FLOAT_DOTS,     /* its lanes run along k, so it neither pads nor transposes rows */
    PM_KERNELS
} pm_kernel;

typedef struct pm_cpu_kernels {
    pm_dot_kind dot;
    double integer_macs, float_macs; /* that one instruction does, for the cost model */
    void (*round)(const pm_cpu_form *form, pm_dtype type, const char *x, size_t columns,
                  pm_rounded *rounded);
    void (*multiply[PM_KERNELS])(const pm_tile_product *product);
    /* Applies the scheme's factor, the bias and the epilogue to one band, and stores it. */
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
