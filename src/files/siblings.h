/* What else in a model belongs to a weight: the other tensors of its layer, and metadata keys. Each
 * is applied to the weight, or known to leave its values alone, or else makes it unusable. All of
 * these functions need the index of names. */
#ifndef PM_FILES_SIBLINGS_H
#define PM_FILES_SIBLINGS_H

#include "files/model.h"

/* For LAYER.weight, the tensor LAYER.`leaf`. NULL if there is none, or if `weight` is named
 * otherwise. */
pm_tensor *pm_sibling(const pm_file *file, const pm_tensor *weight, const char *leaf);

/* What a side scale of `value` multiplies its matrix by. */
typedef float (*pm_side_scale_fn)(float value);

/* Makes `side`, which has one number or one for each matrix, into the weight's matrix_scales. A
 * NULL `meaning` takes the numbers as they are. */
pm_status pm_fold_side_scale(pm_file *file, pm_tensor *weight, pm_tensor *side,
                             pm_side_scale_fn meaning, pm_error *error);

/* Refuses the weights that have a sibling of unknown effect, and the tensors of layers that are
 * quantized in a way that we do not read. The readers have folded the siblings that they apply. */
pm_status pm_check_siblings(pm_file *file, pm_error *error);

/* Refuses the weight, if any, whose name or whose layer's name is a part of the key. */
pm_status pm_check_key(const pm_file *file, pm_bytes key, pm_error *error);
/* Refuses the tensor, if any, that is named by `value`, which is listed under the key. */
pm_status pm_check_listed_name(const pm_file *file, pm_bytes key, pm_bytes value, pm_error *error);

#endif
