/* The line that tells a user which ops of a graph have no kernel on the GPU. */
#ifndef PLUGIN_DECLINED_H
#define PLUGIN_DECLINED_H

#include "common/device.h"

/* Prints it if the graph has an op that no earlier line has named. With `is_scheduled`, the graph
 * is our part of one that ggml's scheduler has split, and all of that one is searched. */
void report_declined_ops(device *own, const ggml_cgraph *graph, bool is_scheduled);

#endif
