/* The indices of the op_params of ROPE. */
#ifndef PLUGIN_ROPE_H
#define PLUGIN_ROPE_H

#include "shaders/interface.h"

enum {
    PARAM_N_DIMS = 1,
    PARAM_MODE,
    PARAM_NO_TRUNC,
    PARAM_N_CTX_ORIG,
    PARAM_FREQ_BASE,
    PARAM_FREQ_SCALE,
    PARAM_EXT_FACTOR,
    PARAM_ATTN_FACTOR,
    PARAM_BETA_FAST,
    PARAM_BETA_SLOW,
    PARAM_SECTIONS,
    PARAM_OFFSET = PARAM_SECTIONS + SECTION_COUNT
};

#endif
