/* A graph, recorded so that it can run again and again. */
#ifndef PLUGIN_PROGRAM_H
#define PLUGIN_PROGRAM_H

#include "dispatch.h"

typedef struct launch launch;

/* All of a graph that its recording depends on. */
typedef struct signature {
    void *bytes;
    size_t size;
} signature;

struct program {
    program *next;
    uint64_t uid;   /* of the graph that ran it last */
    int first, end; /* its nodes in that graph */
    signature signature;
    pm_recording *recording;
    launch *launches;
    uint64_t scratch_bytes; /* an estimate of what the recording holds on the device */
    bool is_single_use;
};

/* program.c. Records into a program of zeros, which must be destroyed even after a failure. */
pm_status program_record(program *self, device *own, const gg_graph *graph, pm_error *error);
void program_destroy(program *self);

/* programs.c. Finds the program for the nodes from `*next` up to the first that needs the fallback,
 * and moves `*next` there. It is NULL if they have no work. It belongs to the device, and lasts
 * until the next call of either function. */
pm_status programs_find(device *own, const gg_graph *graph, int *next, program **found,
                        pm_error *error);
void programs_forget(device *own);

/* ops.c */
bool op_has_kernel(device *own, const gg_tensor *node);
bool op_must_be_accepted(device *own, const gg_tensor *node);
/* For any fusion but a product, a weight's rows or attention. */
dispatch op_dispatch(const capabilities *can, const fusion *fused);

#endif
