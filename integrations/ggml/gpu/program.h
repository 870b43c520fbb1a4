/* A graph as a recording of the library. llama.cpp runs the same graph for up to 256 tokens in a
 * row, and a server goes back and forth between a few, so a device keeps their recordings. */
#ifndef PLUGIN_PROGRAM_H
#define PLUGIN_PROGRAM_H

#include "vulkan.h"

/* Finds the recording of the nodes from `*next` up to the first that needs the fallback, and moves
 * `*next` there. It is NULL if they have no work. It belongs to the device, and lasts until the
 * next call of either function. */
pm_status programs_find(device *own, const ggml_cgraph *graph, int *next, pm_recording **found,
                        pm_error *error);
void programs_clear(device *own);
pm_status programs_wait(device *own, pm_error *error);

#endif
