/* Strided rows between guard bands, on the host and in a buffer. Whatever is no element is NaN. */
#ifndef CLI_PROBLEM_ARRAY_H
#define CLI_PROBLEM_ARRAY_H

#include "packmul.h"

/* Inputs and outputs hold different NaNs, so that one which is read out of bounds and then written
 * out of bounds still shows. Repeated, each is NaN in all three types. */
enum { POISON_INPUT = 0xffff, POISON_OUTPUT = 0xffc1, GUARD_BYTES = 4096 };

/* Zero is plain: f32, aligned and with no gaps. */
typedef struct layout {
    pm_dtype type;
    /* Its axes from the inside out: 'r' for rows, '0' and '1' for the batches. One that is left out
     * has a stride of 0. NULL is "r01". */
    const char *order;
    uint32_t skew; /* elements by which it starts past an aligned address */
    uint32_t gap;  /* elements after each row, and again after each matrix */
    bool snug;     /* it has no guard bands, and gaps only after rows, so that its axes can merge */
} layout;

/* Its lines are numbered (b1 * batch[0] + b0) * rows + row. It is absent if `bytes` is NULL. */
typedef struct array {
    uint64_t columns, rows, batch[2];
    pm_view view; /* its buffer is NULL until array_upload() */
    unsigned char *bytes;
    size_t size;
} array;

static inline size_t element_size(pm_dtype type) { return type == PM_F32 ? 4 : 2; }

/* The caller has set columns, rows and batch, and zeroed the rest. It starts all poison. */
pm_status array_allocate(array *self, const layout *shape, uint16_t poison, pm_error *error);
pm_status array_upload(array *self, pm_context *context, pm_error *error);
void array_release(array *self);

uint64_t array_lines(const array *self);
/* Where a line starts, in bytes. */
size_t array_place(const array *self, uint64_t line);
/* Whether an earlier line lies at the same place, through a stride of 0. */
bool array_repeats(const array *self, uint64_t line);
void array_put(array *self, uint64_t line, const float *values);
/* Reads from `bytes`, which are the array's own or laid out like them. */
void array_get(const array *self, const unsigned char *bytes, uint64_t line, float *values);

#endif
