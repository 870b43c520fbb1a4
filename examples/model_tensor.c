/* Packs one tensor of a GGUF, safetensors or MLX model, and multiplies a token of ones by it, which
 * sums each row.
 *
 * usage: model_tensor MODEL TENSOR */
#include <packmul.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { SHOWN_ROWS = 4 };

typedef struct handles {
    pm_file *file;
    pm_context *context;
    pm_weight *weight;
    pm_buffer *x, *y;
} handles;

static bool write_ones(pm_buffer *buffer, uint64_t count, pm_error *error) {
    float *ones = malloc(count * sizeof *ones);
    if (!ones) {
        *error = (pm_error){PM_ERROR_HOST_MEMORY, "no memory for a token"};
        return false;
    }
    for (uint64_t i = 0; i < count; i++) ones[i] = 1;
    pm_status status = pm_buffer_write(buffer, 0, ones, count * sizeof *ones, error);
    free(ones);
    return status == PM_OK;
}

static bool sum_rows(handles *own, pm_error *error) {
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    if (pm_weight_describe(own->weight, &desc, error)) return false;
    if (pm_buffer_create(own->context, desc.k * sizeof(float), &own->x, error)) return false;
    if (pm_buffer_create(own->context, desc.count * desc.m * sizeof(float), &own->y, error))
        return false;
    if (!write_ones(own->x, desc.k, error)) return false;

    /* A stack of experts is a batch of matrices that all read the same token. */
    pm_product product = PM_INIT(pm_product);
    product.weight = own->weight;
    product.x.buffer = own->x;
    product.y.buffer = own->y;
    product.y.batch_stride[0] = desc.m;
    product.batch[0] = desc.count;
    product.n = 1;
    if (pm_multiply(own->context, &product, error)) return false;

    float sums[SHOWN_ROWS];
    size_t shown = desc.m < SHOWN_ROWS ? desc.m : SHOWN_ROWS;
    if (pm_buffer_read(own->y, 0, sums, shown * sizeof *sums, error)) return false;
    printf("%s, m = %" PRIu64 ", k = %" PRIu64 "\n", desc.format, desc.m, desc.k);
    for (size_t row = 0; row < shown; row++) printf("row %zu sums to %g\n", row, sums[row]);
    return true;
}

int main(int count, char **words) {
    if (count != 3) {
        fprintf(stderr, "usage: model_tensor MODEL TENSOR\n");
        return 2;
    }
    handles own = {0};
    pm_error error;
    bool done =
        pm_file_open(words[1], &own.file, &error) == PM_OK &&
        pm_context_open(NULL, &own.context, &error) == PM_OK &&
        pm_weight_load(own.context, own.file, words[2], NULL, &own.weight, &error) == PM_OK &&
        sum_rows(&own, &error);
    if (!done) fprintf(stderr, "%s: %s\n", pm_status_name(error.status), error.message);

    pm_buffer_release(own.x);
    pm_buffer_release(own.y);
    pm_weight_release(own.weight);
    pm_context_release(own.context);
    pm_file_release(own.file);
    return done ? 0 : 1;
}
