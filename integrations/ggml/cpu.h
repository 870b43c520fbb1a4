/* PackmulCPU: products of packed weights, in ggml's memory and on ggml's threads. */
#ifndef PLUGIN_CPU_H
#define PLUGIN_CPU_H

#include "common/device.h"

extern const device_kind cpu_kind;

/* Lists the CPU device's buffer type among those that llama.cpp repacks weights into. */
void offer_for_repacking(device *own);
/* Has it also take the matrices that llama.cpp would keep plain for another back end's GPU. */
void prefer_to_host_buffers(void);

#endif
