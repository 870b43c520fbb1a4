/* What the process holds, and a folder for its files. */
#ifndef PM_TESTS_FAULTS_PROCESS_H
#define PM_TESTS_FAULTS_PROCESS_H

#include <stddef.h>

size_t count_entries(const char *folder);
/* Those of the driver's shader cache are left out. */
size_t count_descriptors(void);
/* Of files whose paths have `words` in them. */
size_t count_mappings(const char *words);

typedef struct scratch_path {
    char text[512];
} scratch_path;

/* A group's set-up and teardown, which make and remove the folder. */
int scratch_setup(void **state);
int scratch_teardown(void **state);
scratch_path scratch(const char *name);
void remove_tree(const char *path);

#endif
