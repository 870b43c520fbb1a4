/* Chooses which of a model's tensors to work on. */
#ifndef CLI_PROBLEM_TENSORS_H
#define CLI_PROBLEM_TENSORS_H

#include "packmul.h"

typedef struct tensor_filter {
    const char *names;   /* names or patterns; NULL: the matrices */
    const char *formats; /* NULL: any */
    bool all;            /* without it or `names`, one tensor stands for each format and shape */
} tensor_filter;

/* Gives a malloc'd array of at least one index. Returns an exit status, having reported failure. */
int tensors_choose(const pm_file *file, const tensor_filter *filter, size_t **indices,
                   size_t *count);
/* For an index below pm_file_tensor_count(), which cannot fail. */
pm_tensor_info tensor_at(const pm_file *file, size_t index);
/* Of one format and shape. */
bool tensors_alike(const pm_tensor_info *a, const pm_tensor_info *b);

#endif
