#include "tensor.h"

#include "formats/format.h"

#include <string.h>

void *dirty_bytes(size_t size) {
    if (size == 0) return NULL;
    void *bytes = malloc(size);
    if (!bytes) abort();
    return memset(bytes, 0xa5, size);
}

pm_weight_desc describe(const char *format, uint64_t m, uint64_t k) {
    return (pm_weight_desc){
        .struct_size = sizeof(pm_weight_desc), .format = format, .m = m, .k = k, .count = 1};
}

uint64_t columns_for(const char *format, uint64_t at_least) {
    pm_format_info info = PM_INIT(pm_format_info);
    assert_succeeds(pm_format_describe(format, &info, &error));
    return (at_least + info.k_multiple - 1) / info.k_multiple * info.k_multiple;
}

tensor sized_tensor(pm_weight_desc desc, size_t data, size_t scales, size_t offsets) {
    pm_target target = {
        sizeof target, dirty_bytes(data), dirty_bytes(scales), dirty_bytes(offsets), data, scales,
        offsets};
    return (tensor){desc, target, pm_target_as_source(&target)};
}

tensor new_tensor(pm_weight_desc desc) {
    pm_target sizes = PM_INIT(pm_target);
    assert_succeeds(pm_source_sizes(&desc, &sizes, &error));
    return sized_tensor(desc, sizes.data_size, sizes.scales_size, sizes.offsets_size);
}

tensor tensor_like(const tensor *other) {
    const pm_target *sizes = &other->target;
    return sized_tensor(other->desc, sizes->data_size, sizes->scales_size, sizes->offsets_size);
}

void free_tensor(tensor *arrays) {
    free(arrays->target.data);
    free(arrays->target.scales);
    free(arrays->target.offsets);
}

float *tensor_values(const tensor *arrays) {
    uint64_t rows = arrays->desc.count * arrays->desc.m;
    float *values = dirty_bytes(rows * arrays->desc.k * sizeof *values);
    assert_succeeds(pm_dequantize(&arrays->desc, &arrays->source, 0, rows, values, &error));
    return values;
}

static bool same_array(const void *a, const void *b, size_t size) {
    return size == 0 || memcmp(a, b, size) == 0;
}

bool same_bytes(const tensor *a, const tensor *b) {
    return same_array(a->source.data, b->source.data, a->source.data_size) &&
           same_array(a->source.scales, b->source.scales, a->source.scales_size) &&
           same_array(a->source.offsets, b->source.offsets, a->source.offsets_size);
}
