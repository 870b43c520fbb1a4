/* Finding and opening devices by name. */
#ifndef PM_CORE_DEVICES_H
#define PM_CORE_DEVICES_H

#include "backends/backend.h"

/* Both of `options` and `settings` come from pm_settings_read(). */
pm_status pm_device_open(const pm_context_options *options, const pm_settings *settings,
                         pm_device **device, pm_error *error);
/* Warns that a device cannot be relied on, with all that a bug report needs. */
void pm_device_tell_fault(const pm_settings *settings, const pm_description *device,
                          const char *consequence, const pm_error *fault);
#define PM_CPU_TAKES_OVER "the CPU is used instead"
/* The index of the usable device of the best kind and then with the most memory, or `count`. */
size_t pm_best_device(const pm_description *devices, size_t count, bool software_too);
/* `info` is the caller's, and points into `description` afterwards. */
pm_status pm_device_report(const pm_description *description, pm_device_info *info,
                           pm_error *error);

#endif
