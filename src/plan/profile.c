#include "plan/profile.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

struct pm_profile_row {
    pm_plan_key key;
    uint64_t n;
    const char *route;
    double products, seconds;
};

struct pm_profile {
    pthread_mutex_t lock;
    pm_profile_row **rows; /* each on its own, as jobs point at them */
    size_t count;
};

pm_profile *pm_profile_open(void) {
    pm_profile *profile = malloc(sizeof *profile);
    if (profile) *profile = (pm_profile){.lock = PTHREAD_MUTEX_INITIALIZER};
    return profile;
}

static pm_profile_row *find_or_add(pm_profile *profile, const pm_profile_row *wanted) {
    for (size_t i = profile->count; i-- > 0;) {
        pm_profile_row *row = profile->rows[i];
        if (row->n == wanted->n && row->route == wanted->route &&
            pm_plan_keys_equal(&row->key, &wanted->key))
            return row;
    }
    pm_profile_row **rows = (pm_profile_row **)realloc(
        (void *)profile->rows, (profile->count + 1) * sizeof(pm_profile_row *));
    if (rows) profile->rows = rows;
    pm_profile_row *row = rows ? malloc(sizeof *row) : NULL;
    if (!row) return NULL;
    *row = *wanted;
    return rows[profile->count++] = row;
}

pm_profile_row *pm_profile_row_for(pm_profile *profile, const pm_plan_key *key, uint64_t n,
                                   const char *route) {
    pthread_mutex_lock(&profile->lock);
    pm_profile_row *row =
        find_or_add(profile, &(pm_profile_row){.key = *key, .n = n, .route = route});
    pthread_mutex_unlock(&profile->lock);
    return row;
}

void pm_profile_add(pm_profile *profile, const pm_job *jobs, size_t count) {
    pthread_mutex_lock(&profile->lock);
    for (size_t i = 0; i < count; i++) {
        const pm_profile_entry *entry = &jobs[i].profile;
        if (!entry->row) continue;
        entry->row->products += entry->products;
        entry->row->seconds += entry->seconds;
    }
    pthread_mutex_unlock(&profile->lock);
}

static int longest_first(const void *a, const void *b) {
    double left = (*(pm_profile_row *const *)a)->seconds;
    double right = (*(pm_profile_row *const *)b)->seconds;
    return (left < right) - (left > right);
}

static void print_row(const pm_profile_row *row, double total) {
    const pm_plan_key *key = &row->key;
    char batch[48], shape[192] = "";
    snprintf(batch, sizeof batch,
             key->kind == PM_PLAN_EXPERTS ? "%" PRIu64 "/%" PRIu64 : "%" PRIu64, key->batch,
             key->matrices);
    /* An engine's dispatches have a name alone. */
    if (key->m)
        snprintf(shape, sizeof shape, "%-16s %6" PRIu64 " %5" PRIu64 " %6" PRIu64 " %6s",
                 key->format, key->m, row->n, key->k, batch);
    fprintf(stderr, "%-43s %7.0f %10.1f %10.3f %5.1f%%  %s\n", key->m ? shape : key->format,
            row->products, row->seconds / row->products * 1e6, row->seconds * 1e3,
            100 * row->seconds / total, row->route);
}

static void print_table(pm_profile *profile, const char *device) {
    double total = 0;
    for (size_t i = 0; i < profile->count; i++) total += profile->rows[i]->seconds;
    if (total <= 0) return;
    qsort((void *)profile->rows, profile->count, sizeof(pm_profile_row *), longest_first);
    flockfile(stderr);
    fprintf(stderr, "packmul profile of %s: %.3f ms on the device\n", device, total * 1e3);
    fprintf(stderr, "%-16s %6s %5s %6s %6s %7s %10s %10s %6s  %s\n", "type", "m", "n", "k", "batch",
            "count", "us", "total ms", "share", "route");
    for (size_t i = 0; i < profile->count; i++) {
        if (profile->rows[i]->products > 0) print_row(profile->rows[i], total);
    }
    funlockfile(stderr);
}

void pm_profile_close(pm_profile *profile, const char *device) {
    if (!profile) return;
    print_table(profile, device);
    for (size_t i = 0; i < profile->count; i++) free(profile->rows[i]);
    free((void *)profile->rows);
    pthread_mutex_destroy(&profile->lock);
    free(profile);
}
