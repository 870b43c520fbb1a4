#include "process.h"

#include "support/fixture.h"

#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char root[] = "/tmp/packmul-faults-XXXXXX";

static size_t count_chosen(const char *folder, bool (*counts)(int folder, const char *name)) {
    DIR *listing = opendir(folder);
    assert_non_null(listing);
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(listing));)
        count += entry->d_name[0] != '.' && (!counts || counts(dirfd(listing), entry->d_name));
    closedir(listing);
    return count;
}

size_t count_entries(const char *folder) { return count_chosen(folder, NULL); }

/* A thread of Mesa's saves each newly compiled shader in its own time, so it may have a file of its
 * cache open at any moment, or close one between the listing and this look at it. */
static bool is_lasting_descriptor(int folder, const char *name) {
    char target[PATH_MAX] = "";
    return readlinkat(folder, name, target, sizeof target - 1) > 0 &&
           !strstr(target, "/mesa_shader_cache");
}

size_t count_descriptors(void) { return count_chosen("/proc/self/fd", is_lasting_descriptor); }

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
