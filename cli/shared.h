/* The options that commands share, and the context that they describe. */
#ifndef CLI_SHARED_H
#define CLI_SHARED_H

#include "json.h"
#include "options.h"
#include "packmul.h"

enum {
    SHARED_DEVICE = 1 << 0,
    SHARED_PRECISION = 1 << 1,
    SHARED_DISABLE = 1 << 2,
    SHARED_LIMITS = 1 << 3,
    SHARED_THREADS = 1 << 4,
    SHARED_VERBOSE = 1 << 5,
    SHARED_JSON = 1 << 6,
    SHARED_BATCH_INVARIANT = 1 << 7,
    SHARED_UNTUNED = 1 << 8,
    SHARED_PLANNING = SHARED_BATCH_INVARIANT | SHARED_UNTUNED,
    SHARED_OPTION_COUNT = 9,
    SHARED_ALL = (1 << SHARED_OPTION_COUNT) - 1
};

#define MODEL_HELP                                                                                 \
    "A GGUF file or any shard of one, a safetensors file or index, or a folder such as MLX's."

/* Start it as {0}. It must outlive the context, whose log callback reads it. */
struct shared_options {
    const char *device, *disable, *limits;
    uint64_t threads;
    int precision_choice; /* read it through shared_precision() */
    bool precision_given, verbose, json, batch_invariant, untuned;
};

/* Appends the table entries that `mask` selects, and returns how many. */
size_t shared_option_specs(shared_options *shared, unsigned mask, option_spec *specs);

/* PM_PRECISION_INT8 unless --precision was given; never PM_PRECISION_DEFAULT. */
pm_precision shared_precision(const shared_options *shared);
/* For pm_product.flags. */
uint64_t shared_product_flags(const shared_options *shared);
/* "f32", "f16" or "int8". */
const char *precision_name(pm_precision precision);

/* Warnings and errors go to stderr, and with --verbose so does the rest. */
pm_context_options shared_context_options(const shared_options *shared);
/* Returns an exit status, having reported any failure. `device` may be NULL. */
int shared_open_context(const shared_options *shared, pm_context **context, pm_device_info *device);

/* "cpu", "discrete_gpu", "integrated_gpu" or "software_gpu". */
const char *device_kind_name(pm_device_kind kind);
/* A list with commas between its items, as an array. */
void json_put_list(json_writer *json, const char *key, const char *list);
/* The object that stands for a device in every command's JSON. */
void json_put_device(json_writer *json, const char *key, const pm_device_info *device);

#endif
