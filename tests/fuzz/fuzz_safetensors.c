/* The input is a safetensors file, which may be followed by SEPARATOR and a config.json. */
#include "harness.h"

#include "files/config.h"
#include "files/safetensors.h"

#include <string.h>

static const char SEPARATOR[] = "CONFIG";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *mark = memmem(data, size, SEPARATOR, strlen(SEPARATOR));
    pm_mapping model = {
        .path = "input", .bytes = data, .size = mark ? (size_t)(mark - data) : size};
    pm_mapping config = {.path = "config.json"};
    if (model.size == 0) return 0;
    if (mark) {
        config.bytes = mark + strlen(SEPARATOR);
        config.size = (size_t)(data + size - config.bytes);
    }

    pm_error error;
    pm_file *file = calloc(1, sizeof *file);
    require(file != NULL);
    pm_status status = pm_safetensors_read(file, &model, &error);
    pm_safetensors_sort(file);
    if (status == PM_OK) status = pm_model_index(file, &error);
    if (status == PM_OK) status = pm_config_apply(file, config.size ? &config : NULL, NULL, &error);
    exercise_model(file, status, &error, (pm_bytes){data, model.size});
    return 0;
}
