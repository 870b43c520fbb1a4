/* A context's options and the environment, and the cores and threads that the library may use. */
#ifndef PM_CORE_SETTINGS_H
#define PM_CORE_SETTINGS_H

#include "core/error.h"

/* The features that `disable` can name, as bits. */
typedef enum pm_feature {
    PM_FEATURE_MATRIX = 1 << 0,
    PM_FEATURE_INTEGER_DOT = 1 << 1,
    PM_FEATURE_SUBGROUP = 1 << 2,
    PM_FEATURE_AVX2 = 1 << 3,
    PM_FEATURE_AVX_VNNI = 1 << 4,
    PM_FEATURE_AVX512_VNNI = 1 << 5,
    PM_FEATURE_DOTPROD = 1 << 6,
    PM_FEATURE_I8MM = 1 << 7,
    PM_FEATURE_WGMMA = 1 << 8,
    PM_FEATURE_CLUSTERS = 1 << 9,
    PM_FEATURE_DEPENDENT_LAUNCH = 1 << 10
} pm_feature;

/* Reads a list with commas between, or NULL, and adds its bits to `features`. */
pm_status pm_features_parse(const char *list, uint64_t *features, pm_error *error);
void pm_features_print(uint64_t features, char *list, size_t size);

typedef struct pm_limits {
    uint64_t allocation, shared, workgroups, threads, submit_microseconds;
} pm_limits;

/* The context's options and the environment, parsed. It outlives the devices opened with it. */
typedef struct pm_settings {
    pm_logger log;
    uint64_t disabled; /* pm_feature bits */
    pm_limits limits;  /* UINT64_MAX where none was given */
    size_t threads;    /* at least 1 */
    pm_parallel_for_fn parallel_for;
    void *parallel_for_user;
    char cache[4096]; /* the folder for what is saved between runs; empty if there is none */
} pm_settings;

/* Through the caller's parallel-for, or else on the library's threads. */
void pm_parallel_for(const pm_settings *settings, size_t count,
                     void (*task)(void *argument, size_t index), void *argument);

/* The same for tasks that may fail. It gives the first failure, after which no task starts. */
typedef pm_status (*pm_fallible_task)(void *argument, size_t index, pm_error *error);
pm_status pm_parallel_try(const pm_settings *settings, size_t count, pm_fallible_task task,
                          void *argument, pm_error *error);

/* Many such loops in a row. advance() is called alone, before each, and returns its count of tasks,
 * or 0 at the end. */
typedef struct pm_stages {
    size_t (*advance)(void *argument);
    void (*task)(void *argument, size_t index);
    void *argument;
} pm_stages;

void pm_parallel_stages(const pm_settings *settings, const pm_stages *stages);

/* `theirs` may be NULL. In `options`, the device is never NULL afterwards. */
pm_status pm_settings_read(const pm_context_options *theirs, pm_context_options *options,
                           pm_settings *settings, pm_error *error);
/* Lowers the count of threads if the system cannot start them, at which OpenMP would end the
 * process. */
void pm_settings_fit_threads(pm_settings *settings);

/* Whether the variable is set to anything but "" and "0". */
bool pm_environment_flag(const char *name);

/* The largest team that OpenMP can bind to cores, or SIZE_MAX. GOMP_CPU_AFFINITY may list cores
 * that the process does not have, and OpenMP ends the process if it tries to start a thread on one.
 */
size_t pm_bindable_threads(void);
/* The tightest CPU quota, in whole cores, of the control groups that the file `membership` lists
 * and of their ancestors under the folder `root`. SIZE_MAX if there is none. */
size_t pm_cgroup_cores(const char *membership, const char *root);

#endif
