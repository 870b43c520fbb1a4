/* How a model's matrices get into PackmulCPU's packed buffers.
 *
 * Without --no-repack, llama.cpp repacks weights into the "extra buffer types" of ggml's CPU
 * device. No other back end hears of that option, and ggml has no call to add such a type. So we
 * stand in front of two entries in the CPU back end's tables, and list our type first. */
#include "product.h"

enum { MOST_BUFFER_TYPES = 32 };

static device *packer;
static gg_buffer_type *extra_bufts[MOST_BUFFER_TYPES + 1];
static void *(*their_get_proc_address)(gg_reg *, const char *name);
static bool (*their_supports_op)(gg_device *, const gg_tensor *);

static gg_buffer_type **get_extra_bufts(gg_device *cpu) {
    (void)cpu;
    return extra_bufts;
}

static void *get_proc_address(gg_reg *reg, const char *name) {
    return strcmp(name, GG_GET_EXTRA_BUFTS) == 0 ? (void *)get_extra_bufts
                                                 : their_get_proc_address(reg, name);
}

/* The loader tries a buffer type by putting a weight into an empty buffer of it, and asks a device
 * about a node that is in no graph. This gives that type, or NULL for any other question. */
static gg_buffer_type *buffer_type_on_trial(const gg_tensor *node) {
    for (int i = 0; i < GG_SOURCES && !is_passive(node) && !(node->flags & GG_FLAG_COMPUTE); i++) {
        const gg_buffer *buffer = node->src[i] ? node->src[i]->buffer : NULL;
        if (buffer && fields_of(buffer)->size == 0) return fields_of(buffer)->buft;
    }
    return NULL;
}

static bool supports_op(gg_device *cpu, const gg_tensor *node) {
    return buffer_type_on_trial(node) == buffer_type_of(packer)
               ? packer->kind->has_kernel(packer, node)
               : their_supports_op(cpu, node);
}

void offer_for_repacking(device *own) {
    gg_device *cpu = ggml.dev_by_type(GG_DEVICE_CPU);
    if (packer || !cpu) return;
    packer = own;
    gg_get_extra_bufts *get_theirs =
        (gg_get_extra_bufts *)host_proc_address(cpu, GG_GET_EXTRA_BUFTS);
    gg_buffer_type **theirs = get_theirs ? get_theirs(cpu) : NULL;
    extra_bufts[0] = buffer_type_of(own);
    for (size_t i = 0; theirs && theirs[i] && i + 1 < MOST_BUFFER_TYPES; i++)
        extra_bufts[i + 1] = theirs[i];
    their_get_proc_address = cpu->reg->get_proc_address;
    their_supports_op = cpu->supports_op;
    cpu->reg->get_proc_address = get_proc_address;
    cpu->supports_op = supports_op;
}

/* ---- Beside another back end's GPU ---- */

/* llama.cpp tries a GPU's host buffers before it repacks anything, so that it can send the weights
 * to that GPU for long prompts. To be tried at all, we have the GPU refuse the matrices. */
static struct {
    gg_device *device;
    bool (*supports_op)(gg_device *, const gg_tensor *);
} gpus[MOST_CARDS];
static size_t gpu_count;

static bool gpu_supports_op(gg_device *gpu, const gg_tensor *node) {
    gg_buffer_type *tried = buffer_type_on_trial(node);
    if (tried && ggml.buft_is_host(tried) && is_product(node) && product_is_supported(packer, node))
        return false;
    size_t index = 0;
    while (gpus[index].device != gpu) index++;
    return gpus[index].supports_op(gpu, node);
}

void prefer_to_host_buffers(void) {
    for (size_t i = 0; packer && i < ggml.dev_count() && gpu_count < MOST_CARDS; i++) {
        gg_device *theirs = ggml.dev_get(i);
        if (!theirs->get_host_buffer_type || theirs->supports_op == gpu_supports_op) continue;
        gpus[gpu_count].device = theirs;
        gpus[gpu_count++].supports_op = theirs->supports_op;
        theirs->supports_op = gpu_supports_op;
    }
}
