/* What the fuzz targets of the model readers share. They parse libFuzzer's own buffer, as ASan
 * would not see a read past the end of a mapped file. */
#ifndef TESTS_FUZZ_HARNESS_H
#define TESTS_FUZZ_HARNESS_H

#include "files/model.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void require(bool condition) {
    if (!condition) abort();
}

/* Takes a model whose readers gave `status`, checks what the API promises of it, and releases it.
 */
void exercise_model(pm_file *file, pm_status status, pm_error *error, pm_bytes input);

#endif
