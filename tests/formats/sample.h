/* Tensors that ggml, MLX and ExecuTorch wrote, with checksums of the values that they give for
 * them. fixtures/records.py writes what this reads. */
#ifndef TESTS_FORMATS_SAMPLE_H
#define TESTS_FORMATS_SAMPLE_H

#include "tensor.h"

typedef struct sample {
    tensor tensor;
    bool is_noise; /* random bytes; otherwise its library quantized sample_input() */
    pm_dtype input_type;
    const uint8_t *checksums;
} sample;

void for_each_sample(void (*check)(const sample *record, void *user), void *user);

/* f32 [m][k], to be freed. */
float *sample_input(const sample *record);

/* Fails unless these are the library's values, bit for bit but for the signs of zeros and NaNs. */
void assert_sample_values(const sample *record, const float *values);
/* The same for exported arrays, which must also have the very bytes that a quantizer wrote. */
void assert_sample_copy(const sample *record, const tensor *copy);

#endif
