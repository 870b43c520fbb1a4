/* What the runtime asks of a back end. It checks every argument and cuts each product into jobs
 * that lie in single allocations, so a back end sees only valid, simple work.
 *
 * Jobs are compiled into a program, which never changes and owns no device memory. A job's operand
 * may lie in a stand-in, and each run of the program brings bindings that say where the stand-ins
 * and the scratch memory are. A replay is a program with fixed bindings, which the back end submits
 * to its own queue and times.
 *
 * All functions may be called from many threads at once, also on the same program. A replay is used
 * by one thread at a time. */
#ifndef PM_BACKENDS_BACKEND_H
#define PM_BACKENDS_BACKEND_H

#include "backends/route.h"
#include "core/settings.h"
#include "core/tile.h"

#include <string.h>

typedef struct pm_backend pm_backend;
typedef struct pm_replay pm_replay; /* the back end's own */

typedef struct pm_description {
    char id[32], name[256], driver[256], features[256], note[512], bus_id[16];
    char architecture[32]; /* "vendor-chip", which selects the planner's table; or empty */
    const char *backend;
    uint64_t memory_bytes;
    pm_device_kind kind;
    uint32_t subgroup_size, vendor_id;
    bool usable;
} pm_description;

/* The head of a back end's own device struct. */
struct pm_device {
    const pm_backend *backend;
    const pm_settings *settings;
    pm_description description;
    pm_limits limits; /* the lower of the device's and the settings' */
    pm_rates rates;
    uint64_t kernel_signature; /* changes with the kernels, unless description.driver does */
    const pm_route *routes; /* one of PM_PRECISION_F32 applies to every product, with no scratch */
    size_t route_count;
};

/* The head of a back end's own struct for one allocation; or else a stand-in, which has nothing
 * behind this head and of which only `binding` may be read. */
typedef struct pm_memory {
    uint64_t size;
    void *host;       /* where the host may read and write it directly, or NULL */
    uint64_t address; /* as kernels see it; 0 in a back end that lacks addresses */
    uint32_t binding; /* a stand-in's index among the bindings; 0 for an allocation */
} pm_memory;

/* A place in real memory. For an engine's bare address, `memory` is a head of zeros and `offset` is
 * the address. */
typedef struct pm_location {
    pm_memory *memory;
    uint64_t offset;
} pm_location;

/* Bindings are an array of locations. That of the scratch memory is aligned to
 * PM_WORKSPACE_ALIGNMENT, and the others to PM_SPAN_ALIGNMENT. Those that a program does not use
 * are undefined. */
enum { PM_BINDING_SCRATCH = 1 };

/* Where a job's memory, which may be NULL, is in this run. */
static inline pm_location pm_locate(const pm_location *bindings, pm_memory *memory,
                                    uint64_t offset) {
    if (!memory || !memory->binding) return (pm_location){memory, offset};
    return (pm_location){bindings[memory->binding].memory,
                         bindings[memory->binding].offset + offset};
}

/* It is 0 for no memory. */
static inline uint64_t pm_address_of(pm_location place) {
    return place.memory ? place.memory->address + place.offset : 0;
}

/* A place in device memory, in the terms of the back end's own interface. */
typedef struct pm_native_memory {
    uint64_t handle, offset; /* an allocation, and the bytes from its start */
    uint64_t address;        /* of that place, as kernels see it */
} pm_native_memory;

/* Rows in one allocation. It is absent if `memory` is NULL. Strides are in elements and literal. */
typedef struct pm_operand {
    pm_memory *memory;
    uint64_t offset; /* bytes */
    uint64_t row_stride, batch_stride;
    pm_dtype type; /* unused for ids, which are int32_t */
} pm_operand;

/* A product's W: `count` matrices of the job's m rows. A packed matrix is a row of bands, each of
 * PM_TILE_ROWS whole rows in the back end's own order. */
typedef struct pm_matrices {
    pm_memory *memory;
    uint64_t offset;       /* bytes; if packed, a multiple of 64 */
    uint64_t matrix_bytes; /* from one matrix to the next */
    uint64_t row_bytes;    /* from one row to the next, if not packed */
    uint64_t count;
    pm_scheme scheme; /* dense, if not packed */
    bool packed;
    /* If present, row e holds one f32, which takes the place of scheme.factor for matrix e. Only
     * packed matrices have them, and dense ones have no other factor than 1 without them. The rows
     * lie in `memory`, a multiple of 64 bytes after `offset` and a multiple of 64 bytes apart, so
     * that a kernel can find them from W's address. */
    pm_operand factors;
} pm_matrices;

typedef enum pm_job_kind {
    /* For each batch b and token t, with the matrix e = ids ? ids[t][b] : b / repeat:
     *     v = x[b][t] * W[e]^T + bias[e]        or 0 if e names no matrix
     *     y[b][t] = v, v + extra[b][t] or the GLU of v and the gate extra[b][t]
     * ids[t][b] lies at t * ids.row_stride + b, and bias[e] at e * bias.row_stride. `extra` may
     * be the very same bytes as y, also if their stand-ins differ. */
    PM_JOB_PRODUCT,
    /* For each t < n, with id = ids[t], e = id / gather.rows and r = id % gather.rows:
     *     y[t] = row r - gather.first_row of W[e]      if the job's m rows hold it
     *     y[t] = 0                                     if id names no row of the whole weight
     * Other rows of y belong to the jobs for the weight's other parts, and stay untouched. */
    PM_JOB_GATHER,
    /* y[b][t] = x[b][t], both of k elements, rounded as `rounding` says. y is f32. */
    PM_JOB_ROUND,
    /* Copies n rows of k elements, of the same type in x and y, for each batch. */
    PM_JOB_COPY,
    /* Copies like that, but y[b][t][j] = x[b][t][order[j]]. The order is matrix e of w, which has k
     * uint32_t and no scheme. Here e = (ids ? ids[t][b] : b) / repeat, or any if that names none.
     */
    PM_JOB_PERMUTE,
    /* The same with y[b][t][order[j]] = x[b][t][j]. */
    PM_JOB_UNPERMUTE,
    /* An engine's own work, which it appends to the queue itself. The job has no operands. */
    PM_JOB_ENGINE
} pm_job_kind;

typedef enum pm_epilogue { PM_EPILOGUE_NONE, PM_EPILOGUE_ADD, PM_EPILOGUE_GLU } pm_epilogue;

/* As in pm_product, except that `alpha` also holds PM_GLU_GEGLU_QUICK's factor. */
typedef struct pm_glu_params {
    pm_glu kind;
    float limit, alpha;
} pm_glu_params;

/* A job's part in the profile. */
typedef struct pm_profile_entry {
    struct pm_profile_row *row; /* or NULL */
    double products;            /* a fraction, if one was cut into several jobs */
    double seconds;             /* of its last run */
} pm_profile_entry;

/* Sizes are at least 1 and below 2^31, n * batch too, and strides are below 2^32 elements. */
struct pm_job {
    pm_job_kind kind;
    /* Whether it must wait for all earlier jobs. Those up to the next that waits are independent.
     */
    bool waits;
    uint64_t m, n, k, batch;
    pm_matrices w;
    pm_operand x, y, bias, extra, ids;
    uint64_t repeat;
    pm_epilogue epilogue;
    pm_glu_params glu; /* zeros without PM_EPILOGUE_GLU */
    /* Counts the calls that recorded the jobs. Within one call, equal operands x or ids hold equal
     * values, so a back end may prepare them once. */
    uint64_t call;
    /* The count of jobs right after this one that its launch computes too, by the same route. They
     * have its x, ids, scheme and sizes but for m, and packed weights. Either they are independent,
     * with its types and kind of epilogue; or this job is the gate of the one other, and its y need
     * not be written. */
    size_t fused;
    const pm_route *route;
    double estimated_seconds;
    /* Unless it is NULL, a run leaves the job's time on the device here: `wait` does, or else the
     * `enqueue` of a back end without replays. Jobs that ran side by side share their time. All
     * jobs of a program have one, or none has. */
    double *measured_seconds;
    pm_profile_entry profile; /* the runtime's own */
    struct {
        uint64_t first_row, rows;
    } gather;
    struct {
        pm_input_rounding kind;
        float scale;
        int32_t zero_point;
    } rounding;
    /* For a product's estimate: how the PM_JOB_ROUND before it made its x, if from f32 values. */
    pm_input_rounding x_rounded;
    struct {
        void (*enqueue)(void *user, void *queue);
        void *user;
    } engine;
};

enum { PM_MOST_FUSED = 4 }; /* with the first */

/* For the three kinds of copy: 0 for a plain one, 1 if it permutes, and 2 if it undoes that. */
static inline uint32_t pm_job_permutation(const pm_job *job) { return job->kind - PM_JOB_COPY; }

static inline bool pm_job_is_gated(const pm_job *job) {
    return job->fused && job[1].epilogue == PM_EPILOGUE_GLU;
}

/* The rows of W in the job's launch. */
static inline uint64_t pm_job_rows(const pm_job *job) {
    uint64_t rows = 0;
    for (size_t i = 0; i <= job->fused; i++) rows += job[i].m;
    return rows;
}

/* A copy of the job with real memory in the place of its stand-ins. */
static inline pm_job pm_job_bind(const pm_job *job, const pm_location *bindings) {
    pm_job bound = *job;
    pm_location w = pm_locate(bindings, job->w.memory, job->w.offset);
    bound.w.memory = w.memory;
    bound.w.offset = w.offset;
    pm_operand *operands[] = {&bound.x, &bound.y, &bound.bias, &bound.extra, &bound.ids};
    for (size_t i = 0; i < PM_COUNT(operands); i++) {
        pm_location place = pm_locate(bindings, operands[i]->memory, operands[i]->offset);
        operands[i]->memory = place.memory;
        operands[i]->offset = place.offset;
    }
    return bound;
}

/* The head of a back end's own struct for compiled jobs. */
typedef struct pm_program {
    uint64_t scratch_bytes; /* that a run needs at PM_BINDING_SCRATCH, with any contents */
} pm_program;

/* A band is PM_TILE_ROWS rows by all k columns. Zero bytes are a valid band of zero strips. */
typedef struct pm_layout {
    uint64_t (*band_bytes)(const pm_scheme *scheme, uint64_t k); /* a multiple of 64 */
    /* Called on a band of zero bytes for column = 0, 256, ... in order. The band is ordinary host
     * memory, aligned to 16 bytes. */
    void (*pack)(const pm_scheme *scheme, uint64_t k, uint64_t column, const pm_tile *tile,
                 void *band);
    /* Gives back what was packed, in every field that the scheme uses. */
    void (*unpack)(const pm_scheme *scheme, uint64_t k, uint64_t column, const void *band,
                   pm_tile *tile);
} pm_layout;

/* Whole bands to pack from rows of self-contained blocks, which lie in the device's memory. */
typedef struct pm_device_packing pm_device_packing;
struct pm_device_packing {
    const char *format; /* tells one `import` from another */
    pm_scheme scheme;
    uint64_t m, k, row_bytes, strip_bytes;
    /* The bands start at this row of a matrix, and may run on into the next matrices. */
    uint64_t first_row, bands;
    uint64_t source, target; /* the device addresses of that row, and of its packed matrix */
    /* Imports one full strip from host memory. */
    void (*import)(const pm_device_packing *self, const void *bytes, pm_strip *strip);
    const void *user;
};

#define PM_CANNOT_PACK(error, format)                                                              \
    PM_FAIL(error, PM_ERROR_UNSUPPORTED, "the device cannot pack %s", format)

struct pm_backend {
    const char *name;  /* in the ids of its devices */
    const char *title; /* in messages */
    const pm_layout *layout;
    bool is_numbered; /* it may have several devices, whose ids are name:0, name:1 and so on */
    bool is_foreign;  /* this kind of system never has it, so its absence is not logged */
    bool is_unproven; /* it has never run on its hardware, so every route is tried before use */
    /* Its kernels reach memory only through allocations that they are given. */
    bool lacks_addresses;
    bool fuses; /* it takes jobs whose `fused` is not 0 */
    /* New memory can cost as much as a product, so a context keeps its last scratch. */
    bool keeps_scratch;

    /* Returns a malloc'd array. With no driver or no device it fails, saying what to install. */
    pm_status (*list)(const pm_settings *settings, pm_description **devices, size_t *count,
                      pm_error *error);
    /* Opens device `index` of that list. */
    pm_status (*open)(const pm_settings *settings, size_t index, pm_device **device,
                      pm_error *error);
    void (*close)(pm_device *device);

    /* From 1 to limits.allocation bytes, aligned to PM_WEIGHT_ALIGNMENT. */
    pm_status (*allocate)(pm_device *device, uint64_t size, pm_memory **memory, pm_error *error);
    /* NULL for a back end that cannot use host memory in place. */
    pm_status (*wrap)(pm_device *device, void *host, uint64_t size, pm_memory **memory,
                      pm_error *error);
    void (*free)(pm_device *device, pm_memory *memory);
    /* Any offset and size. NULL `data` writes zeros. Both have finished when they return. */
    pm_status (*write)(pm_device *device, pm_memory *memory, uint64_t offset, const void *data,
                       uint64_t size, pm_error *error);
    pm_status (*read)(pm_device *device, const pm_memory *memory, uint64_t offset, void *data,
                      uint64_t size, pm_error *error);
    /* Host memory that those two reach without a copy, aligned to 16 bytes; or NULL if the system
     * grants none. Both are NULL in a back end that has no use for it. */
    void *(*pin)(pm_device *device, uint64_t size);
    void (*unpin)(pm_device *device, void *host);

    /* The jobs, at least one, and their memory stay unchanged and alive while the program is used.
     */
    pm_status (*compile)(pm_device *device, const pm_job *jobs, size_t count, pm_program **program,
                         pm_error *error);
    /* Appends one run to an engine's queue, as pm_prepared_enqueue() describes it, and refuses a
     * queue that cannot be one. It neither allocates, compiles, nor waits for a GPU. */
    pm_status (*enqueue)(pm_device *device, const pm_program *program, const pm_location *bindings,
                         void *queue, pm_error *error);
    void (*discard)(pm_device *device, pm_program *program);

    /* These four are NULL in a back end whose `enqueue` computes before it returns. The program and
     * the bindings outlive the replay. Replays run in the order of their submission, and each
     * submit that succeeds is followed by one wait before the next submit or the discard. */
    pm_status (*capture)(pm_device *device, const pm_program *program, const pm_location *bindings,
                         pm_replay **replay, pm_error *error);
    pm_status (*submit)(pm_device *device, pm_replay *replay, pm_error *error);
    pm_status (*wait)(pm_device *device, pm_replay *replay, double *seconds, pm_error *error);
    void (*discard_replay)(pm_device *device, pm_replay *replay);

    /* The rest is for sharing a device with an engine, and is NULL in a back end that cannot. */

    /* Opens the engine's device. If `options` bring none of its kind, it leaves `device` alone. */
    pm_status (*import_device)(const pm_settings *settings, const pm_context_options *options,
                               pm_device **device, pm_error *error);
    /* Fills the back end's own public struct of handles. */
    void (*export_device)(pm_device *device, void *handles);
    /* Freeing such memory leaves the engine's allocation alone. */
    pm_status (*import_memory)(pm_device *device, pm_native_memory native, uint64_t size,
                               pm_memory **memory, pm_error *error);
    pm_native_memory (*export_memory)(const pm_memory *memory);
    /* Orders what follows in an engine's queue after all that is in it, where the queue does not do
     * so itself. A back end that has this also runs PM_JOB_ENGINE. */
    void (*barrier)(pm_device *device, void *queue);
    pm_status (*create_shader)(pm_device *device, const uint32_t *code, size_t size,
                               uint64_t *handle, pm_error *error);
    /* With no bands it needs no queue, and only finds whether it can. */
    pm_status (*enqueue_packing)(pm_device *device, const pm_device_packing *work, void *queue,
                                 pm_error *error);
};

#endif
