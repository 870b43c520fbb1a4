#include "process.h"

#include "support/fixture.h"

#include <dirent.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char root[] = "/tmp/packmul-faults-XXXXXX";

size_t count_entries(const char *folder) {
    DIR *listing = opendir(folder);
    assert_non_null(listing);
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(listing));) count += entry->d_name[0] != '.';
    closedir(listing);
    return count;
}

size_t count_descriptors(void) { return count_entries("/proc/self/fd"); }

size_t count_mappings(const char *words) {
    FILE *maps = fopen("/proc/self/maps", "r");
    assert_non_null(maps);
    size_t count = 0;
    for (char line[4352]; fgets(line, sizeof line, maps);) count += strstr(line, words) != NULL;
    fclose(maps);
    return count;
}

int scratch_setup(void **state) {
    (void)state;
    return mkdtemp(root) ? 0 : -1;
}

int scratch_teardown(void **state) {
    (void)state;
    remove_tree(root);
    return 0;
}

scratch_path scratch(const char *name) {
    scratch_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", root, name);
    return path;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

void remove_tree(const char *path) { nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS); }
