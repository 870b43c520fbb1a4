#include "weights.h"

#include "common/product.h"
#include "packer.h"
#include "uploads.h"

/* A buffer of stock's that has held packed weights. */
struct adopted {
    adopted *next;
    ggml_backend_buffer *buffer;
    storage *storage;
    const char **plain; /* the addresses of weights that are left to stock */
    size_t plain_count;
};

/* Stock's table, which is the same for all of its buffers. */
static ggml_backend_buffer_i_v3 stock;

static void free_buffer(ggml_backend_buffer *buffer);
static void clear_buffer(ggml_backend_buffer *buffer, uint8_t value);
static void set_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size);

static ggml_backend_buffer_i_v2 *table_of(ggml_backend_buffer *buffer) {
    return (ggml_backend_buffer_i_v2 *)buffer;
}

static ggml_backend_buffer *buffer_of(const ggml_tensor *tensor) {
    return owner_of(tensor)->buffer;
}

static card *card_of_buffer(const ggml_backend_buffer *buffer) {
    return card_of_buft(fields_of(buffer)->buft);
}

static bool is_adopted(ggml_backend_buffer *buffer) {
    return buffer && table_of(buffer)->free_buffer == free_buffer;
}

static adopted *find_adopted(const card *self, ggml_backend_buffer *buffer) {
    adopted *found = is_adopted(buffer) ? self->buffers : NULL;
    while (found && found->buffer != buffer) found = found->next;
    return found;
}

storage *find_storage(device *own, const ggml_tensor *tensor) {
    const adopted *home = find_adopted((card *)own, buffer_of(tensor));
    return home ? home->storage : NULL;
}

/* Stock knows its buffers by their free_buffer. So it no longer copies raw bytes from an adopted
 * one, and ggml goes through the host instead. */
static pm_status adopt(card *self, ggml_backend_buffer *buffer, adopted **found, pm_error *error) {
    *found = find_adopted(self, buffer);
    if (*found) return PM_OK;
    adopted *made = calloc(1, sizeof *made);
    if (!made) return NO_MEMORY(error, "a buffer");
    pm_status status = storage_wrap(&self->base, stock.older.get_base(buffer),
                                    fields_of(buffer)->size, &made->storage, error);
    if (status != PM_OK) {
        free(made);
        return status;
    }
    made->buffer = buffer;
    made->next = self->buffers;
    *found = self->buffers = made;
    self->base.users++;
    table_of(buffer)->free_buffer = free_buffer;
    table_of(buffer)->clear = clear_buffer;
    table_of(buffer)->cpy_tensor = NULL;
    return PM_OK;
}

static void free_buffer(ggml_backend_buffer *buffer) {
    card *self = card_of_buffer(buffer);
    pthread_mutex_lock(&self->base.lock);
    adopted **link = &self->buffers;
    while ((*link)->buffer != buffer) link = &(*link)->next;
    adopted *home = *link;
    *link = home->next;
    storage_destroy(home->storage);
    free((void *)home->plain);
    free(home);
    device_leave_for_good(&self->base);
    stock.older.free_buffer(buffer);
}

/* ---- Which weights are ours ---- */

/* Stock is as fast on large matrices of plain floats. The formats with a codebook of vectors grow
 * by a fifth and more, so a model that fits with stock might not with us. Padding the last rows to
 * a whole band costs too little to count. */
static bool suits_us(card *self, const ggml_tensor *tensor) {
    if (!is_quantized(tensor) || !is_whole_weight(tensor)) return false;
    uint64_t rows = (uint64_t)tensor->ne[1];
    uint64_t padded = ggml.nbytes(tensor) / rows * divide_up(rows, BAND_ROWS) * BAND_ROWS;
    return can_pack_in_place(&self->base, tensor) &&
           storage_alloc_size(&self->base, tensor) <= padded + padded / 16;
}

static bool is_left_to_stock(const adopted *home, const ggml_tensor *weight) {
    for (size_t i = 0; home && i < home->plain_count; i++) {
        if (home->plain[i] == weight->data) return true;
    }
    return false;
}

/* A weight in a buffer for results has been copied in for one prompt. */
static bool is_resident(const card *self, const ggml_tensor *weight) {
    ggml_backend_buffer *buffer = buffer_of(weight);
    return !self->has_given_up && buffer && table_of(buffer)->set_tensor == set_tensor &&
           fields_of(buffer)->buft == self->buft &&
           fields_of(buffer)->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

static bool is_ours(card *self, const ggml_tensor *weight) {
    return is_resident(self, weight) && suits_us(self, weight) &&
           !is_left_to_stock(find_adopted(self, buffer_of(weight)), weight);
}

bool is_thin_product(card *self, const ggml_tensor *node) {
    enum { MOST_ROWS = 512, LEAST_COLUMNS = 256 };
    const ggml_tensor *weight = node->src[0];
    return op_of(node) == OP_MUL_MAT && weight->type == GGML_TYPE_F32 &&
           nrows(node) == node->ne[1] && weight->ne[1] <= MOST_ROWS &&
           weight->ne[0] >= LEAST_COLUMNS && is_whole_weight(weight) && is_resident(self, weight) &&
           fields_of(buffer_of(weight))->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
           product_fits_the_library(node);
}

static bool is_packed(card *self, const ggml_tensor *weight) {
    const storage *home = find_storage(&self->base, weight);
    return home && storage_find(home, weight);
}

bool takes_node(card *self, const ggml_tensor *node) {
    const ggml_tensor *weight = node->src[0];
    if (is_thin_product(self, node))
        return node->ne[1] >= LEAST_THIN_TOKENS && node->ne[1] <= MOST_THIN_TOKENS;
    if (is_product(node))
        return is_quantized(weight) && is_ours(self, weight) && product_fits_the_library(node);
    /* A table that no product reads gains nothing from being packed. */
    const storage *home = op_of(node) == OP_GET_ROWS ? find_storage(&self->base, weight) : NULL;
    const packed_parts *packed = home ? storage_find(home, weight) : NULL;
    return packed && packed->count == 1 && !self->has_given_up && gather_is_supported(node);
}

static pm_status leave_to_stock(card *self, const ggml_tensor *tensor, range place,
                                pm_error *error) {
    adopted *home = find_adopted(self, buffer_of(tensor));
    if (!home || !storage_overlaps_packed(home->storage, place)) return PM_OK;
    const char **list = realloc((void *)home->plain, (home->plain_count + 1) * sizeof *list);
    if (!list) return NO_MEMORY(error, "a list of weights");
    (home->plain = list)[home->plain_count++] = owner_of(tensor)->data;
    TRY(wait_for_products(self, error));
    return storage_unpack(home->storage, place, error);
}

/* A program may also get a back end straight from stock, which would take packed weights for plain
 * ones. So a weight stays plain until it is first multiplied through us. */
static pm_status pack_new_weights(wrapped_backend *user, const ggml_cgraph *graph, packer *queue,
                                  pm_error *error) {
    card *self = user->card;
    for (int n = 0, count = 0; n < graph->n_nodes; n++) {
        const ggml_tensor *node = graph->nodes[n], *weight = node->src[0];
        if (!is_product(node) || !has_work(node) || !is_quantized(weight) ||
            is_packed(self, weight) || !takes_node(self, node))
            continue;
        if (count++ == 0) {
            user->stock->synchronize(user->stock);
            TRY(wait_for_products(self, error));
        }
        adopted *home;
        TRY(adopt(self, buffer_of(weight), &home, error));
        TRY(packer_add(queue, home->storage, weight, error));
    }
    return PM_OK;
}

pm_status prepare_weights(wrapped_backend *user, const ggml_cgraph *graph, pm_error *error) {
    card *self = user->card;
    packer queue = {.stream = user->stream};
    pm_status status = pack_new_weights(user, graph, &queue, error);
    pm_error later;
    device_note(&self->base, packer_finish(&queue, &later), &later);
    TRY(status);
    TRY(device_check(&self->base, error));
    for (int n = 0; n < graph->n_nodes; n++) {
        const ggml_tensor *node = graph->nodes[n];
        for (int i = -1; i < GGML_MAX_SRC && has_work(node); i++) {
            const ggml_tensor *tensor = i < 0 ? node : node->src[i];
            if (!tensor || !is_adopted(buffer_of(tensor))) continue;
            if (i == 0 && is_packed(self, tensor) && takes_node(self, node)) continue;
            TRY(leave_to_stock(self, tensor, range_of(tensor), error));
        }
    }
    return PM_OK;
}

/* ---- Writes ---- */

/* Stock carries out every write, so whatever is packed in those bytes is first turned back. */
static void before_write(const ggml_tensor *tensor, size_t offset, size_t size) {
    if (!is_adopted(buffer_of(tensor))) return;
    card *self = card_of_buffer(buffer_of(tensor));
    range place = {tensor->data + offset, tensor->data + offset + size};
    pm_error error;
    pthread_mutex_lock(&self->base.lock);
    device_note(&self->base, leave_to_stock(self, tensor, place, &error), &error);
    storage_forget_scales(find_storage(&self->base, tensor), place);
    device_leave(&self->base);
}

static void set_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    before_write(tensor, offset, size);
    stock.older.set_tensor(buffer, tensor, data, offset, size);
}

static void set_tensor_2d(ggml_backend_buffer *buffer, ggml_tensor *tensor, const void *data,
                          size_t offset, size_t size, size_t count, size_t tensor_stride,
                          size_t data_stride) {
    before_write(tensor, offset, (count - 1) * tensor_stride + size);
    stock.older.set_tensor_2d(buffer, tensor, data, offset, size, count, tensor_stride,
                              data_stride);
}

static void memset_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, uint8_t value,
                          size_t offset, size_t size) {
    before_write(tensor, offset, size);
    stock.older.memset_tensor(buffer, tensor, value, offset, size);
}

static void clear_buffer(ggml_backend_buffer *buffer, uint8_t value) {
    card *self = card_of_buffer(buffer);
    pthread_mutex_lock(&self->base.lock);
    adopted *home = find_adopted(self, buffer);
    range all = {home->storage->base, home->storage->base + fields_of(buffer)->size};
    pm_error error;
    device_note(&self->base, storage_write(home->storage, all, NULL, value, &error), &error);
    device_leave(&self->base);
}

static void set_tensor_async(ggml_backend *backend, ggml_tensor *tensor, const void *data,
                             size_t offset, size_t size) {
    before_write(tensor, offset, size);
    upload((wrapped_backend *)backend, tensor, data, offset, size);
}

/* Stock declines a weight on the host, which ggml would then write without going through us. */
static bool cpy_tensor_async(ggml_backend *from, ggml_backend *to, const ggml_tensor *source,
                             ggml_tensor *target) {
    const wrapped_backend *user = (wrapped_backend *)to;
    const buffer_fields *home = fields_of(buffer_of(source));
    if (home->usage != GGML_BACKEND_BUFFER_USAGE_WEIGHTS || !ggml.buft_is_host(home->buft) ||
        fields_of(buffer_of(target))->buft != user->card->buft || !is_pageable(source->data))
        return user->stock->cpy_tensor_async(from, to, source, target);
    if (from->synchronize) from->synchronize(from);
    set_tensor_async(to, target, source->data, 0, ggml.nbytes(source));
    return true;
}

static void set_tensor_2d_async(ggml_backend *backend, ggml_tensor *tensor, const void *data,
                                size_t offset, size_t size, size_t count, size_t tensor_stride,
                                size_t data_stride) {
    ggml_backend *inner = ((wrapped_backend *)backend)->stock;
    before_write(tensor, offset, (count - 1) * tensor_stride + size);
    inner->set_tensor_2d_async(inner, tensor, data, offset, size, count, tensor_stride,
                               data_stride);
}

/* ---- Reads ---- */

static void get_tensor(ggml_backend_buffer *buffer, const ggml_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    if (!is_adopted(buffer)) {
        stock.older.get_tensor(buffer, tensor, data, offset, size);
        return;
    }
    device *own = &card_of_buffer(buffer)->base;
    pthread_mutex_lock(&own->lock);
    storage_get_tensor(find_storage(own, tensor), tensor, data, offset, size);
    device_leave(own);
}

static void get_tensor_2d(ggml_backend_buffer *buffer, const ggml_tensor *tensor, void *data,
                          size_t offset, size_t size, size_t count, size_t tensor_stride,
                          size_t data_stride) {
    if (!is_adopted(buffer))
        stock.older.get_tensor_2d(buffer, tensor, data, offset, size, count, tensor_stride,
                                  data_stride);
    for (size_t i = 0; i < count && is_adopted(buffer); i++)
        get_tensor(buffer, tensor, (char *)data + i * data_stride, offset + i * tensor_stride,
                   size);
}

static void get_tensor_2d_async(ggml_backend *backend, const ggml_tensor *tensor, void *data,
                                size_t offset, size_t size, size_t count, size_t tensor_stride,
                                size_t data_stride) {
    ggml_backend *inner = ((wrapped_backend *)backend)->stock;
    if (!is_adopted(buffer_of(tensor))) {
        inner->get_tensor_2d_async(inner, tensor, data, offset, size, count, tensor_stride,
                                   data_stride);
        return;
    }
    inner->synchronize(inner);
    get_tensor_2d(buffer_of(tensor), tensor, data, offset, size, count, tensor_stride, data_stride);
}

static void get_tensor_async(ggml_backend *backend, const ggml_tensor *tensor, void *data,
                             size_t offset, size_t size) {
    ggml_backend *inner = ((wrapped_backend *)backend)->stock;
    if (is_adopted(buffer_of(tensor)))
        get_tensor_2d_async(backend, tensor, data, offset, size, 1, size, size);
    else
        inner->get_tensor_async(inner, tensor, data, offset, size);
}

/* ---- Batches of transfers, whose tensors may lie in any buffer ---- */

static bool any_is_adopted(const ggml_tensor *const *tensors, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (is_adopted(buffer_of(tensors[i]))) return true;
    }
    return false;
}

static void set_tensor_n(ggml_backend_buffer *buffer, ggml_tensor *const *tensors,
                         const void *const *data, const size_t *offsets, const size_t *sizes,
                         size_t count) {
    bool goes_singly = any_is_adopted((const ggml_tensor *const *)tensors, count);
    if (!goes_singly) stock.set_tensor_n(buffer, tensors, data, offsets, sizes, count);
    for (size_t i = 0; i < count && goes_singly; i++)
        set_tensor(buffer_of(tensors[i]), tensors[i], data[i], offsets[i], sizes[i]);
}

static void get_tensor_n(ggml_backend_buffer *buffer, const ggml_tensor *const *tensors,
                         void *const *data, const size_t *offsets, const size_t *sizes,
                         size_t count) {
    bool goes_singly = any_is_adopted(tensors, count);
    if (!goes_singly) stock.get_tensor_n(buffer, tensors, data, offsets, sizes, count);
    for (size_t i = 0; i < count && goes_singly; i++)
        get_tensor(buffer_of(tensors[i]), tensors[i], data[i], offsets[i], sizes[i]);
}

static bool cpy_tensor_n(ggml_backend_buffer *buffer, const ggml_tensor *const *sources,
                         ggml_tensor *const *targets, size_t count) {
    return !any_is_adopted((const ggml_tensor *const *)targets, count) &&
           stock.cpy_tensor_n(buffer, sources, targets, count);
}

/* ---- Wrapping ---- */

/* An optional entry that stock leaves empty stays so. */
#define REPLACE(table, entry) ((table)->entry = (table)->entry ? (entry) : NULL)

static ggml_backend_buffer *alloc_buffer(ggml_backend_buffer_type *buft, size_t size) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    ggml_backend_buffer *buffer = card_of_buft(buft)->stock_alloc_buffer(buft, size);
    if (!buffer) return NULL;
    ggml_backend_buffer_i_v2 *table = table_of(buffer);
    pthread_mutex_lock(&lock);
    if (!stock.older.free_buffer)
        memcpy(&stock, table, ggml.has_set_tensor_n ? sizeof stock : sizeof stock.older);
    pthread_mutex_unlock(&lock);
    REPLACE(table, set_tensor), REPLACE(table, set_tensor_2d), REPLACE(table, memset_tensor);
    REPLACE(table, get_tensor), REPLACE(table, get_tensor_2d);
    if (!ggml.has_set_tensor_n) return buffer;
    ggml_backend_buffer_i_v3 *newer = (ggml_backend_buffer_i_v3 *)buffer;
    REPLACE(newer, set_tensor_n), REPLACE(newer, get_tensor_n), REPLACE(newer, cpy_tensor_n);
    return buffer;
}

static size_t get_alloc_size(ggml_backend_buffer_type *buft, const ggml_tensor *tensor) {
    card *self = card_of_buft(buft);
    size_t size = self->stock_get_alloc_size(buft, tensor);
    if (!is_quantized(tensor) || !is_whole_weight(tensor) || !card_enter(self)) return size;
    if (suits_us(self, tensor)) size = max_u64(size, storage_alloc_size(&self->base, tensor));
    device_leave(&self->base);
    return size;
}

#define WRAP_BUFFER_TYPE(table)                                                                    \
    (self->stock_alloc_buffer = (table)->alloc_buffer, (table)->alloc_buffer = alloc_buffer,       \
     self->stock_get_alloc_size = (table)->get_alloc_size,                                         \
     (table)->get_alloc_size = get_alloc_size)

void wrap_buffer_type(card *self) {
    if (!ggml.has_alloc_buffer_n)
        WRAP_BUFFER_TYPE((ggml_backend_buffer_type_v2 *)self->buft);
    else
        WRAP_BUFFER_TYPE((ggml_backend_buffer_type_v3 *)self->buft);
}

void wrap_transfers(ggml_backend *backend) {
    REPLACE(backend, set_tensor_async), REPLACE(backend, set_tensor_2d_async);
    REPLACE(backend, get_tensor_async), REPLACE(backend, get_tensor_2d_async);
    REPLACE(backend, cpy_tensor_async);
}
