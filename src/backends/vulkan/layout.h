/* Vulkan's layout, which is the GPUs' shared one but for the formats of shaders/vectors.h. */
#ifndef PM_VULKAN_LAYOUT_H
#define PM_VULKAN_LAYOUT_H

#include "backends/backend.h"

/* What a scheme comes to in shaders/vectors.h. All is 0 for the other schemes. */
typedef struct pm_vk_vector_form {
    uint32_t vectors; /* a VECTORS_ value */
    uint32_t length, index_bits;
    uint32_t packet_bits;
    bool shares_scales;
} pm_vk_vector_form;

pm_vk_vector_form pm_vk_vector_form_of(const pm_scheme *scheme);

/* The codebook as the kernels read it. */
uint32_t pm_vk_codebook_words(const pm_scheme *scheme);
void pm_vk_pack_codebook(const pm_scheme *scheme, uint32_t *words);

extern const pm_layout pm_vk_layout;

#endif
