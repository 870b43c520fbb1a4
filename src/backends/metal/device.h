/* An open Metal device, and what the files of this back end offer each other. */
#ifndef PM_METAL_DEVICE_H
#define PM_METAL_DEVICE_H

#include "backends/backend.h"
#include "backends/metal/driver.h"

#include <pthread.h>

#define NUMBER_CONSTANT(number, name) name = (number),
enum { CONSTANTS(NUMBER_CONSTANT) };

typedef enum pm_mtl_function {
    PM_MTL_VECTOR,
    PM_MTL_ROWWISE,
    PM_MTL_MATRIX_F16,
    PM_MTL_MATRIX_F32,
    PM_MTL_LIST_SLOTS,
    PM_MTL_ADD_SPLITS,
    PM_MTL_GATHER,
    PM_MTL_ROUND,
    PM_MTL_COPY
} pm_mtl_function;

/* What a pipeline is made from. */
typedef struct pm_mtl_kernel {
    pm_mtl_function function;
    uint32_t constants[CONSTANT_COUNT];
} pm_mtl_kernel;

/* A route's parameters. */
typedef struct pm_mtl_tile {
    pm_mtl_function function;
    uint32_t rows, tokens;
    uint32_t warps_k, splits; /* SIMD-groups and threadgroups that share k */
} pm_mtl_tile;

static inline bool pm_mtl_is_matrix(const pm_mtl_tile *tile) {
    return tile->function == PM_MTL_MATRIX_F16 || tile->function == PM_MTL_MATRIX_F32;
}

/* From an architecture's name: "applegpu_g13s" is generation 13, of size 's'. */
typedef struct pm_mtl_chip {
    unsigned generation;
    char size;
} pm_mtl_chip;

typedef struct pm_mtl_memory {
    pm_memory head;
    pm_mtl_object *buffer;
} pm_mtl_memory;

enum { PM_MTL_MOST_ROUTES = 24, PM_MTL_PIPELINE_LISTS = 64 };

typedef struct pm_mtl_device {
    pm_device base;
    pm_mtl_driver driver;
    pm_mtl_chip chip;
    uint64_t features; /* pm_feature bits */
    pm_mtl_object *queue, *library;
    pm_memory *unused; /* bound for an absent operand, and never read */
    pm_route routes[PM_MTL_MOST_ROUTES];
    pthread_mutex_t lock; /* of `pipelines` */
    struct pm_mtl_compiled *pipelines[PM_MTL_PIPELINE_LISTS];
} pm_mtl_device;

/* chip.c: what is assumed of a GPU until it is tuned. */
pm_mtl_chip pm_mtl_chip_of(const char *architecture);
pm_rates pm_mtl_rates(pm_mtl_chip chip);
/* The fewest tokens for which quantized weights go to the matrix kernel. */
uint64_t pm_mtl_boundary(pm_mtl_chip chip, const pm_scheme *scheme, uint64_t m, uint64_t k);

/* routes.c */
pm_status pm_mtl_routes_open(pm_mtl_device *device, pm_error *error);

/* pipelines.c */
pm_status pm_mtl_pipelines_open(pm_mtl_device *device, pm_error *error);
void pm_mtl_pipelines_close(pm_mtl_device *device);
const char *pm_mtl_function_name(pm_mtl_function function);
/* Compiles it on first use. It lives as long as the device. */
pm_status pm_mtl_pipeline_for(pm_mtl_device *device, const pm_mtl_kernel *kernel,
                              pm_mtl_pipeline *pipeline, pm_error *error);

/* program.c */
pm_status pm_mtl_compile(pm_device *base, const pm_job *jobs, size_t count, pm_program **compiled,
                         pm_error *error);
pm_status pm_mtl_enqueue(pm_device *base, const pm_program *program, const pm_location *bindings,
                         void *command_buffer, pm_error *error);
void pm_mtl_discard(pm_device *base, pm_program *compiled);
pm_status pm_mtl_capture(pm_device *base, const pm_program *program, const pm_location *bindings,
                         pm_replay **captured, pm_error *error);
pm_status pm_mtl_submit(pm_device *base, pm_replay *replay, pm_error *error);
pm_status pm_mtl_wait(pm_device *base, pm_replay *replay, double *seconds, pm_error *error);
void pm_mtl_discard_replay(pm_device *base, pm_replay *replay);

#endif
