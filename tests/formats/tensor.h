/* A weight's source arrays in host memory, each allocated at its exact size. */
#ifndef TESTS_FORMATS_TENSOR_H
#define TESTS_FORMATS_TENSOR_H

#include "packmul.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

/* `call` passes &error. */
#define assert_succeeds(call)                                                                      \
    do {                                                                                           \
        pm_error error;                                                                            \
        if ((call) != PM_OK) fail_msg("%s", error.message);                                        \
    } while (0)

typedef struct tensor {
    pm_weight_desc desc;
    pm_target target;
    pm_source source; /* the same arrays */
} tensor;

/* Not zeros, so that a byte that is never written shows. NULL for a size of 0. */
void *dirty_bytes(size_t size);

pm_weight_desc describe(const char *format, uint64_t m, uint64_t k);
/* The first k from `at_least` that the format allows. */
uint64_t columns_for(const char *format, uint64_t at_least);

tensor sized_tensor(pm_weight_desc desc, size_t data, size_t scales, size_t offsets);
tensor new_tensor(pm_weight_desc desc);
tensor tensor_like(const tensor *other);
void free_tensor(tensor *arrays);

/* pm_dequantize() of all rows, to be freed. */
float *tensor_values(const tensor *arrays);
bool same_bytes(const tensor *a, const tensor *b);

#endif
