/* ggml's MUL_MAT, MUL_MAT_ID and GET_ROWS of a weight, as calls of the library. */
#ifndef PLUGIN_PRODUCT_H
#define PLUGIN_PRODUCT_H

#include "storage.h"

/* A product, with what has been fused into it. All but `node` and `result` may be NULL. */
typedef struct product {
    const ggml_tensor *node;
    const ggml_tensor *bias, *residual;
    const ggml_tensor *gate, *gate_bias; /* a product of the same x, and its bias */
    bool is_scaled, gate_is_scaled;      /* by the weight's side scales, before the bias */
    pm_glu glu;
    float glu_limit, glu_alpha;
    const ggml_tensor *result; /* of its shape, or a CONT of all of its elements in their order */
} product;

/* Enough for Q, K and V, twice over. */
enum { MAX_CONCURRENT = 6 };

/* Where products are recorded. The device's lock must be held. */
typedef struct recorder {
    device *device;
    pm_recording *recording;
    /* Set when a weight had to be copied, so that the recording would miss changes to it. */
    bool holds_copies;
} recorder;

/* Whether the library can address the tensor's rows. */
bool fits_a_view(const ggml_tensor *tensor);
/* Whether it can take the node's shapes and types, if the weight is at hand. */
bool product_fits_the_library(const ggml_tensor *node);
bool product_is_supported(device *own, const ggml_tensor *node);
bool gather_is_supported(const ggml_tensor *node);
/* Whether the node's first source is read in packed form. */
bool reads_packed(device *own, const ggml_tensor *node);
/* The row at which the second part of a product's weight starts, or 0 if it has none. */
uint64_t second_part_row(device *own, const ggml_tensor *node);

/* Puts each tensor of the graph in the form that it is read in. It comes before any recording,
 * because a change of form makes the device forget its recorded work. */
pm_status prepare_tensors(device *own, const ggml_cgraph *graph, pm_error *error);

/* How tensors become the library's buffers and weights. */
typedef struct operands {
    device *device;
    /* Sets the view's buffer and offset. */
    pm_status (*locate)(struct operands *, const ggml_tensor *, pm_view *, pm_error *);
    pm_status (*find_weight)(struct operands *, const ggml_tensor *, size_t part,
                             const pm_weight **, pm_error *);
} operands;

enum { MAX_OPERANDS = 8 }; /* of one product */

/* Equal products get equal bytes, also in the padding. */
pm_status describe_product(operands *self, const product *from, size_t part, pm_product *to,
                           pm_error *error);
pm_status describe_gather(operands *self, const ggml_tensor *node, pm_gather *to, pm_error *error);

/* None of them may write what another reads or writes. */
pm_status record_products(recorder *self, const product *products, size_t count, pm_error *error);
pm_status record_gather(recorder *self, const ggml_tensor *node, pm_error *error);

#endif
