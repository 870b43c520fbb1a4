/* One of the devices that the plug-in offers to ggml. It is opened when it is first needed. */
#ifndef PLUGIN_DEVICE_H
#define PLUGIN_DEVICE_H

#include "tensor.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MAX_CARDS = 64 }; /* in one machine */

typedef struct device device;
typedef struct storage storage;

/* A ggml_backend, which ggml also calls a stream: one user's handle for computing on a device. */
typedef struct stream {
    ggml_backend backend;
    device *device;
    int threads;             /* as ggml sets them; 0 until it does */
    pm_recording *recording; /* the CPU's */
    ggml_backend *fallback;  /* ggml's CPU back end; NULL until a node needs it */
} stream;

/* A GPU's transfers. They are done in the order of the calls, and in order with its graphs, but in
 * the background. All are called with the lock held. */
typedef struct device_queue {
    /* The caller's bytes are not needed afterwards, unless the device has `may_read_later`. */
    pm_status (*write)(storage *, uint64_t offset, const void *data, uint64_t size, pm_error *);
    pm_status (*fill)(storage *, uint64_t offset, uint8_t value, uint64_t size, pm_error *);
    /* Like `write`, for rows of a packed weight. It gives PM_ERROR_UNSUPPORTED, and does nothing,
     * where the host has to pack them. */
    pm_status (*pack)(device *, pm_weight *, uint64_t first_row, uint64_t rows, const void *data,
                      uint64_t row_bytes, pm_error *);
    /* The bytes arrive by the next wait, also if this fails. */
    pm_status (*read)(storage *, uint64_t offset, void *data, uint64_t size, pm_error *);
    pm_status (*copy)(storage *target, uint64_t target_offset, storage *source,
                      uint64_t source_offset, uint64_t size, pm_error *);
    /* Makes the library's own transfers and recordings come after those so far. */
    pm_status (*flush)(device *, pm_error *);
    /* Waits for the graphs, and for the transfers that still need a caller's memory. */
    pm_status (*synchronize)(device *, pm_error *);
    /* Waits for all transfers. */
    pm_status (*drain)(device *, pm_error *);
    /* A mark stands for all work so far. */
    pm_status (*mark)(device *, uint64_t *number, pm_error *);
    pm_status (*wait_for_mark)(device *, uint64_t number, pm_error *);
    /* Host memory that transfers reach without a copy. */
    pm_status (*pin)(device *, uint64_t size, void **base, pm_error *);
    void (*unpin)(device *, void *base);
} device_queue;

/* How the CPU and a GPU differ. */
typedef struct device_kind {
    pm_parallel_for_fn parallel_for; /* or NULL */
    bool reads_host_memory;
    /* Both are asked about nodes that compute something. A node that has no kernel is declined,
     * unless it must be accepted all the same; it then goes to fallback.c. */
    bool (*has_kernel)(device *, const ggml_tensor *node);
    bool (*must_accept)(device *, const ggml_tensor *node);
    /* Computes the nodes from `*next` up to the first that needs the fallback, which may be that
     * very one, and moves `*next` there. */
    pm_status (*compute)(stream *, const ggml_cgraph *, int *next, pm_error *);
    void (*optimize)(ggml_backend *, ggml_cgraph *, void *parameters); /* or NULL */
    /* For a device whose buffers are another back end's; or NULL. See storage_of(). */
    storage *(*find_storage)(device *, const ggml_tensor *);

    /* The rest is NULL for the CPU. All are called with the lock held. */
    pm_status (*open)(device *, pm_error *); /* `close` follows it, also if it fails */
    void (*close)(device *);
    uint64_t (*free_bytes)(device *);
    /* Lets go of all recorded work, since buffers or weights that it may use are changing. */
    void (*drop_recordings)(device *);
    const device_queue *queue; /* NULL if transfers and graphs have finished when they return */
} device_kind;

typedef union any_buffer_type {
    ggml_backend_buffer_type_v2 version_2;
    ggml_backend_buffer_type_v3 version_3;
} any_buffer_type;

struct device {
    ggml_backend_device dev;
    any_buffer_type buffer_type, host_buffer_type;
    const device_kind *kind;
    int type;
    char name[32], id[32], description[256];
    char bus_id[16];  /* empty if it is unknown */
    bool is_repeated; /* an earlier device is on the same card */
    uint64_t total_bytes;
    const char *replaced; /* the name of the back end that had this card, or NULL */
    /* Whether a model is split over it by `-sm tensor`, and whether llama.cpp has put layers on it
     * although it is the CPU. Both last until the last user has gone. */
    atomic_bool is_in_meta_device, has_layers;
    atomic_bool has_reported; /* its line on stderr */

    /* Guards all that follows, and the device's storage. Its holder may take it again. */
    pthread_mutex_t lock;
    pm_context *context; /* NULL while it is closed */
    pm_device_limits limits;
    bool fuses;
    bool may_read_later; /* set during a write whose bytes last until it is waited for */
    size_t users;        /* buffers and streams */
    uint64_t allocated_bytes;
    size_t packed_count; /* of weights, in all of its buffers */
    /* ggml's reads and writes return no status. If one fails, all graphs fail with its error until
     * the last user has gone. */
    pm_error failure;
    struct gpu *gpu;
};

/* The lock is held, and the device is closed. It stays so after a failure. */
pm_status device_open(device *self, pm_error *error);
/* Locks the device, and opens it if it is closed. If that fails, it is logged and nothing is held.
 */
bool device_enter(device *self);
void device_leave(device *self);
/* The same for a user that is done with the device. */
void device_leave_for_good(device *self);
/* Logs a failure that cannot be returned, and keeps it for the next graph. */
void device_note(device *self, pm_status status, const pm_error *error);
/* That failure, or PM_OK. */
pm_status device_check(const device *self, pm_error *error);
void device_log_error(const device *self, const pm_error *error);

static inline ggml_backend_buffer_type *buffer_type_of(device *self) {
    return (ggml_backend_buffer_type *)&self->buffer_type;
}

/* Whether the tensor is in a buffer of this device. llama.cpp asks with an empty one, too. */
static inline bool is_on(device *self, const ggml_tensor *tensor) {
    const ggml_backend_buffer *buffer = owner_of(tensor)->buffer;
    return buffer && fields_of(buffer)->buft == buffer_type_of(self);
}

#endif
