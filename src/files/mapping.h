/* One regular file, mapped for reading. */
#ifndef PM_FILES_MAPPING_H
#define PM_FILES_MAPPING_H

#include "packmul.h"

#include <sys/stat.h>

/* It keeps no descriptor, since some models have more shards than a process may have open files. */
typedef struct pm_mapping {
    const char *path; /* as it was given, for messages */
    const unsigned char *bytes;
    size_t size;          /* never 0 */
    const char *location; /* the path without links, which holds in any working directory */
    struct stat opened;
} pm_mapping;

pm_status pm_mapping_open(const char *path, pm_mapping *mapping, pm_error *error);
void pm_mapping_close(const pm_mapping *mapping);
/* Fails if the file was written to after it was mapped. Deleting it, or giving its name to another
 * file, is no change, since the mapping keeps the old contents. */
pm_status pm_mapping_check(const pm_mapping *mapping, pm_error *error);
/* See pm_file_drop_pages(). */
void pm_mapping_drop_pages(const pm_mapping *mapping, const void *start, size_t size);

/* Copies mapped bytes by reading the file. If that has shrunk, a read merely fails, where touching
 * the mapping would end the process with SIGBUS. */
typedef struct pm_reader {
    const pm_mapping *mapping;
    int descriptor; /* -1 if the file's name no longer leads to it, and only the mapping is left */
} pm_reader;

pm_reader pm_reader_open(const pm_mapping *mapping);
/* `start` points into the mapping. Many threads may call this at once. */
pm_status pm_reader_copy(const pm_reader *reader, const void *start, size_t size, void *target,
                         pm_error *error);
void pm_reader_close(const pm_reader *reader);

/* Sets the message for a file that ends before byte `needed`, where `part` of it would end. */
void pm_report_incomplete(const pm_mapping *mapping, const char *part, uint64_t needed,
                          pm_error *error);
#define PM_FAIL_INCOMPLETE(mapping, part, needed, error)                                           \
    (pm_report_incomplete(mapping, part, needed, error), PM_ERROR_BAD_FILE)

#endif
