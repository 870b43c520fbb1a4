/* Listing devices, and opening a context on one. */
#ifndef PM_RUNTIME_DEVICES_H
#define PM_RUNTIME_DEVICES_H

#include "backends/backend.h"

/* The index of the usable device of the best kind and then with the most memory, or `count`. */
size_t pm_best_device(const pm_description *devices, size_t count, bool software_too);

#endif
