/* One dispatch of one of the plug-in's kernels, and what the ops share to describe it. */
#ifndef PLUGIN_DISPATCH_H
#define PLUGIN_DISPATCH_H

#include "vulkan.h"

enum { MAX_GRID = 65535 };      /* along one axis: all that Vulkan promises */
enum { ELEMENT_THREADS = 256 }; /* of a workgroup whose threads do not work together */

typedef struct dispatch {
    const char *name; /* for the profile */
    kernel kernel;
    any_arguments arguments;
    uint32_t grid[3];
    double operations; /* of arithmetic, where they outweigh the bytes */
} dispatch;

/* A dispatch with its pipeline, which the library has us write into its command buffer. */
typedef struct launch {
    const gpu *gpu;
    VkPipeline pipeline;
    any_arguments arguments;
    uint32_t grid[3];
} launch;

/* Whether 32 bits hold its strides and the count of its elements. True for NULL. */
bool is_addressable(const ggml_tensor *tensor);
/* The quantized types of blocks.glsl. */
bool has_cache_blocks(const ggml_tensor *tensor);
/* Whether its rows are dense, and start at multiples of so many bytes. */
bool is_aligned(const ggml_tensor *tensor, size_t bytes);
/* Whether kernels can move it four elements at a time. True for NULL. */
bool fits_vec4(const ggml_tensor *tensor);

static inline uint64_t address_of(const ggml_tensor *tensor) {
    return tensor ? (uintptr_t)tensor->data : 0;
}

static inline uint32_t type_of(const ggml_tensor *tensor) {
    return tensor ? (uint32_t)tensor->type : ABSENT;
}

/* For a kernel that only moves elements, where integers pass as the bits of floats. */
static inline uint32_t moved_type_of(const ggml_tensor *tensor) {
    return tensor && tensor->type == GGML_TYPE_I32 ? F32 : type_of(tensor);
}

Operand operand_of(const ggml_tensor *tensor);
/* Those of axes 1 to 3. */
void copy_strides(uint32_t strides[3], const ggml_tensor *tensor);
/* y's shape, and b's as the other. `b` may be NULL. */
Arguments arguments_of(const ggml_tensor *y, const ggml_tensor *a, const ggml_tensor *b);
void copy_shape(uint32_t shape[GGML_MAX_DIMS], const ggml_tensor *tensor);

/* A dispatch with default constants, and about so many threads in a workgroup. */
dispatch start_dispatch(const capabilities *caps, const char *name, shader which, uint64_t threads);
void set_grid(dispatch *self, uint64_t workgroups);
/* It gives each thread vec_size elements, and returns the count of threads that have work. */
uint32_t cover_elements(dispatch *self, const ggml_tensor *covered, uint32_t vec_size);

/* Fills in a launch, and the call that records it. The launch must outlive the recording. */
pm_status launch_prepare(launch *self, gpu *own, const dispatch *step, pm_vulkan_dispatches *call,
                         pm_error *error);

#endif
