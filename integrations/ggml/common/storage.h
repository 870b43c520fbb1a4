/* The memory behind one of ggml's buffers.
 *
 * To ggml it holds bytes in ggml's own layouts. A tensor that products read is packed in place, and
 * is turned back whenever its plain bytes are needed. Everything goes by address, since a caller
 * may describe the same bytes by views or by new tensors. The device's lock must be held. */
#ifndef PLUGIN_STORAGE_H
#define PLUGIN_STORAGE_H

#include "device.h"

typedef struct packed_tensor packed_tensor;

/* The same rows of each of a tensor's matrices, as a weight of the library. */
typedef struct packed_part {
    pm_weight *weight;
    uint64_t first_row, rows;
    bool is_in_place; /* rather than in memory of its own */
} packed_part;

/* A packed tensor is larger than a plain one. If ggml has not allocated for that, its last rows are
 * a second part, in memory of their own. */
enum { MAX_PARTS = 2, SCALED_PART = MAX_PARTS };
typedef struct packed_parts {
    packed_part parts[MAX_PARTS + 1]; /* For the last, see storage_scale(). */
    size_t count;
} packed_parts;

enum { BAND_ROWS = 16 }; /* as in pm_weight_band_bytes() */

struct storage {
    device *device;
    pm_buffer *buffer;
    char *base;            /* what ggml is told: a GPU's device address, or a made-up one */
    packed_tensor *packed; /* by address */
    size_t packed_count;
};

/* NULL if the tensor is not in a buffer of this device. */
storage *storage_of(device *own, const ggml_tensor *tensor);

pm_status storage_create(device *own, uint64_t size, storage **created, pm_error *error);
/* The same over another back end's CUDA memory. */
pm_status storage_wrap(device *own, char *base, uint64_t size, storage **created, pm_error *error);
void storage_destroy(storage *self);

pm_weight_desc weight_desc_of(const ggml_tensor *tensor);
/* Whether the library has a format for the tensor, and it is all of a leaf of the graph. */
bool is_whole_weight(const ggml_tensor *tensor);
/* For a whole weight: whether we pack it where it lies, rather than into a copy. */
bool can_pack_in_place(device *own, const ggml_tensor *tensor);
/* The answer to ggml's get_alloc_size. */
uint64_t storage_alloc_size(device *own, const ggml_tensor *tensor);

/* NULL `data` writes `value` to every byte. */
pm_status storage_write(storage *self, range place, const void *data, uint8_t value,
                        pm_error *error);
pm_status storage_read(storage *self, range place, void *data, pm_error *error);
/* The same, but the bytes may arrive only by the next wait for the device's queue. */
pm_status storage_start_read(storage *self, range place, void *data, pm_error *error);
/* For ggml's get_tensor, which returns no status. */
void storage_get_tensor(storage *self, const ggml_tensor *tensor, void *data, size_t offset,
                        size_t size);
/* Writes all of a tensor that can be packed in place, straight in that form. If `data` is NULL, the
 * plain bytes stay until the caller fills the parts, or abandons them. */
pm_status storage_write_packed(storage *self, const ggml_tensor *tensor, const void *data,
                               pm_error *error);
void storage_abandon(storage *self, const ggml_tensor *tensor);

/* Replaces rows of a weight that lies in a storage. The device packs them if it can. */
pm_status write_packed_rows(device *own, pm_weight *weight, uint64_t first_row, uint64_t rows,
                            const void *data, uint64_t row_bytes, pm_error *error);

bool storage_overlaps_packed(const storage *self, range place);
/* Turns whatever is packed there back to ggml's layout. */
pm_status storage_unpack(storage *self, range place, pm_error *error);
/* The tensor's parts if it is packed now, or else NULL. They last until the storage changes. */
const packed_parts *storage_find(const storage *self, const ggml_tensor *tensor);
/* Whether the weight's SCALED_PART is now all of it, with each matrix multiplied by its number in
 * `scales`. A weight takes only the first scales that it is asked for, and keeps them until
 * storage_forget_scales() is told of a write to their bytes. */
bool storage_scale(storage *self, const ggml_tensor *weight, const ggml_tensor *scales);
void storage_forget_scales(storage *self, range written);
/* Packs, in place, a tensor that can be. */
pm_status storage_pack(storage *self, const ggml_tensor *tensor, pm_error *error);
/* Packs a whole weight into memory of its own. It may also be in host memory. */
pm_status storage_pack_copy(device *own, const ggml_tensor *tensor, pm_weight **copy,
                            pm_error *error);

#endif
