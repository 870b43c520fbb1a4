#include "harness.h"

#include "files/checkpoints.h"
#include "files/gguf.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0) return 0;
    pm_mapping mapping = {.path = "input", .bytes = data, .size = size};
    /* As a whole model, and as a later shard of one with another alignment. */
    for (uint64_t first_alignment = 0; first_alignment <= 64; first_alignment += 64) {
        pm_error error;
        pm_gguf_header header;
        pm_file *file = calloc(1, sizeof *file);
        require(file != NULL);
        pm_status status = pm_gguf_read(file, &mapping, first_alignment, &header, &error);
        if (status == PM_OK) status = pm_model_index(file, &error);
        if (status == PM_OK) status = pm_checkpoint_combine_gguf(file, &error);
        if (status == PM_OK) status = pm_gguf_check_metadata(file, &mapping, &error);
        if (status == PM_OK) status = pm_gguf_fold_scales(file, &error);
        exercise_model(file, status, &error, (pm_bytes){data, size});
    }
    return 0;
}
