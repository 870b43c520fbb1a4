/* GGUF files, versions 2 and 3. */
#ifndef PM_FILES_GGUF_H
#define PM_FILES_GGUF_H

#include "files/model.h"

/* What packmul uses of a file's metadata. A key that is absent leaves 0. */
typedef struct pm_gguf_header {
    uint64_t version, alignment;
    uint64_t split_number, split_count, split_tensors; /* the number is from 0 */
} pm_gguf_header;

/* Adds the tensors of one file, or with a NULL `file` reads only the metadata. `first_alignment` is
 * that of the first shard's header, for a later shard; else 0. */
pm_status pm_gguf_read(pm_file *file, const pm_mapping *mapping, uint64_t first_alignment,
                       pm_gguf_header *header, pm_error *error);

/* Refuses the tensors that one file's metadata has something to say about. The model's tensors
 * must be complete and indexed, since the first shard speaks for all. */
pm_status pm_gguf_check_metadata(const pm_file *file, const pm_mapping *mapping, pm_error *error);
/* Folds each LAYER.scale into its LAYER.weight. It needs the index of names. */
pm_status pm_gguf_fold_scales(pm_file *file, pm_error *error);

/* Adds the tensors of the file, or of all the shards if it is one. */
pm_status pm_gguf_open(pm_file *file, const pm_mapping *mapping, pm_error *error);

#endif
