#include "harness.h"

#include "files/open.h"

#include <string.h>

enum { LONGEST_ROW = 1024 };

static void check_message(const pm_error *error) {
    require(error->status != PM_OK && error->message[0]);
    for (const char *at = error->message; *at; at++)
        require((unsigned char)*at >= ' ' && *at != 0x7f);
}

static void check_inside(pm_bytes array, pm_bytes input) {
    size_t offset = (uintptr_t)array.start - (uintptr_t)input.start;
    require(array.size == 0 || (offset <= input.size && array.size <= input.size - offset));
}

static void exercise_tensor(const pm_file *file, size_t index, pm_bytes input) {
    pm_error error;
    size_t found;
    pm_tensor_info info = PM_INIT(pm_tensor_info);
    require(pm_file_tensor(file, index, &info, &error) == PM_OK);
    require(pm_file_find(file, info.name, &found, &error) == PM_OK && found == index);

    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    pm_source source = PM_INIT(pm_source);
    require((pm_file_source(file, index, &desc, &source, &error) == PM_OK) == !info.problem);
    if (info.problem) {
        check_message(&error);
        return;
    }
    const pm_tensor *tensor = &file->tensors[index];
    check_inside(tensor->data, input);
    check_inside(tensor->scales, input);
    check_inside(tensor->offsets, input);
    float row[LONGEST_ROW];
    if (desc.k <= LONGEST_ROW)
        require(pm_dequantize(&desc, &source, desc.count * desc.m - 1, 1, row, &error) == PM_OK);
}

void exercise_model(pm_file *file, pm_status status, pm_error *error, pm_bytes input) {
    if (status == PM_OK) status = pm_model_finish(file, error);
    if (status == PM_OK) {
        /* Conversions read through the model's mapping, and this one has no file to close. */
        pm_mapping mapping = {.bytes = input.start, .size = input.size, .location = ""};
        file->mappings = &mapping;
        file->mapping_count = 1;
        for (size_t i = 0; i < pm_file_tensor_count(file); i++) exercise_tensor(file, i, input);
        file->mappings = NULL;
        file->mapping_count = 0;
        size_t index;
        status = pm_file_find(file, "blk.0.no_such.weight", &index, error);
    }
    if (status != PM_OK) check_message(error);
    pm_file_release(file);
}
