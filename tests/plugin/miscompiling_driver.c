/* A Vulkan driver that is the one it is linked with, but gets the instruction wrong that
 * $PACKMUL_TEST_MISCOMPILE names. */
#include "wrapping_driver.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* From the SPIR-V specification. */
enum { HEADER_WORDS = 5, OP_F_ADD = 129, OP_NO_LINE = 317, OP_MATRIX_MUL_ADD = 4459 };
enum { OP_SHUFFLE = 345, OP_SHUFFLE_XOR = 346, OP_GROUP_F_ADD = 350 };
enum { OP_GROUP_F_MIN = 355, OP_GROUP_F_MAX = 358, OP_GROUP_U_MIN = 354, OP_GROUP_U_MAX = 357 };

/* VkShaderModuleCreateInfo. */
typedef struct module_info {
    int type;
    const void *next;
    uint32_t flags;
    size_t size;
    const uint32_t *code;
} module_info;

static bool gets_wrong(const char *name) {
    const char *wanted = getenv("PACKMUL_TEST_MISCOMPILE");
    return wanted && strcmp(wanted, name) == 0;
}

static void miscompile(uint32_t *instruction) {
    static const struct {
        const char *name;
        uint32_t from, to;
    } swaps[] = {{"add", OP_GROUP_F_ADD, OP_GROUP_F_MAX},
                 {"max", OP_GROUP_F_MAX, OP_GROUP_F_MIN},
                 {"max", OP_GROUP_U_MAX, OP_GROUP_U_MIN},
                 {"shuffle", OP_SHUFFLE_XOR, OP_SHUFFLE}};
    uint32_t opcode = *instruction & 0xffff, length = *instruction >> 16;
    for (size_t i = 0; i < sizeof swaps / sizeof *swaps; i++) {
        if (opcode == swaps[i].from && gets_wrong(swaps[i].name))
            *instruction = length << 16 | swaps[i].to;
    }
    if (opcode != OP_MATRIX_MUL_ADD || length != 6 || !gets_wrong("matrix")) return;
    /* A * B + C becomes C + C. */
    instruction[0] = 5 << 16 | OP_F_ADD;
    instruction[3] = instruction[4] = instruction[5];
    instruction[5] = 1 << 16 | OP_NO_LINE;
}

static int (*real_create)(void *, const module_info *, const void *, void *);
static int create(void *device, const module_info *info, const void *callbacks, void *module) {
    uint32_t *code = malloc(info->size);
    if (!code) abort();
    memcpy(code, info->code, info->size);
    for (size_t at = HEADER_WORDS; at < info->size / sizeof *code; at += code[at] >> 16)
        miscompile(code + at);
    module_info changed = *info;
    changed.code = code;
    int result = real_create(device, &changed, callbacks, module);
    free(code);
    return result;
}

static void *replace(const char *name, void *real) {
    if (strcmp(name, "vkCreateShaderModule") == 0) return real_create = real, (void *)create;
    return real;
}
