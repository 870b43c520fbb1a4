/* packmul: quantized weights times activations.
 *
 *     y[n][m] = x[n][k] * W[m][k]^T        m output features, n tokens, k input features
 *
 * Open a context, pack each weight once, put x and y in buffers, record products, submit, wait. An
 * engine with its own memory and queue prepares its products instead, and enqueues them.
 *
 * Errors    A function that can fail returns a pm_status and, if `error` is not NULL, writes a
 *           message that names the cause. A failed call changes nothing, unless it says otherwise,
 *           and sets the handle it was to return to NULL. The library never aborts, and prints
 *           nothing but the table that $PACKMUL_PROFILE asks for.
 * Structs   A struct that starts with `struct_size` may grow in later releases. Start it from
 *           PM_INIT(type), also where the library fills it. Zero is every field's default. The
 *           other structs never change.
 * Lifetime  Handles may be released in any order: each keeps alive what it needs. Releasing NULL
 *           does nothing. The library keeps no pointer that it was given, unless it says so.
 * Threads   There is no global state, so separate contexts never meet. A context, a file, a weight,
 *           a buffer and a prepared product may be used by many threads at once, a recording by one
 *           at a time. Do not write to a buffer or a weight while another thread or submitted work
 *           uses the same bytes or matrix, nor read bytes that one writes. Any thread may release a
 *           handle, once no call that was given it still runs. A weight or a buffer serves only its
 *           own context.
 */
#ifndef PACKMUL_H
#define PACKMUL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define PM_API __attribute__((visibility("default")))
#else
#define PM_API
#endif

#define PM_VERSION_MAJOR 0
#define PM_VERSION_MINOR 1
#define PM_VERSION_PATCH 0

/* pm_product product = PM_INIT(pm_product); */
/* clang-format off */
#ifdef __cplusplus
#define PM_INIT(type) [] { type value{}; value.struct_size = sizeof(type); return value; }()
#else
#define PM_INIT(type) {.struct_size = sizeof(type)}
#endif
/* clang-format on */

/* The version of the library in use, such as "0.1.0". */
PM_API const char *pm_version(void);

/* ---- Errors and messages -------------------------------------------------------------------- */

typedef enum pm_status {
    PM_OK = 0,
    PM_ERROR_ARGUMENT = 1,    /* a wrong shape, size, name or combination */
    PM_ERROR_NOT_FOUND = 2,   /* no such file, tensor, format or route */
    PM_ERROR_IO = 3,          /* the system refused to read or write */
    PM_ERROR_BAD_FILE = 4,    /* damaged, incomplete, or not a model */
    PM_ERROR_UNSUPPORTED = 5, /* valid, but beyond this release, device or route */
    PM_ERROR_NO_DEVICE = 6,   /* no such device, or no driver for it */
    PM_ERROR_HOST_MEMORY = 7,
    PM_ERROR_DEVICE_MEMORY = 8,
    PM_ERROR_DEVICE_LOST = 9, /* release the context and open a new one */
    PM_ERROR_DRIVER = 10,     /* any other failure of the driver */
    PM_ERROR_CANCELLED = 11   /* a progress callback asked to stop */
} pm_status;

typedef struct pm_error {
    pm_status status;
    char message[1020];
} pm_error;

/* A few words for a status, such as "out of device memory". */
PM_API const char *pm_status_name(pm_status status);

typedef enum pm_log_level {
    PM_LOG_ERROR = 0,
    PM_LOG_WARNING = 1, /* works, but worse than it could: a fast kernel is off, say */
    PM_LOG_INFO = 2,
    PM_LOG_DEBUG = 3
} pm_log_level;

/* Receives one line with no newline, on any thread. It must not call the library. */
typedef void (*pm_log_fn)(void *user, pm_log_level level, const char *message);

/* Told how far a long call has come, on the calling thread. Returning false cancels the call. */
typedef bool (*pm_progress_fn)(void *user, uint64_t done, uint64_t total);

/* ---- Devices and contexts ------------------------------------------------------------------- */

typedef struct pm_context pm_context; /* an open device */
typedef struct pm_device_list pm_device_list;

typedef enum pm_device_kind {
    PM_DEVICE_CPU = 0,
    PM_DEVICE_DISCRETE_GPU = 1,
    PM_DEVICE_INTEGRATED_GPU = 2,
    PM_DEVICE_SOFTWARE_GPU = 3 /* a GPU driver that runs on the CPU, such as lavapipe */
} pm_device_kind;

/* Its strings live as long as the list or the context that they came from, and are never NULL. */
typedef struct pm_device_info {
    size_t struct_size;
    const char *id;       /* what pm_context_options.device takes: "cpu", "cuda:0", "metal" */
    const char *backend;  /* "cpu", "cuda", "vulkan", "metal" */
    const char *name;     /* "NVIDIA H100 80GB HBM3" */
    const char *driver;   /* name and version */
    const char *features; /* those in use, with commas between: see pm_context_options.disable */
    const char *note;     /* why it is unusable or untried, or a feature is off; or empty */
    uint64_t memory_bytes;
    pm_device_kind kind;
    uint32_t subgroup_size; /* 0 on the CPU */
    bool usable;
    const char *bus_id;       /* a GPU's PCI address, as in "0000:3b:00.0"; or empty */
    uint32_t vendor_id;       /* on CUDA and Vulkan, where 0x10de is NVIDIA; or else 0 */
    const char *architecture; /* a GPU's vendor and kind of chip, as in "nvidia-23xx"; or empty */
} pm_device_info;

/* Calls task(argument, i) once for each i < count, in any order and on any threads, and returns
 * when all have finished. Tasks never wait for each other. */
typedef void (*pm_parallel_for_fn)(void *user, size_t count,
                                   void (*task)(void *argument, size_t index), void *argument);

typedef struct pm_vulkan_device pm_vulkan_device;
typedef struct pm_cuda_device pm_cuda_device;

typedef enum pm_context_flag {
    PM_CONTEXT_UNTUNED = 1 << 0 /* does not load saved plans, as with $PACKMUL_UNTUNED=1 */
} pm_context_flag;

typedef struct pm_context_options {
    size_t struct_size;
    /* "auto", "cpu", "cuda[:N]", "vulkan[:N]" or "metal". NULL: $PACKMUL_DEVICE, or else "auto".
     * "auto" takes the best real GPU, through CUDA if it can, or else the CPU. "vulkan" takes a
     * software driver if there is nothing else. */
    const char *device;
    /* Features to leave unused, with commas between, on top of those in $PACKMUL_DISABLE.
     * Vulkan has "matrix", "integer_dot" and "subgroup"; Metal has the first and the last. CUDA has
     * "matrix", "wgmma", "clusters" and "dependent_launch". An x86 CPU has "avx2" and, on top of
     * it, "avx_vnni" and "avx512_vnni"; an Arm CPU has "dotprod" and, on top of it, "i8mm". */
    const char *disable;
    /* Limits to lower, as in "allocation=134217728,workgroups=65535", on top of those in
     * $PACKMUL_LIMITS: "allocation" and "shared" in bytes, "workgroups" along one axis, "threads"
     * in one workgroup, and "submit", the estimated microseconds of one submission. */
    const char *limits;
    pm_log_fn log; /* kept, with log_user; NULL drops all messages */
    void *log_user;
    pm_parallel_for_fn parallel_for; /* kept, with its user; NULL: the library's own threads */
    void *parallel_for_user;
    const pm_vulkan_device *vulkan; /* an engine's own device, in place of `device` */
    /* For packing, large transfers and CPU products; 0: the usable cores. Fewer are used if the
     * system cannot start them. They are OpenMP's, which ends the process if memory or threads run
     * out later on; 1, or a parallel_for, does without it. */
    uint64_t threads;
    /* The folder for plans, the self-check's results and CUDA's kernels. NULL:
     * $XDG_CACHE_HOME/packmul, or else ~/.cache/packmul. "": nothing is read or saved. */
    const char *cache;
    uint64_t flags;             /* pm_context_flag bits */
    const pm_cuda_device *cuda; /* an engine's own context, in place of `device` */
} pm_context_options;

/* The default number of threads, at least 1: the cores of the affinity mask, or of OpenMP's places
 * if it binds threads, within the control group's CPU quota and $OMP_THREAD_LIMIT. */
PM_API size_t pm_usable_cores(void);

/* Lists the devices without opening them. The CPU is always there; a missing driver is logged as
 * information and is no error. `options` may be NULL. */
PM_API pm_status pm_device_list_create(const pm_context_options *options, pm_device_list **list,
                                       pm_error *error);
PM_API size_t pm_device_list_count(const pm_device_list *list);
PM_API pm_status pm_device_list_get(const pm_device_list *list, size_t index, pm_device_info *info,
                                    pm_error *error);
PM_API void pm_device_list_release(pm_device_list *list);

/* `options` may be NULL. */
PM_API pm_status pm_context_open(const pm_context_options *options, pm_context **context,
                                 pm_error *error);
PM_API pm_status pm_context_device(const pm_context *context, pm_device_info *info,
                                   pm_error *error);
PM_API void pm_context_release(pm_context *context);

/* The lower of the device's own limits and those of pm_context_options.limits. */
typedef struct pm_device_limits {
    size_t struct_size;
    uint64_t allocation; /* bytes; a larger buffer is made of several allocations */
    uint64_t shared;     /* bytes of a workgroup's memory */
    uint64_t workgroups; /* along one axis */
    uint64_t threads;    /* in one workgroup */
} pm_device_limits;

PM_API pm_status pm_context_limits(const pm_context *context, pm_device_limits *limits,
                                   pm_error *error);

/* ---- Buffers -------------------------------------------------------------------------------- */

typedef struct pm_buffer pm_buffer; /* bytes on the device */

typedef enum pm_dtype { PM_F32 = 0, PM_F16 = 1, PM_BF16 = 2 } pm_dtype;

/* Its contents start undefined. It may be larger than the device's largest allocation. */
PM_API pm_status pm_buffer_create(pm_context *context, uint64_t size, pm_buffer **buffer,
                                  pm_error *error);
/* A buffer over the caller's memory, which must outlive it and every recording or weight that uses
 * it. Only the CPU can do this. */
PM_API pm_status pm_buffer_wrap(pm_context *context, void *memory, uint64_t size,
                                pm_buffer **buffer, pm_error *error);
PM_API uint64_t pm_buffer_size(const pm_buffer *buffer);
/* Both have finished when they return. Neither waits for submitted recordings. */
PM_API pm_status pm_buffer_write(pm_buffer *buffer, uint64_t offset, const void *data, size_t size,
                                 pm_error *error);
PM_API pm_status pm_buffer_read(const pm_buffer *buffer, uint64_t offset, void *data, size_t size,
                                pm_error *error);
PM_API void pm_buffer_release(pm_buffer *buffer);

/* Converts `count` elements on the host, rounding to the nearest even. */
PM_API pm_status pm_convert(pm_dtype from, const void *source, pm_dtype to, void *target,
                            size_t count, pm_error *error);

/* ---- Formats -------------------------------------------------------------------------------- */

/* A format is named by a string such as "q4_K", in any case. docs/formats.md lists them. */

/* Names in turn, and NULL past the last. A family with parameters is listed by examples. */
PM_API const char *pm_format_name(size_t index);

typedef struct pm_format_info {
    size_t struct_size;
    char name[48];       /* the usual spelling */
    uint64_t k_multiple; /* k must be a multiple of this */
    uint32_t bits;       /* of one packed code or dense element */
    uint32_t group;      /* weights that share a scale; 0: a whole row, or no scale */
    int32_t ggml_type;   /* its number in GGUF files, or -1 */
} pm_format_info;

PM_API pm_status pm_format_describe(const char *format, pm_format_info *info, pm_error *error);

/* `count` matrices of m rows and k columns: one, or a stack of experts or of a batch. Rows are
 * numbered through the whole stack, from 0 to count * m - 1. */
typedef struct pm_weight_desc {
    size_t struct_size;
    const char *format;
    uint64_t m, k;
    uint64_t count;      /* 0 means 1 */
    double global_scale; /* for formats that have one for the whole tensor; 0: none */
    /* [count] numbers, of which each multiplies all the weights of its matrix, in any format. NULL:
     * none. A model's side scales come here, such as those of NVFP4's experts. In "fp4_g16_e4m3"
     * alone they divide, as compressed-tensors defines. */
    const float *matrix_scales;
    /* [count][k], for GPTQ's act-order: column j of a matrix's source is its column
     * column_order[j]. Products, gathers and f32 values all have the true order. NULL: none. */
    const uint32_t *column_order;
} pm_weight_desc;

/* Some rows of a weight in host memory, exactly as the format's own library stores a tensor of that
 * many rows. A GGUF type has `data` alone. No alignment is needed. Sizes are in bytes and must be
 * exact, which catches a wrong shape. */
typedef struct pm_source {
    size_t struct_size;
    const void *data, *scales, *offsets;
    size_t data_size, scales_size, offsets_size;
} pm_source;

/* The same, for the library to write to. */
typedef struct pm_target {
    size_t struct_size;
    void *data, *scales, *offsets;
    size_t data_size, scales_size, offsets_size;
} pm_target;

/* Sets the three sizes for all of desc's rows. The pointers stay as they are. */
PM_API pm_status pm_source_sizes(const pm_weight_desc *desc, pm_target *sizes, pm_error *error);

/* The exact values of some of source's rows, as f32 [row_count][k]. It needs no device. */
PM_API pm_status pm_dequantize(const pm_weight_desc *desc, const pm_source *source,
                               uint64_t first_row, uint64_t row_count, float *values,
                               pm_error *error);

/* Rounds f32 [count * m][k] to the nearest values of the format. Not every format can, and desc may
 * have neither matrix_scales nor a column_order. */
PM_API pm_status pm_quantize(const pm_weight_desc *desc, const float *values,
                             const pm_target *target, pm_error *error);

/* Valid random weights for tests and benchmarks, with a mean near 0 and a root mean square near
 * `rms`, before any matrix_scales. The same seed gives the same bytes within a release. */
PM_API pm_status pm_randomize(const pm_weight_desc *desc, uint64_t seed, double rms,
                              const pm_target *target, pm_error *error);

/* ---- Model files ---------------------------------------------------------------------------- */

typedef struct pm_file pm_file; /* a memory-mapped model */

#define PM_MAX_RANK 8

/* Its pointers live as long as the file. */
typedef struct pm_tensor_info {
    size_t struct_size;
    const char *name;    /* from the file: escape it before you show it */
    const char *format;  /* for a type that we do not know, a description such as "type 77" */
    const char *problem; /* why it cannot be a weight; NULL if it can */
    uint64_t shape[PM_MAX_RANK]; /* outermost first, as in NumPy; k is last */
    uint64_t rank;
    uint64_t m, k, count; /* the shape as a weight */
    uint64_t file_bytes;  /* with all its scales and offsets; 0 if the type is unknown */
} pm_tensor_info;

/* Opens a model. This reads only its headers, side scales, zero points and g_idx. Once one of its
 * files has been written to, pm_file_source() and pm_weight_load() fail with PM_ERROR_BAD_FILE for
 * the tensors in it. */
PM_API pm_status pm_file_open(const char *path, pm_file **file, pm_error *error);
/* A description, such as "GGUF version 3". */
PM_API const char *pm_file_kind(const pm_file *file);
PM_API size_t pm_file_tensor_count(const pm_file *file);
PM_API pm_status pm_file_tensor(const pm_file *file, size_t index, pm_tensor_info *info,
                                pm_error *error);
/* For an unknown name, the message suggests the closest ones. */
PM_API pm_status pm_file_find(const pm_file *file, const char *name, size_t *index,
                              pm_error *error);
/* Describes a tensor, with its side scales, and points `source`, unless it is NULL, into the
 * mapping. The file must not be written to while those pointers are in use. Arrays that must be
 * rearranged, such as GPTQ's, are copies that take memory until the file is released. */
PM_API pm_status pm_file_source(const pm_file *file, size_t index, pm_weight_desc *desc,
                                pm_source *source, pm_error *error);
PM_API void pm_file_release(pm_file *file);

/* ---- Weights -------------------------------------------------------------------------------- */

typedef struct pm_weight pm_weight; /* packed, on the device */

#define PM_WEIGHT_ALIGNMENT 128

typedef enum pm_weight_flag {
    /* With no source, `storage` is not cleared. It holds what an earlier weight of this description
     * left there, or will be written before its use. */
    PM_WEIGHT_KEEP_STORAGE = 1 << 0
} pm_weight_flag;

typedef struct pm_weight_options {
    size_t struct_size;
    /* Keeps the weight in this buffer, in pm_weight_size() bytes from storage_offset, which is a
     * multiple of PM_WEIGHT_ALIGNMENT. NULL: in memory of its own.
     *
     * With a placeholder and no source, the weight is a stand-in, which lets one prepared product
     * serve many layers. Each run's span holds the storage of a weight with the same description,
     * except that the values of its matrix_scales may differ.
     */
    pm_buffer *storage;
    uint64_t storage_offset;
    pm_progress_fn progress; /* in rows */
    void *progress_user;
    uint64_t flags; /* pm_weight_flag bits */
} pm_weight_options;

/* The bytes that such a weight would take on the device. It allocates nothing. */
PM_API pm_status pm_weight_size(const pm_context *context, const pm_weight_desc *desc,
                                uint64_t *bytes, pm_error *error);

/* Packs `source`, which is not needed afterwards. If it is NULL, the weight is all zeros until
 * pm_weight_write() fills it. `options` may be NULL. A failure may leave `storage` half written. */
PM_API pm_status pm_weight_create(pm_context *context, const pm_weight_desc *desc,
                                  const pm_source *source, const pm_weight_options *options,
                                  pm_weight **weight, pm_error *error);
/* The same from a file's tensor. It holds only a little of the file in memory at a time, or two
 * copies of a tensor that must be rearranged. */
PM_API pm_status pm_weight_load(pm_context *context, const pm_file *file, const char *tensor,
                                const pm_weight_options *options, pm_weight **weight,
                                pm_error *error);
/* What desc points to lives as long as the weight. */
PM_API pm_status pm_weight_describe(const pm_weight *weight, pm_weight_desc *desc, pm_error *error);

/* The bytes of a band, which is 16 rows of a matrix or its last few. In `storage` the bands follow
 * each other, and may be copied between a context's weights of the same format and k. */
PM_API uint64_t pm_weight_band_bytes(const pm_weight *weight);

/* Replaces any rows, in any order; recordings see the new values. `source` holds just these rows.
 * A failure of the device may leave them half written. */
PM_API pm_status pm_weight_write(pm_weight *weight, uint64_t first_row, uint64_t row_count,
                                 const pm_source *source, pm_error *error);
/* Gives rows back in their source format. With all of the weight's description, they have the same
 * values. */
PM_API pm_status pm_weight_export(const pm_weight *weight, uint64_t first_row, uint64_t row_count,
                                  const pm_target *target, pm_error *error);
/* The exact values of consecutive rows, as f32 [row_count][k] in host memory. */
PM_API pm_status pm_weight_unpack(const pm_weight *weight, uint64_t first_row, uint64_t row_count,
                                  float *values, pm_error *error);
/* The same for the listed rows. pm_record_gather() does this on the device. */
PM_API pm_status pm_weight_gather(const pm_weight *weight, const uint64_t *rows, size_t row_count,
                                  float *values, pm_error *error);
PM_API void pm_weight_release(pm_weight *weight);

/* ---- Products ------------------------------------------------------------------------------- */

/* What a product may round. Sums are always f32 or exact. Errors are relative L2 errors against
 * float64 on random data, before y is rounded to its own type. */
typedef enum pm_precision {
    PM_PRECISION_DEFAULT = 0, /* PM_PRECISION_INT8 */
    PM_PRECISION_F32 = 1,     /* f32 throughout: under 1e-5 */
    PM_PRECISION_F16 = 2,     /* f16 operands: under 1e-3 */
    PM_PRECISION_INT8 = 3     /* also activations rounded to 8 bits per block: under 1e-2 */
} pm_precision;

/* Rows of floats in a buffer. Element c of row r in batch (b0, b1) is the element
 * b1 * batch_stride[1] + b0 * batch_stride[0] + r * row_stride + c from `offset`. */
typedef struct pm_view {
    pm_buffer *buffer;
    uint64_t offset;          /* bytes, a multiple of the element's size */
    uint64_t row_stride;      /* elements; 0: the row's length */
    uint64_t batch_stride[2]; /* elements; 0: every batch reads the same rows */
    pm_dtype type;
} pm_view;

/* Rows of int32_t in a buffer. */
typedef struct pm_indices {
    pm_buffer *buffer;
    uint64_t offset;     /* bytes, a multiple of 4 */
    uint64_t row_stride; /* elements; 0: the row's length */
} pm_indices;

/* Rounding of x that is part of a model's definition, as in ExecuTorch's int8-activation linears:
 * x becomes scale * (clamp(round(x / scale) + zero_point, -128, 127) - zero_point). */
typedef enum pm_input_rounding {
    PM_INPUT_AS_IS = 0,
    PM_INPUT_INT8_PER_TOKEN = 1, /* scale and zero point come from each token's range */
    PM_INPUT_INT8_STATIC = 2     /* they are input_scale and input_zero_point */
} pm_input_rounding;

typedef enum pm_product_flag {
    /* On one device and build, a token's output bits depend neither on n, the batches, its position
     * and the other tokens, nor on tuning. */
    PM_PRODUCT_BATCH_INVARIANT = 1 << 0,
    PM_PRODUCT_UNTUNED = 1 << 1 /* the planner goes by its estimates alone */
} pm_product_flag;

/* How a gate g and the up value v make y. The names and formulas are those of ggml's GLU. */
typedef enum pm_glu {
    PM_GLU_SWIGLU = 0,      /* v * g * sigmoid(g) */
    PM_GLU_GEGLU = 1,       /* v * g * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g^3))) / 2 */
    PM_GLU_GEGLU_ERF = 2,   /* v * g * (1 + erf(g / sqrt(2))) / 2 */
    PM_GLU_GEGLU_QUICK = 3, /* v * g * sigmoid(1.702 * g) */
    PM_GLU_REGLU = 4,       /* v * max(g, 0) */
    PM_GLU_SWIGLU_OAI = 5   /* (v + 1) * g * sigmoid(glu_alpha * g), as in gpt-oss */
} pm_glu;

/* y = x * W^T + bias, then gated by x * gate^T + gate_bias as `glu` says, or plus residual. A view
 * whose buffer is NULL is absent. y must not overlap itself or an input, except that it may be the
 * very same view as `residual`. Sizes and strides are below 2^31 and 2^32. n may be 0, and nothing
 * is done. */
typedef struct pm_product {
    size_t struct_size;
    const pm_weight *weight;
    pm_view x; /* [n][k] */
    pm_view y; /* [n][m] */
    uint64_t n;
    pm_view bias;     /* [m]; row_stride leads to the next matrix's, and here 0 means one for all */
    pm_view residual; /* like y */

    /* Batches, inner axis first; 0 means 1. Along each axis there are weight_batch[i] matrices, a
     * divisor of batch[i], and each serves batch[i] / weight_batch[i] consecutive batches, as in
     * grouped-query attention. For a packed weight their product is its count; {0, 0} means
     * {count, 1}. */
    uint64_t batch[2];
    uint64_t weight_batch[2];

    /* In place of `weight`: plain floats [unpacked_m][unpacked_k] that may change between
     * submissions, such as a KV cache. Its batch strides lead from matrix to matrix. */
    pm_view unpacked;
    uint64_t unpacked_m, unpacked_k;

    /* Mixture of experts: int32_t [n][batch[0]], read on the device. Batch b0 of a token is one of
     * its slots and uses the matrix that its id names, so x.batch_stride[0] is 0 for a shared
     * input. Ids may repeat. For -1, or any id that names no matrix, the product and the bias count
     * as 0. batch[1] and weight_batch stay 0. */
    pm_indices experts;

    const pm_weight *gate; /* of the same m, k and count as `weight`; excludes `residual` */
    pm_view gate_bias;

    pm_precision precision;
    pm_input_rounding input_rounding;
    float input_scale;
    int32_t input_zero_point;

    const char *route; /* forces a route by name; NULL lets the planner choose */
    uint64_t flags;    /* pm_product_flag bits */

    /* These three need a gate. */
    pm_glu glu;
    float glu_limit; /* unless 0, g is first capped at it, and v clamped to plus or minus it */
    float glu_alpha; /* for PM_GLU_SWIGLU_OAI only; 0 means gpt-oss's 1.702 */
} pm_product;

/* y[i] = row ids[i] of the weight, exactly if y is f32. An id that names no row gives zeros. */
typedef struct pm_gather {
    size_t struct_size;
    const pm_weight *weight;
    pm_indices ids; /* [n] */
    pm_view y;      /* [n][k] */
    uint64_t n;
} pm_gather;

/* A list of operations that can be submitted any number of times. They take effect in the order in
 * which they were recorded, on whatever the buffers hold when they run. */
typedef struct pm_recording pm_recording;

PM_API pm_status pm_recording_create(pm_context *context, pm_recording **recording,
                                     pm_error *error);
PM_API pm_status pm_record_product(pm_recording *recording, const pm_product *product,
                                   pm_error *error);
/* Products of which none writes what another reads or writes, such as Q, K and V. They may run side
 * by side or in one launch, and those with the same x prepare it once. */
PM_API pm_status pm_record_products(pm_recording *recording, const pm_product *const *products,
                                    size_t count, pm_error *error);
PM_API pm_status pm_record_gather(pm_recording *recording, const pm_gather *gather,
                                  pm_error *error);
/* Compiles kernels and allocates scratch memory now, which the first submission would otherwise do.
 * Recording more afterwards is allowed. */
PM_API pm_status pm_recording_prepare(pm_recording *recording, pm_error *error);
/* Starts the work, which a GPU does in the background. Recordings of one context run in the order
 * of their submission. Submitting, changing or releasing a running recording waits for it first. */
PM_API pm_status pm_recording_submit(pm_recording *recording, pm_error *error);
/* `seconds`, unless NULL, receives how long the last submission took on the device. */
PM_API pm_status pm_recording_wait(pm_recording *recording, double *seconds, pm_error *error);
/* Has it keep its temporaries and scratch in `buffer` as far as they fit, so that many recordings
 * can share that memory. The buffer lies in one allocation, and NULL takes it back. Each call that
 * is recorded may overwrite it, and expects nothing of its contents. It must hold no operand. */
PM_API pm_status pm_recording_lend_workspace(pm_recording *recording, pm_buffer *buffer,
                                             pm_error *error);
/* The bytes of its own that it holds for temporaries and scratch, once it is prepared. */
PM_API uint64_t pm_recording_workspace(const pm_recording *recording);
/* Empties the recording, and lets go of its weights and buffers. */
PM_API pm_status pm_recording_reset(pm_recording *recording, pm_error *error);
PM_API void pm_recording_release(pm_recording *recording);

/* Records, submits and waits for one product. */
PM_API pm_status pm_multiply(pm_context *context, const pm_product *product, pm_error *error);

/* ---- Prepared products ---------------------------------------------------------------------- */

/* Products that are planned and compiled once, and then run on any memory and on an engine's own
 * queue. A prepared product never changes, so any number of its runs may be in flight. */
typedef struct pm_prepared pm_prepared;

#define PM_MAX_PLACEHOLDERS 64
#define PM_SPAN_ALIGNMENT 16
#define PM_WORKSPACE_ALIGNMENT 64

/* A buffer with no memory and a size of 0. In the views and weights of a prepared product it stands
 * for spans[index] of pm_prepared_enqueue(). The functions on routes accept it too. */
PM_API pm_status pm_buffer_placeholder(pm_context *context, size_t index, pm_buffer **buffer,
                                       pm_error *error);

/* Takes products as pm_record_products() does, with views in placeholders, in real buffers or in
 * both. Products share the work on x if they have it at the same offset of the same placeholder. */
PM_API pm_status pm_prepared_create(pm_context *context, const pm_product *const *products,
                                    size_t count, pm_prepared **prepared, pm_error *error);
PM_API pm_status pm_prepared_create_gather(pm_context *context, const pm_gather *gather,
                                           pm_prepared **prepared, pm_error *error);
/* The bytes of device memory that a run needs to itself until it ends. It may be 0. */
PM_API uint64_t pm_prepared_workspace(const pm_prepared *prepared);
/* About how long a run takes, so that an engine can keep its submissions short for a watchdog. */
PM_API double pm_prepared_seconds(const pm_prepared *prepared);

/* Bytes on the device, within one allocation. */
typedef struct pm_span {
    pm_buffer *buffer;
    /* Bytes from the buffer's start. With no buffer it is the address itself: a CUdeviceptr, a
     * VkDeviceAddress, or a pointer on the CPU. Metal needs a buffer. */
    uint64_t offset;
    uint64_t size; /* with a buffer, 0 means up to its end */
} pm_span;

/* Appends one run to `queue`. It never allocates, compiles, writes a file or waits for a GPU.
 *
 * Each span that is used starts at a multiple of PM_SPAN_ALIGNMENT. For a tensor that does not,
 * round its address down, and prepare the product with the remainder as the view's offset. The rule
 * on overlaps holds for the spans' bytes, so y and residual may get the same span. `workspace`
 * starts at a multiple of PM_WORKSPACE_ALIGNMENT, needs no contents, and may be NULL if 0 bytes are
 * needed. The prepared product and all of this memory must stay alive until the run has ended.
 *
 *     CPU     `queue` is NULL, and the run has ended when the call returns.
 *     CUDA    `queue` is a CUstream, which may be NULL or be capturing a graph. The run needs only
 *             the memory, the weights and the context, so the prepared product may go earlier.
 *     Vulkan  `queue` is a VkCommandBuffer that is being recorded. The run acts as one dispatch
 *             that also writes the workspace: it has no barrier before or after it, and changes the
 *             bound compute pipeline and the push constants.
 *     Metal   `queue` is an id<MTLCommandBuffer> with no open encoder. The run adds one encoder.
 *
 * If the driver fails, a part of the run may have been appended. */
PM_API pm_status pm_prepared_enqueue(const pm_prepared *prepared, const pm_span *spans,
                                     size_t count, const pm_span *workspace, void *queue,
                                     pm_error *error);
PM_API void pm_prepared_release(pm_prepared *prepared);

/* ---- Routes --------------------------------------------------------------------------------- */

/* A route is one way to compute a product on a device. Route names are tuning data, outside the
 * API: they come and go between releases, so list them and do not write them into programs. */

/* Its strings live as long as the context, and `declined` is static. */
typedef struct pm_route_info {
    size_t struct_size;
    const char *name;
    const char *family;   /* routes that differ only in their tiles */
    const char *declined; /* why it cannot compute the product; NULL if it can */
    double estimated_seconds;
    uint64_t scratch_bytes;
    pm_precision precision; /* the strictest that it meets */
    bool miscomputes; /* the self-check has caught its family, so it runs only if it is forced */
    double modelled_seconds; /* the estimate before the architecture's table corrects it */
} pm_route_info;

PM_API size_t pm_route_count(const pm_context *context);
/* Describes a route and, unless `product` is NULL, how it would do on it. */
PM_API pm_status pm_route_describe(const pm_context *context, size_t index,
                                   const pm_product *product, pm_route_info *info, pm_error *error);
/* The index of the route that recording this product would use. */
PM_API pm_status pm_route_choose(const pm_context *context, const pm_product *product,
                                 size_t *index, pm_error *error);

typedef enum pm_basis {
    PM_BASIS_ESTIMATE = 0,  /* the cost model expects it to be the fastest */
    PM_BASIS_PLAN = 1,      /* tuning found it */
    PM_BASIS_INVARIANT = 2, /* the fastest by estimate in the weight's one order of summation */
    PM_BASIS_FORCED = 3
} pm_basis;

typedef struct pm_route_choice {
    size_t struct_size;
    size_t index;
    uint64_t jobs;            /* the pieces that the product is computed in */
    uint64_t first_n, last_n; /* the plan's interval; 0 on any other basis */
    pm_basis basis;
} pm_route_choice;

/* The same as pm_route_choose(), with the reason. */
PM_API pm_status pm_route_explain(const pm_context *context, const pm_product *product,
                                  pm_route_choice *choice, pm_error *error);

/* ---- Tuning --------------------------------------------------------------------------------- */

/* A plan names the route for one shape of weight, one precision and an interval of n. Plans apply
 * to products that are recorded afterwards. A context loads its device's plans when it opens. */

typedef struct pm_tune_shape {
    size_t struct_size;
    const char *format;
    uint64_t m, k;
    uint64_t count; /* matrices; 0 means 1 */
    uint64_t slots; /* experts for each token; 0: no experts, and each matrix has its own x */
    const uint64_t *tokens; /* the n to measure, in any order; NULL: steps from 1 to 2048 */
    size_t token_count;
    pm_precision precision;
    bool unpacked; /* f32, f16 or bf16 in a buffer, as pm_product.unpacked */
} pm_tune_shape;

/* What was measured at one n. Its strings live as long as the context. */
typedef struct pm_tune_result {
    size_t struct_size;
    size_t shape; /* its index */
    uint64_t n;
    uint64_t first_n, last_n; /* the plan's interval; UINT64_MAX: it has no end */
    const char *route, *default_route;
    double seconds, default_seconds; /* of one product; the latter NaN if that route was wrong */
    uint64_t candidates;
} pm_tune_result;

typedef struct pm_tune_options {
    size_t struct_size;
    /* About how long to measure, for all shapes together; 0 means 30. Compiling comes on top. If it
     * runs out, the largest n get no plan. */
    double seconds;
    pm_progress_fn progress;
    void *progress_user;
    /* Told of each plan, on the calling thread, once its shape is done. */
    void (*report)(void *user, const pm_tune_result *result);
    void *report_user;
} pm_tune_options;

/* Times routes on random weights of these shapes, then uses and saves the winners. The device
 * should be idle otherwise. What was found before a failure or a cancellation is kept. A cache that
 * cannot be written costs a warning. `options` may be NULL. */
PM_API pm_status pm_tune(pm_context *context, const pm_tune_shape *const *shapes, size_t count,
                         const pm_tune_options *options, pm_error *error);

/* The context's plans as text, which every later release can import. Free it with pm_text_release.
 */
PM_API pm_status pm_plans_export(const pm_context *context, char **text, pm_error *error);
PM_API void pm_text_release(char *text);

typedef enum pm_import_flag { PM_IMPORT_ANY_DEVICE = 1 << 0 } pm_import_flag;

/* Uses and saves the plans that `text` has for a device of this name, whatever driver and build
 * they were made with. Those for routes that the device lacks are passed over, and it fails if none
 * is left. `flags` are pm_import_flag bits. `count`, unless NULL, receives how many were taken. A
 * cache that cannot be written costs a warning. */
PM_API pm_status pm_plans_import(pm_context *context, const char *text, uint64_t flags,
                                 size_t *count, pm_error *error);

/* ---- Sharing a CUDA context with an engine -------------------------------------------------- */

/* "cuda:N" is the primary context of device N, which the CUDA runtime and PyTorch use too, so their
 * pointers and streams need nothing more than pm_prepared_enqueue(). Every call leaves the thread's
 * current context as it was. */
struct pm_cuda_device {
    size_t struct_size;
    void *context; /* CUcontext; it must outlive every handle of packmul's context */
};

/* The context's CUcontext, for an engine that lets packmul create it. */
PM_API pm_status pm_cuda_get_device(const pm_context *context, pm_cuda_device *device,
                                    pm_error *error);
/* A buffer over an engine's device memory, which must outlive every use. `address` is a CUdeviceptr
 * and a multiple of 16. Transfers and submitted recordings do not wait for the engine's streams. */
PM_API pm_status pm_cuda_wrap_buffer(pm_context *context, uint64_t address, uint64_t size,
                                     pm_buffer **buffer, pm_error *error);
/* A buffer's CUdeviceptr. It fails for a buffer that is larger than one allocation. */
PM_API pm_status pm_cuda_get_buffer(const pm_buffer *buffer, uint64_t *address, pm_error *error);
/* Appends the recording to an engine's CUstream, which may be NULL or be capturing a graph. The
 * recording must stay alive and unchanged while that work or graph may run, and has one workspace,
 * so its runs must not overlap. */
PM_API pm_status pm_cuda_enqueue(pm_recording *recording, void *stream, pm_error *error);
/* Like pm_weight_write(), but the card does the packing, in an engine's CUstream. The rows are at
 * the CUdeviceptr `source`, and must not overlap their packed bands. It takes most of ggml's
 * quantized formats, if the rows start and end at a multiple of 16 in their matrix or at its end.
 * For all else it gives PM_ERROR_UNSUPPORTED, as a call with no rows finds out. The first call for
 * a format compiles a kernel and tries it, and so may wait for the card. */
PM_API pm_status pm_cuda_enqueue_write(pm_weight *weight, uint64_t first_row, uint64_t row_count,
                                       uint64_t source, void *stream, pm_error *error);

/* ---- Sharing a Vulkan device with an engine ------------------------------------------------- */

/* Handles are given as void * and uint64_t, so that this header needs no Vulkan header.
 *
 * The device is of Vulkan 1.2 or later, with bufferDeviceAddress and storageBuffer16BitAccess on.
 * `features` says what else is on:
 *     "integer_dot"  shaderIntegerDotProduct
 *     "subgroup"     shaderInt64, subgroupSizeControl and computeFullSubgroups
 *     "matrix"       those three, cooperativeMatrix, shaderFloat16 and vulkanMemoryModel */
struct pm_vulkan_device {
    size_t struct_size;
    void (*get_instance_proc_addr)(void); /* PFN_vkGetInstanceProcAddr */
    void *instance;                       /* VkInstance */
    void *physical_device;                /* VkPhysicalDevice */
    void *device; /* VkDevice; it must outlive every handle of the context */
    void *queue;  /* VkQueue, able to compute */
    uint32_t queue_family;
    uint32_t api_version; /* that the instance was created for */
    const char *features; /* with commas between; NULL: none */
    /* Called around each use of the queue, for an engine that submits from other threads. */
    void (*lock_queue)(void *user);
    void (*unlock_queue)(void *user);
    void *queue_user;
};

/* The context's device, for an engine that lets packmul create it. The locks are always set. */
PM_API pm_status pm_vulkan_get_device(const pm_context *context, pm_vulkan_device *device,
                                      pm_error *error);
/* A buffer over part of an engine's VkBuffer, which must outlive every use and allow storage,
 * device addresses and both transfers. `offset` is a multiple of 16. */
PM_API pm_status pm_vulkan_wrap_buffer(pm_context *context, uint64_t vk_buffer, uint64_t offset,
                                       uint64_t size, pm_buffer **buffer, pm_error *error);
/* The VkBuffer behind a buffer, where in it the buffer starts, and that place's device address.
 * Each may be NULL. It fails for a buffer that is larger than one allocation. */
PM_API pm_status pm_vulkan_get_buffer(const pm_buffer *buffer, uint64_t *vk_buffer,
                                      uint64_t *offset, uint64_t *address, pm_error *error);
/* Writes the recording into an engine's VkCommandBuffer, with barriers before and after against
 * compute shaders and transfers. It changes the bound compute pipeline and the push constants. The
 * recording must stay alive and unchanged until the command buffer is reset or freed. It is written
 * whole, so keeping a submission short enough for a watchdog is up to the engine. */
PM_API pm_status pm_vulkan_encode(pm_recording *recording, void *command_buffer, pm_error *error);

/* Like pm_weight_write(), but the device does the packing, from the device address `source`, a
 * multiple of 4. It writes one dispatch, without barriers, into an engine's VkCommandBuffer, and
 * changes the bound compute pipeline and the push constants. It takes most of ggml's quantized
 * formats, if m, first_row and row_count are multiples of 16 and k is one of 64. For all else it
 * gives PM_ERROR_UNSUPPORTED, as a call with no rows and no command buffer finds out. */
PM_API pm_status pm_vulkan_encode_write(pm_weight *weight, uint64_t first_row, uint64_t row_count,
                                        uint64_t source, void *command_buffer, pm_error *error);

/* Makes a VkShaderModule, which the engine destroys, from `size` bytes of SPIR-V with one entry
 * point and no float modes. It adds those of packmul's own kernels, as far as the device has them:
 * to keep subnormal f16, and to round to nearest. */
PM_API pm_status pm_vulkan_create_shader(const pm_context *context, const uint32_t *code,
                                         size_t size, uint64_t *vk_shader_module, pm_error *error);

typedef enum pm_dispatches_flag {
    /* If the previous call also recorded dispatches, these need no barrier after them. No call
     * since the last barrier, this one included, may write what another reads or writes. */
    PM_DISPATCHES_INDEPENDENT = 1 << 0
} pm_dispatches_flag;

/* The other way round: an engine's own dispatches, such as a norm, as one call of a recording. */
typedef struct pm_vulkan_dispatches {
    size_t struct_size;
    /* Writes compute dispatches into a VkCommandBuffer, each time that the recording is prepared or
     * encoded. They see what earlier calls wrote, and later calls see what they write. Of the
     * library it may call only pm_prepared_enqueue(). It is kept, with `user`, until the recording
     * is reset or released. */
    void (*write)(void *user, void *command_buffer);
    void *user;
    const char *name; /* their row in the profile; NULL: none */
    /* About how long they take, so that long work is cut into short submissions. */
    double estimated_seconds;
    uint64_t flags; /* pm_dispatches_flag bits */
} pm_vulkan_dispatches;

PM_API pm_status pm_vulkan_record_dispatches(pm_recording *recording,
                                             const pm_vulkan_dispatches *dispatches,
                                             pm_error *error);

#ifdef __cplusplus
}
#endif

#endif
