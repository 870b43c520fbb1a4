#ifndef PM_BACKENDS_CPU_LAYOUT_H
#define PM_BACKENDS_CPU_LAYOUT_H

#include "backends/backend.h"

extern const pm_layout pm_cpu_layout;

#endif
