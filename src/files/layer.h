/* One quantized layer of a checkpoint, while its tensors are being folded into one weight. */
#ifndef PM_FILES_LAYER_H
#define PM_FILES_LAYER_H

#include "files/json_text.h"

typedef struct pm_layer {
    pm_file *file;
    json_object *settings; /* of quantization, from the model's config; or NULL */
    pm_tensor *weight;     /* the tensor with the codes */
    size_t stem;           /* the length of the start of its name that the other parts share */
    pm_tensor *side_scale; /* a factor for each matrix, or NULL */
    bool lacks_memory;     /* which is why it is refused */
    char problem[512];     /* empty until the layer is refused */
} pm_layer;

/* A reader takes the layer's parts, and then gives the weight its format, shape, arrays and
 * conversion. It returns false, and the problem says why, if the layer cannot be a weight. */
typedef bool (*pm_layer_reader)(pm_layer *layer);

/* Notes the first problem, and returns false. */
bool pm_layer_refuse(pm_layer *layer, const char *format, ...) PM_PRINTF(2, 3);

/* Folds the tensor whose name is the stem and `suffix` into the weight. NULL if there is none. A
 * part in a shard that was not asked for refuses the layer. All parts of a refused layer are NULL.
 */
pm_tensor *pm_layer_take(pm_layer *layer, const char *suffix);
/* For a part that is NULL. */
bool pm_layer_lacks(pm_layer *layer, const char *what);

/* A setting of the whole model, or "". */
const char *pm_layer_text(const pm_layer *layer, const char *key);
/* Whether the config gives some layers this number under one of the keys, or gives no layer any. We
 * match no patterns of layers' names: the shapes pick among the config's settings. */
bool pm_layer_allows(const pm_layer *layer, const char *const *keys, int64_t number);

/* The length of each of `count` blocks along `extent` rows or columns, of which the last may be
 * short. 0 if the config allows none, or several. */
uint64_t pm_layer_block(pm_layer *layer, bool of_rows, uint64_t extent, uint64_t count);
/* Sets the weight's scales, which it has for each block, row, matrix or tensor. */
bool pm_layer_set_scales(pm_layer *layer, const pm_tensor *scales, uint64_t *group);
/* Sets the shape and the scales of two codes in each byte, with an E4M3 scale for every 16. */
bool pm_layer_set_nvfp4(pm_layer *layer, const pm_tensor *scales);
/* Sets the format KIND_g<group>_TYPE, or KIND_row_TYPE. */
bool pm_layer_set_format(pm_layer *layer, const char *kind, uint64_t group, const char *type);
/* The same for integers, with or without zero points. Those that are all the middle code go. */
bool pm_layer_set_integers(pm_layer *layer, uint64_t group, const char *type);
/* Finds the groups' length from g_idx, the list of each column's group. If that is in act-order,
 * the weight gets the column_order that brings each group together. */
bool pm_layer_read_groups(pm_layer *layer, const pm_tensor *list, uint64_t count, uint64_t *group);

/* gptq.c */
bool pm_read_gptq(pm_layer *layer);
bool pm_read_awq(pm_layer *layer);
/* compressed_tensors.c */
bool pm_read_packed(pm_layer *layer);
bool pm_read_int8(pm_layer *layer);

#endif
