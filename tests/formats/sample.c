#include "sample.h"

#include "core/numbers.h"

#include <math.h>
#include <stdio.h>

enum { INPUT_COLUMNS = 768 };

typedef struct header {
    char format[32];
    double global_scale;
    uint32_t m, k, sizes[3], is_noise, input_type;
    uint8_t nan_masks[4];
} header;

static uint8_t *read_file(const char *name, size_t *size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/tests/formats/fixtures/%s.bin", PM_SOURCE_DIR, name);
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    assert_int_equal(fseek(file, 0, SEEK_END), 0);
    *size = (size_t)ftell(file);
    assert_int_equal(fseek(file, 0, SEEK_SET), 0);
    uint8_t *bytes = dirty_bytes(*size);
    assert_int_equal(fread(bytes, 1, *size, file), *size);
    fclose(file);
    return bytes;
}

static void fill_noise(size_t array_index, uint8_t nan_mask, uint8_t *bytes, size_t size) {
    uint64_t state = array_index + 1;
    for (size_t i = 0; i < size; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        bytes[i] = (uint8_t)(state >> 56);
        if (nan_mask && (bytes[i] & nan_mask) == nan_mask) bytes[i]--;
    }
}

/* Returns the end of the record. */
static const uint8_t *read_record(const uint8_t *at, header *head, sample *record) {
    memcpy(head, at, sizeof *head);
    pm_weight_desc desc = describe(head->format, head->m, head->k);
    desc.global_scale = head->global_scale;
    *record = (sample){.tensor = sized_tensor(desc, head->sizes[0], head->sizes[1], head->sizes[2]),
                       .is_noise = head->is_noise,
                       .input_type = (pm_dtype)head->input_type,
                       .checksums = at + sizeof *head};
    at = record->checksums + 4 * (size_t)head->m;
    const pm_target *target = &record->tensor.target;
    uint8_t *arrays[] = {target->data, target->scales, target->offsets};
    for (size_t i = 0; i < 3 && head->sizes[i]; i++) {
        if (head->is_noise) {
            fill_noise(i, head->nan_masks[i], arrays[i], head->sizes[i]);
        } else {
            memcpy(arrays[i], at, head->sizes[i]);
            at += head->sizes[i];
        }
    }
    return at;
}

void for_each_sample(void (*check)(const sample *record, void *user), void *user) {
    static const char *const libraries[] = {"ggml", "mlx", "executorch", "compressed_tensors"};
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++) {
        size_t size;
        uint8_t *bytes = read_file(libraries[i], &size);
        for (const uint8_t *at = bytes; at < bytes + size;) {
            header head;
            sample record;
            at = read_record(at, &head, &record);
            check(&record, user);
            free_tensor(&record.tensor);
        }
        free(bytes);
    }
}

float *sample_input(const sample *record) {
    size_t size, m = record->tensor.desc.m, k = record->tensor.desc.k;
    uint8_t *whole = read_file("input", &size);
    assert_true(k <= INPUT_COLUMNS && size == m * INPUT_COLUMNS * sizeof(float));
    float *values = dirty_bytes(m * k * sizeof *values);
    for (size_t i = 0; i < m * k; i++) {
        float narrowed;
        pm_store_float(record->input_type, &narrowed, 0,
                       pm_load_float(PM_F32, whole, i / k * INPUT_COLUMNS + i % k));
        values[i] = pm_load_float(record->input_type, &narrowed, 0);
    }
    free(whole);
    return values;
}

/* CRC-32, as zlib's. */
static uint32_t checksum(const float *values, size_t count) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < count; i++) {
        crc ^= values[i] == 0 ? 0 : isnan(values[i]) ? 0x7fc00000 : pm_f32_bits(values[i]);
        for (int bit = 0; bit < 32; bit++) crc = crc >> 1 ^ (0xedb88320 & -(crc & 1));
    }
    return ~crc;
}

void assert_sample_values(const sample *record, const float *values) {
    const pm_weight_desc *desc = &record->tensor.desc;
    for (size_t row = 0; row < desc->m; row++) {
        uint32_t ours = checksum(values + row * desc->k, desc->k);
        if (memcmp(&ours, record->checksums + 4 * row, 4) != 0)
            fail_msg("%s, %s: row %zu differs from its library's", desc->format,
                     record->is_noise ? "noise" : "quantized", row);
    }
}

void assert_sample_copy(const sample *record, const tensor *copy) {
    float *values = tensor_values(copy);
    assert_sample_values(record, values);
    free(values);
    /* Noise may hold other spellings of a value than a quantizer's. */
    if (!record->is_noise && !same_bytes(copy, &record->tensor))
        fail_msg("%s: the exported bytes differ", copy->desc.format);
}
