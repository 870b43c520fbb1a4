/* Tells what a file is from its first bytes, whatever its name. */
#ifndef PM_FILES_SNIFF_H
#define PM_FILES_SNIFF_H

#include "files/mapping.h"

typedef enum pm_content {
    PM_CONTENT_OTHER,
    PM_CONTENT_GGUF,
    PM_CONTENT_SAFETENSORS,
    PM_CONTENT_JSON
} pm_content;

pm_content pm_sniff(const pm_mapping *mapping);

/* Sets the message for a file that is not `wanted`, such as "a GGUF file": what it is instead. */
void pm_report_content(const pm_mapping *mapping, const char *wanted, pm_error *error);
#define PM_FAIL_CONTENT(mapping, wanted, error)                                                    \
    (pm_report_content(mapping, wanted, error), PM_ERROR_BAD_FILE)

#endif
