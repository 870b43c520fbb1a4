#include "core/settings.h"

#include "core/numbers.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_THREADS = 1024, LONGEST_QUOTE = 64 };

/* In the order of their pm_feature bits. */
static const char *const feature_names[] = {"matrix",   "integer_dot", "subgroup",        "avx2",
                                            "avx_vnni", "avx512_vnni", "dotprod",         "i8mm",
                                            "wgmma",    "clusters",    "dependent_launch"};

static const struct {
    const char *name;
    size_t offset;
    uint64_t least;
} limit_fields[] = {
    {"allocation", offsetof(pm_limits, allocation), 1024},
    {"shared", offsetof(pm_limits, shared), 1},
    {"workgroups", offsetof(pm_limits, workgroups), 1},
    {"threads", offsetof(pm_limits, threads), 1},
    {"submit", offsetof(pm_limits, submit_microseconds), 1},
};

typedef struct word {
    const char *start;
    size_t length;
} word;

/* Takes the next item from a list with commas or spaces between. */
static bool next_word(const char **list, word *item) {
    if (!*list) return false;
    item->start = *list + strspn(*list, ", ");
    item->length = strcspn(item->start, ", ");
    *list = item->start + item->length;
    return item->length > 0;
}

static bool word_is(word item, const char *text) {
    return strlen(text) == item.length && memcmp(item.start, text, item.length) == 0;
}

static int quoted_length(word item) { return (int)pm_min(item.length, LONGEST_QUOTE); }

pm_status pm_features_parse(const char *list, uint64_t *features, pm_error *error) {
    for (word item; next_word(&list, &item);) {
        size_t bit = 0;
        while (bit < PM_COUNT(feature_names) && !word_is(item, feature_names[bit])) bit++;
        if (bit == PM_COUNT(feature_names)) {
            char valid[256];
            pm_features_print(UINT64_MAX, valid, sizeof valid);
            return PM_FAIL(error, PM_ERROR_ARGUMENT, "unknown feature \"%.*s\"; valid are %s",
                           quoted_length(item), item.start, valid);
        }
        *features |= (uint64_t)1 << bit;
    }
    return PM_OK;
}

void pm_features_print(uint64_t features, char *list, size_t size) {
    if (size == 0) return;
    list[0] = '\0';
    for (size_t bit = 0; bit < PM_COUNT(feature_names); bit++) {
        size_t used = strlen(list);
        if (features >> bit & 1)
            snprintf(list + used, size - used, "%s%s", used ? "," : "", feature_names[bit]);
    }
}

static bool read_number(word digits, uint64_t *value) {
    *value = 0;
    for (size_t i = 0; i < digits.length; i++) {
        if (digits.start[i] < '0' || digits.start[i] > '9' ||
            __builtin_mul_overflow(*value, 10, value) ||
            __builtin_add_overflow(*value, digits.start[i] - '0', value))
            return false;
    }
    return digits.length > 0;
}

static pm_status lower_limit(word item, pm_limits *limits, pm_error *error) {
    word name = {item.start, pm_min(strcspn(item.start, "="), item.length)};
    size_t skipped = pm_min(name.length + 1, item.length);
    for (size_t i = 0; i < PM_COUNT(limit_fields); i++) {
        if (!word_is(name, limit_fields[i].name)) continue;
        uint64_t value;
        if (!read_number((word){item.start + skipped, item.length - skipped}, &value) ||
            value < limit_fields[i].least)
            return PM_FAIL(error, PM_ERROR_ARGUMENT,
                           "\"%.*s\" must be %s=N, with a whole number N of at least %" PRIu64,
                           quoted_length(item), item.start, limit_fields[i].name,
                           limit_fields[i].least);
        uint64_t *limit = (uint64_t *)((char *)limits + limit_fields[i].offset);
        *limit = pm_min(*limit, value);
        return PM_OK;
    }
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "unknown limit \"%.*s\"; valid are allocation, shared, workgroups, threads and "
                   "submit",
                   quoted_length(name), name.start);
}

static pm_status lower_limits(const char *list, pm_limits *limits, pm_error *error) {
    for (word item; next_word(&list, &item);) PM_TRY(lower_limit(item, limits, error));
    return PM_OK;
}

/* Says where a bad list came from: a forgotten variable is hard to find otherwise. */
static pm_status blame(const char *origin, pm_status status, pm_error *error) {
    if (status != PM_OK && error) pm_set_error(error, status, "%s: %s", origin, error->message);
    return status;
}

static pm_status read_lists(const pm_context_options *options, pm_settings *settings,
                            pm_error *error) {
    uint64_t *disabled = &settings->disabled;
    pm_limits *limits = &settings->limits;
    PM_TRY(blame("PACKMUL_DISABLE", pm_features_parse(getenv("PACKMUL_DISABLE"), disabled, error),
                 error));
    PM_TRY(blame("disable", pm_features_parse(options->disable, disabled, error), error));
    PM_TRY(blame("PACKMUL_LIMITS", lower_limits(getenv("PACKMUL_LIMITS"), limits, error), error));
    return blame("limits", lower_limits(options->limits, limits, error), error);
}

bool pm_environment_flag(const char *name) {
    const char *value = getenv(name);
    return value && *value && strcmp(value, "0") != 0;
}

/* `chosen` is as in pm_context_options. */
static void find_cache(const char *chosen, char *folder, size_t size) {
    const char *base = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    int length = 0;
    if (chosen)
        length = snprintf(folder, size, "%s", chosen);
    else if (base && base[0] == '/')
        length = snprintf(folder, size, "%s/packmul", base);
    else if (home && home[0])
        length = snprintf(folder, size, "%s/.cache/packmul", home);
    if (length <= 0 || (size_t)length >= size) folder[0] = '\0';
}

pm_status pm_settings_read(const pm_context_options *theirs, pm_context_options *options,
                           pm_settings *settings, pm_error *error) {
    *options = (pm_context_options)PM_INIT(pm_context_options);
    if (theirs) PM_TRY(PM_READ_STRUCT(pm_context_options, options, theirs, error));
    if (options->threads > MOST_THREADS)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "threads is %" PRIu64 "; it must be from 1 to %d, or 0 for the usable cores",
                       options->threads, MOST_THREADS);
    PM_TRY(pm_flags_check(options->flags, PM_CONTEXT_UNTUNED, "pm_context_flag", error));
    if (pm_environment_flag("PACKMUL_UNTUNED")) options->flags |= PM_CONTEXT_UNTUNED;
    if (!options->device) {
        const char *chosen = getenv("PACKMUL_DEVICE");
        options->device = chosen && *chosen ? chosen : "auto";
    }
    *settings = (pm_settings){
        .log = {options->log, options->log_user},
        .limits = {UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX},
        .threads = options->threads ? options->threads : pm_usable_cores(),
        .parallel_for = options->parallel_for,
        .parallel_for_user = options->parallel_for_user,
    };
    find_cache(options->cache, settings->cache, sizeof settings->cache);
    return read_lists(options, settings, error);
}

static void *pass_gate(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

/* With the calling one. They all live at once, as a team's do. */
static size_t startable_threads(size_t wanted) {
    pthread_t helpers[MOST_THREADS];
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    size_t started = 0;
    pthread_mutex_lock(&gate);
    while (started + 1 < wanted && !pthread_create(&helpers[started], NULL, pass_gate, &gate))
        started++;
    pthread_mutex_unlock(&gate);
    for (size_t i = 0; i < started; i++) pthread_join(helpers[i], NULL);
    pthread_mutex_destroy(&gate);
    return started + 1;
}

void pm_settings_fit_threads(pm_settings *settings) {
    if (settings->parallel_for) return;
    size_t wanted = pm_min(settings->threads, MOST_THREADS);
    size_t bindable = wanted > 1 ? pm_min(wanted, pm_bindable_threads()) : wanted;
    size_t possible = startable_threads(bindable);
    if (possible == wanted) return;
    /* Their stacks may be what ran out, and the weights need memory too. */
    settings->threads = possible == bindable ? possible : pm_max(possible / 2, 1);
    pm_log(&settings->log, PM_LOG_WARNING,
           "the system allows only %zu threads of %zu, so packmul uses %zu", possible, wanted,
           settings->threads);
}
