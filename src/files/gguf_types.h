/* The element types of GGUF tensors. */
#ifndef PM_FILES_GGUF_TYPES_H
#define PM_FILES_GGUF_TYPES_H

#include "packmul.h"

typedef struct pm_gguf_type {
    char name[48];
    uint64_t block_length, block_bytes; /* 0 for a type that we do not know */
    bool is_weight;
} pm_gguf_type;

pm_gguf_type pm_gguf_type_of(uint32_t number);

#endif
