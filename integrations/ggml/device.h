/* One of the devices that the plug-in offers to ggml. */
#ifndef PLUGIN_DEVICE_H
#define PLUGIN_DEVICE_H

#include "tensor.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MOST_CARDS = 64 }; /* in one machine */

typedef struct device device;
typedef struct storage storage;

/* What ggml calls a back end: one user's way to compute on a device. */
typedef struct stream {
    gg_backend theirs;
    device *device;
    int threads;             /* as ggml sets them; 0 until it does */
    pm_recording *recording; /* the CPU's */
    gg_backend *fallback;    /* ggml's CPU back end; NULL until a node needs it */
} stream;

/* How the CPU and a GPU differ. */
typedef struct device_kind {
    pm_parallel_for_fn parallel_for; /* or NULL */
    bool reads_host_memory;
    /* Both are asked about nodes that are not passive. A node that has no kernel is declined,
     * unless it must be accepted all the same; it then goes to fallback.c. */
    bool (*has_kernel)(device *, const gg_tensor *node);
    bool (*must_accept)(device *, const gg_tensor *node);
    /* Computes the nodes from `*next` up to the first that needs the fallback, which may be that
     * very one, and moves `*next` there. */
    pm_status (*compute)(stream *, const gg_graph *, int *next, pm_error *);
    void (*optimize)(gg_backend *, gg_graph *); /* or NULL */

    /* The rest is NULL for the CPU. All are called with the lock held. */
    pm_status (*open)(device *, pm_error *); /* `close` follows it, also if it fails */
    void (*close)(device *);
    uint64_t (*free_bytes)(device *);
    /* Lets go of all recorded work, since buffers or weights that it may use are changing. */
    void (*forget)(device *);
    /* Whether it has taken on a write, for later. NULL `data` stands for `value` in every byte. */
    bool (*defer_write)(storage *, uint64_t offset, const void *data, uint8_t value, uint64_t size);
    pm_status (*finish_writes)(device *, pm_error *);
} device_kind;

struct device {
    gg_device theirs;
    union {
        gg_buffer_type_2 version_2;
        gg_buffer_type_3 version_3;
    } buffer_type;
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
    size_t users; /* buffers and streams */
    uint64_t allocated_bytes;
    size_t packed_count; /* of weights, in all of its buffers */
    /* ggml's reads and writes return no status. If one fails, all graphs fail with its error until
     * the last user has gone. */
    pm_error failure;
    struct gpu *gpu;
};

extern const device_kind cpu_kind, gpu_kind;

void device_describe(device *self, const device_kind *kind, const pm_device_info *info,
                     gg_reg *registry);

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

static inline gg_buffer_type *buffer_type_of(device *self) {
    return (gg_buffer_type *)&self->buffer_type;
}

/* Whether the tensor is in a buffer of this device. llama.cpp asks with an empty one, too. */
static inline bool is_on(device *self, const gg_tensor *tensor) {
    const gg_buffer *buffer = owner_of(tensor)->buffer;
    return buffer && fields_of(buffer)->buft == buffer_type_of(self);
}

/* buffer.c */
void buffer_type_describe(device *self);

/* stream.c */
gg_backend *stream_start(gg_device *theirs, const char *parameters);
void stream_set_threads(gg_backend *theirs, int threads);

/* fallback.c */
/* The nodes from `first` up to the next that needs the fallback: one that fails `has_kernel`, or
 * has a tensor out of the device's reach. There may be none. */
gg_graph nodes_with_kernels(device *own, bool (*has_kernel)(device *, const gg_tensor *node),
                            const gg_graph *graph, int first);
bool fallback_supports(const gg_tensor *node);
pm_status fallback_compute(stream *self, const gg_tensor *node, pm_error *error);

/* repack.c. Lists the CPU device's buffer type among those that llama.cpp repacks weights into. */
void offer_for_repacking(device *own);
/* Has it also take the matrices that llama.cpp would keep plain for another back end's GPU. */
void prefer_to_host_buffers(void);

/* rivals.c. Takes the cards of these devices from other back ends. `are_named` is false if they are
 * all the cards that the user has left visible. */
void replace_rivals(device *devices, size_t count, bool are_named);

/* visible.c. A card's place in the user's list of visible ones: 0 if there is no list, and HIDDEN
 * if it is not in it. */
enum { HIDDEN = -1 };
int visible_position(const pm_device_info *card);

#endif
