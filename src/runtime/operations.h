/* What a prepared product and a recording are both made of: the jobs of some operations, the
 * handles that those need, and the program that the back end compiles from them. */
#ifndef PM_RUNTIME_OPERATIONS_H
#define PM_RUNTIME_OPERATIONS_H

#include "runtime/lower.h"

typedef struct pm_operations {
    pm_context *context;
    pm_job_list list;
    void **held; /* weights and buffers */
    size_t held_count, held_capacity;
    pm_program *program; /* NULL until it is compiled, and if there are no jobs */
    pm_job *compiled;    /* the program's copy of the jobs, as even a failed call moves the list */
    bool quiet;          /* its routes are not logged */
} pm_operations;

/* They start with no profile, and must not move afterwards. */
void pm_operations_init(pm_operations *operations, pm_context *context);
/* Both add all of their jobs or none. They leave the program alone. */
pm_status pm_operations_add_products(pm_operations *operations, const pm_checked *checked,
                                     size_t count, pm_error *error);
pm_status pm_operations_add_gather(pm_operations *operations, const pm_gather *checked,
                                   pm_error *error);

pm_status pm_operations_compile(pm_operations *operations, pm_error *error);
/* The bytes that the program needs at a binding before PM_BINDING_PLACEHOLDERS. */
uint64_t pm_operations_need(const pm_operations *operations, size_t binding);
pm_status pm_operations_enqueue(const pm_operations *operations, const pm_location *bindings,
                                void *queue, pm_error *error);

void pm_operations_discard_program(pm_operations *operations);
/* The arrays stay, for what is added next. */
void pm_operations_clear(pm_operations *operations);
void pm_operations_destroy(pm_operations *operations);

#endif
