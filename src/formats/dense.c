/* Plain floats. */
#include "formats/importer.h"

static size_t element_size(const pm_shape *shape) { return shape->format.scheme.bits / 8; }

static size_t strip_offset(const pm_shape *shape, pm_place place) {
    return (place.row * shape->k + place.column) * element_size(shape);
}

static pm_sizes measure(const pm_shape *shape, uint64_t rows) {
    return (pm_sizes){.data = rows * shape->k * element_size(shape)};
}

static void read_floats(const pm_shape *shape, const pm_source *source, pm_place place,
                        pm_strip *strip) {
    memcpy(strip->words, (const uint8_t *)source->data + strip_offset(shape, place),
           pm_strip_columns(shape, place) * element_size(shape));
}

static void write_floats(const pm_shape *shape, const pm_strip *strip, pm_place place,
                         const pm_target *target) {
    memcpy((uint8_t *)target->data + strip_offset(shape, place), strip->words,
           pm_strip_columns(shape, place) * element_size(shape));
}

static const pm_source_layout layout = {
    .measure = measure, .read = read_floats, .write = write_floats};
static const pm_importer importer = {.layout = &layout};

const pm_format pm_dense_formats[] = {
    {"f32", {.code = PM_CODE_F32, .bits = 32, .factor = 1}, 1, 0, &importer},
    {"f16", {.code = PM_CODE_F16, .bits = 16, .factor = 1}, 1, 1, &importer},
    {"bf16", {.code = PM_CODE_BF16, .bits = 16, .factor = 1}, 1, 30, &importer},
    {.name = ""},
};
