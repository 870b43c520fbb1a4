/* How many cores the process may use: its affinity mask or OpenMP's places, and its container's
 * quota. */
#include "core/settings.h"

#include "core/numbers.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef _OPENMP
#include <omp.h>
#endif

enum { LONGEST_PATH = 1024 };

/* A file's first two numbers. A missing one, or a word such as "max", reads as 0. */
static void read_numbers(const char *folder, const char *name, long long numbers[2]) {
    char path[2 * LONGEST_PATH], line[64] = "";
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (file) {
        if (!fgets(line, sizeof line, file)) line[0] = '\0';
        fclose(file);
    }
    char *rest;
    numbers[0] = strtoll(line, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
}

static size_t folder_cores(const char *folder, bool unified) {
    long long quota[2], period[2];
    read_numbers(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", quota);
    if (quota[0] <= 0) return SIZE_MAX;
    if (unified)
        period[0] = quota[1];
    else
        read_numbers(folder, "cpu.cfs_period_us", period);
    return period[0] > 0 ? pm_divide_up((uint64_t)quota[0], (uint64_t)period[0]) : SIZE_MAX;
}

/* A line is "id:controllers:path", with no controllers in version 2. */
static size_t group_cores(char *line, const char *root) {
    strsep(&line, ":");
    char *controllers = strsep(&line, ":");
    if (!line) return SIZE_MAX;
    bool unified = *controllers == '\0', controls_cpu = unified;
    while (controllers && !controls_cpu) controls_cpu = !strcmp(strsep(&controllers, ","), "cpu");
    if (!controls_cpu) return SIZE_MAX;

    line[strcspn(line, "\n")] = '\0';
    for (size_t cores = SIZE_MAX;;) {
        char folder[LONGEST_PATH + 256];
        snprintf(folder, sizeof folder, "%s%s%s", root, unified ? "" : "/cpu", line);
        cores = pm_min(cores, folder_cores(folder, unified));
        char *slash = strrchr(line, '/');
        if (!slash) return cores;
        *slash = '\0';
    }
}

size_t pm_cgroup_cores(const char *membership, const char *root) {
    size_t cores = SIZE_MAX;
    FILE *file = fopen(membership, "re");
    if (!file) return cores;
    for (char line[LONGEST_PATH]; fgets(line, sizeof line, file);)
        cores = pm_min(cores, group_cores(line, root));
    fclose(file);
    return cores;
}

#if defined(__linux__) && defined(_OPENMP)
/* The values of omp_proc_bind_t, whose names differ between versions. */
enum { BIND_NONE = 0, BIND_PRIMARY = 2, BIND_SPREAD = 4 };

static int openmp_places(void) {
    return (int)omp_get_proc_bind() == BIND_NONE ? 0 : omp_get_num_places();
}

static void add_place(int place, cpu_set_t *mask) {
    int cores[CPU_SETSIZE], count = omp_get_place_num_procs(place);
    if (count > CPU_SETSIZE) return;
    omp_get_place_proc_ids(place, cores);
    for (int i = 0; i < count; i++) CPU_SET(cores[i], mask);
}

/* Asked for every core, the kernel grants those that exist and that the control group allows. */
static bool find_allowed_cores(cpu_set_t *allowed) {
    cpu_set_t own;
    memset(allowed, 0xff, sizeof *allowed);
    if (sched_getaffinity(0, sizeof own, &own) != 0) return false;
    bool found = sched_setaffinity(0, sizeof *allowed, allowed) == 0 &&
                 sched_getaffinity(0, sizeof *allowed, allowed) == 0;
    sched_setaffinity(0, sizeof own, &own);
    return found;
}

size_t pm_bindable_threads(void) {
    int places = openmp_places();
    cpu_set_t allowed, cores;
    if (!places || !find_allowed_cores(&allowed)) return SIZE_MAX;
    for (int place = 0; place < places; place++) {
        CPU_ZERO(&cores);
        add_place(place, &cores);
        CPU_AND(&cores, &cores, &allowed);
        /* A team takes the places in order, unless it spreads over all of them. */
        if (!CPU_COUNT(&cores))
            return (int)omp_get_proc_bind() == BIND_SPREAD ? 1 : pm_max((size_t)place, 1);
    }
    return SIZE_MAX;
}

/* When OpenMP binds threads, it has pinned the caller to the first of its places, so the caller's
 * mask no longer tells where a team will run. */
static void use_openmp_places(cpu_set_t *mask) {
    int places = openmp_places();
    if (!places) return;
    if ((int)omp_get_proc_bind() == BIND_PRIMARY) places = 1;
    CPU_ZERO(mask);
    for (int place = 0; place < places; place++) add_place(place, mask);
}
#else
size_t pm_bindable_threads(void) { return SIZE_MAX; }
#endif

size_t pm_usable_cores(void) {
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    size_t cores = online > 0 ? (size_t)online : 1;
#ifdef __linux__
    cpu_set_t mask;
    if (sched_getaffinity(0, sizeof mask, &mask) == 0) {
#ifdef _OPENMP
        use_openmp_places(&mask);
#endif
        cores = (size_t)CPU_COUNT(&mask);
    }
    cores = pm_min(cores, pm_cgroup_cores("/proc/self/cgroup", "/sys/fs/cgroup"));
#endif
#ifdef _OPENMP
    cores = pm_min(cores, (size_t)omp_get_thread_limit());
#endif
    return pm_max(pm_min(cores, pm_bindable_threads()), 1);
}
