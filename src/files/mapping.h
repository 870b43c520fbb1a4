/* One regular file, mapped for reading. */
#ifndef PM_FILES_MAPPING_H
#define PM_FILES_MAPPING_H

#include "packmul.h"

typedef struct pm_mapping {
    const char *path; /* borrowed, for messages */
    const unsigned char *bytes;
    size_t size; /* never 0 */
} pm_mapping;

pm_status pm_mapping_open(const char *path, pm_mapping *mapping, pm_error *error);
void pm_mapping_close(const pm_mapping *mapping);
/* See pm_file_drop_pages(). */
void pm_mapping_drop_pages(const pm_mapping *mapping, const void *start, size_t size);

/* Sets the message for a file that ends before byte `needed`, where `part` of it would end. */
void pm_report_incomplete(const pm_mapping *mapping, const char *part, uint64_t needed,
                          pm_error *error);
#define PM_FAIL_INCOMPLETE(mapping, part, needed, error)                                           \
    (pm_report_incomplete(mapping, part, needed, error), PM_ERROR_BAD_FILE)

#endif
