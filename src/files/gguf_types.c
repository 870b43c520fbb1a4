#include "files/gguf_types.h"

#include "core/error.h"
#include "formats/format.h"

#include <inttypes.h>
#include <stdio.h>

/* Types that are no format by themselves. Knowing their sizes lets us tell whether a file is
 * complete. */
static const struct {
    uint32_t number;
    pm_gguf_type type;
} OTHERS[] = {
    {15, {"q8_K", 256, 292, false}},   {24, {"i8", 1, 1, false}},
    {25, {"i16", 1, 2, false}},        {26, {"i32", 1, 4, false}},
    {27, {"i64", 1, 8, false}},        {28, {"f64", 1, 8, false}},
    {31, {"q4_0_4_4", 32, 18, false}}, {32, {"q4_0_4_8", 32, 18, false}},
    {33, {"q4_0_8_8", 32, 18, false}}, {43, {"f8_e4m3", 1, 1, false}},
};

pm_gguf_type pm_gguf_type_of(uint32_t number) {
    for (size_t i = 0; i < PM_COUNT(OTHERS); i++)
        if (OTHERS[i].number == number) return OTHERS[i].type;

    pm_gguf_type type = {0};
    snprintf(type.name, sizeof type.name, "type %" PRIu32, number);
    pm_format format;
    if (!pm_format_from_ggml(number, &format)) return type;

    pm_weight_desc block = PM_INIT(pm_weight_desc);
    block.format = format.name;
    block.m = 1;
    block.k = format.k_multiple;
    pm_target sizes = PM_INIT(pm_target);
    if (pm_source_sizes(&block, &sizes, NULL) != PM_OK) return type;
    snprintf(type.name, sizeof type.name, "%s", format.name);
    type.block_length = block.k;
    type.block_bytes = sizes.data_size;
    type.is_weight = true;
    return type;
}
