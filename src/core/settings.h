/* A context's options and the environment, and the cores that the process may use. */
#ifndef PM_CORE_SETTINGS_H
#define PM_CORE_SETTINGS_H

#include "backends/backend.h"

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
