/* One planned failure. The stand-ins for the heap, the Vulkan driver and the disk each ask here
 * before a call that could fail. The library has no hook for any of this. */
#ifndef PM_TESTS_FAULTS_FAULT_H
#define PM_TESTS_FAULTS_FAULT_H

#include <stdbool.h>
#include <stddef.h>

typedef enum fault_site {
    NO_FAULT,
    HEAP_FAULT,
    DRIVER_FAULT, /* any Vulkan call that returns a result */
    DEVICE_LOSS,  /* those of them that may report a lost device */
    DISK_FAULT
} fault_site;

typedef struct fault {
    fault_site site;
    size_t calls_before; /* that still succeed */
    bool lasts;          /* whether all later ones fail too */
} fault;

/* For the calling thread, in place of any earlier plan. */
void fault_plan(fault planned);
/* Lets all calls succeed again. fault_victim() keeps its answer. */
void fault_end(void);
bool fault_strikes(fault_site site, const char *call);
/* The first call that failed under this plan, or NULL. */
const char *fault_victim(void);

#endif
