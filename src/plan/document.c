#include "plan/document.h"

#include "plan/lines.h"

#include <inttypes.h>
#include <stdlib.h>

static const char MAGIC[] = "packmul-plans ";
enum { VERSION = 1 };

/* A section's topic: the plans of one pm_precision, or one of these. */
enum { SELF_CHECK = 0, TOPICS = PM_PRECISION_INT8 + 1, UNKNOWN_TOPIC = TOPICS };
static const char *const PRECISIONS[TOPICS] = {NULL, "f32", "f16", "int8"};

enum { DEVICE, DRIVER, KERNELS, FEATURES, IDENTITY_KEYS };
static const char *const KEYS[IDENTITY_KEYS] = {"device", "driver", "kernels", "features"};

typedef struct identity {
    char values[IDENTITY_KEYS][256];
} identity;

/* From a line in brackets up to the next. What precedes the first is a section too. */
typedef struct section {
    pm_span text;
    size_t topic;
    pm_reach distance; /* the least reach that takes it in */
} section;

static identity identify(const pm_device *device) {
    const pm_description *description = &device->description;
    identity own;
    size_t size = sizeof own.values[0];
    snprintf(own.values[DEVICE], size, "%s", description->name);
    snprintf(own.values[DRIVER], size, "%s", description->driver);
    snprintf(own.values[KERNELS], size, "%016" PRIx64, device->kernel_signature);
    snprintf(own.values[FEATURES], size, "%s",
             description->features[0] ? description->features : "none");
    for (size_t key = 0; key < IDENTITY_KEYS; key++) {
        char *value = own.values[key];
        for (char *c = value; *c; c++) {
            if ((unsigned char)*c < ' ') *c = ' ';
        }
        pm_span trimmed = pm_span_trim((pm_span){value, strlen(value)});
        memmove(value, trimmed.start, trimmed.length);
        value[trimmed.length] = '\0';
    }
    return own;
}

/* The line has its end, if there is one. */
static bool take_line(pm_span *rest, pm_span *line) {
    const char *end = memchr(rest->start, '\n', rest->length);
    *line = (pm_span){rest->start, end ? (size_t)(end + 1 - rest->start) : rest->length};
    *rest = (pm_span){rest->start + line->length, rest->length - line->length};
    return line->length > 0;
}

/* Of the line "key: value". */
static pm_span value_of(pm_span text, const char *key) {
    size_t length = strlen(key);
    for (pm_span line; take_line(&text, &line);) {
        if (line.length > length && line.start[length] == ':' && !memcmp(line.start, key, length))
            return pm_span_trim((pm_span){line.start + length + 1, line.length - length - 1});
    }
    return (pm_span){text.start, 0};
}

static size_t topic_of(pm_span heading, pm_span text) {
    if (pm_span_is(heading, "[self-check]")) return SELF_CHECK;
    for (size_t topic = PM_PRECISION_F32; topic < TOPICS && pm_span_is(heading, "[plans]");
         topic++) {
        if (pm_span_is(value_of(text, "precision"), PRECISIONS[topic])) return topic;
    }
    return UNKNOWN_TOPIC;
}

static bool take_section(pm_span *rest, const identity *own, section *found) {
    pm_span heading, line;
    if (!take_line(rest, &heading)) return false;
    while (rest->length && rest->start[0] != '[') take_line(rest, &line);
    found->text = (pm_span){heading.start, (size_t)(rest->start - heading.start)};
    found->topic = topic_of(pm_span_trim(heading), found->text);
    size_t equal = 0;
    while (equal < IDENTITY_KEYS &&
           pm_span_is(value_of(found->text, KEYS[equal]), own->values[equal]))
        equal++;
    found->distance = equal == IDENTITY_KEYS ? PM_REACH_EXACT
                      : equal > DEVICE       ? PM_REACH_DEVICE
                                             : PM_REACH_ANY;
    return true;
}

pm_status pm_document_check(const char *text, pm_error *error) {
    size_t length = strlen(MAGIC);
    long version = strncmp(text, MAGIC, length) == 0 ? strtol(text + length, NULL, 10) : 0;
    if (version < 1)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "it does not start with \"%s%d\"", MAGIC, VERSION);
    if (version == VERSION) return PM_OK;
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "it is of version %ld, and packmul %s reads %d",
                   version, pm_version(), VERSION);
}

typedef struct entry {
    pm_plan plan;
    pm_finding finding;
} entry;

static pm_line_state read_entry(const pm_device *device, size_t topic, pm_span line, entry *found) {
    if (topic == UNKNOWN_TOPIC) return PM_LINE_UNKNOWN;
    found->plan.key.precision = (pm_precision)topic;
    return topic == SELF_CHECK ? pm_finding_line_read(line, &found->finding)
                               : pm_plan_line_read(device, line, &found->plan);
}

static pm_status read_section(const pm_device *device, const section *part, pm_reading *reading,
                              pm_error *error) {
    pm_span rest = part->text;
    bool in_reach = part->distance <= reading->reach, of_plans = part->topic != SELF_CHECK;
    for (pm_span line; take_line(&rest, &line);) {
        entry found;
        pm_line_state state = read_entry(device, part->topic, line, &found);
        reading->foreign_plans += !in_reach && of_plans && state != PM_LINE_UNKNOWN;
        if (!in_reach) continue;
        reading->damaged_lines += state == PM_LINE_DAMAGED;
        reading->unknown_routes += state == PM_LINE_UNKNOWN_ROUTE;
        if (state != PM_LINE_READ) continue;
        if (of_plans && reading->plans)
            PM_TRY(pm_plan_list_add(reading->plans, &found.plan, error));
        if (!of_plans && reading->trust) pm_trust_add(reading->trust, &found.finding);
    }
    return PM_OK;
}

pm_status pm_document_read(const pm_device *device, const char *text, pm_reading *reading,
                           pm_error *error) {
    identity own = identify(device);
    /* The nearest sections come last, and so prevail. */
    for (int distance = PM_REACH_ANY; distance >= PM_REACH_EXACT; distance--) {
        pm_span rest = {text, strlen(text)};
        for (section part; take_section(&rest, &own, &part);) {
            if ((int)part.distance == distance) PM_TRY(read_section(device, &part, reading, error));
        }
    }
    return PM_OK;
}

static bool has_news(const pm_news *news, size_t topic) {
    for (size_t i = 0; i < news->plans.count; i++) {
        if (news->plans.plans[i].key.precision == topic) return true;
    }
    return topic == SELF_CHECK && news->finding;
}

static void write_news(FILE *stream, const pm_news *news, size_t topic) {
    if (topic == SELF_CHECK && news->finding) pm_finding_line_write(stream, news->finding);
    for (size_t i = 0; i < news->plans.count; i++) {
        const pm_plan *plan = &news->plans.plans[i];
        if (plan->key.precision == topic) pm_plan_line_write(stream, plan);
    }
}

static bool is_replaced(const pm_news *news, size_t topic, const entry *old) {
    if (topic == SELF_CHECK)
        return news->finding && strcmp(news->finding->family, old->finding.family) == 0 &&
               (news->finding->wrong || !old->finding.wrong);
    for (size_t i = 0; i < news->plans.count; i++) {
        if (pm_plan_replaces(&news->plans.plans[i], &old->plan)) return true;
    }
    return false;
}

/* Of our own sections, lines that are damaged or replaced go. All else stays. */
static void copy_section(FILE *stream, const pm_device *device, const section *part,
                         const pm_news *news) {
    pm_span rest = pm_span_trim(part->text);
    size_t topic = part->distance == PM_REACH_EXACT ? part->topic : UNKNOWN_TOPIC;
    for (pm_span line; take_line(&rest, &line);) {
        entry old;
        pm_line_state state = read_entry(device, topic, line, &old);
        if (state == PM_LINE_DAMAGED || (state == PM_LINE_READ && is_replaced(news, topic, &old)))
            continue;
        fwrite(line.start, 1, line.length, stream);
        if (line.start[line.length - 1] != '\n') fputc('\n', stream);
    }
}

static void write_heading(FILE *stream, const identity *own, size_t topic) {
    fputs(topic == SELF_CHECK ? "\n[self-check]\n" : "\n[plans]\n", stream);
    for (size_t key = 0; key < IDENTITY_KEYS; key++)
        fprintf(stream, "%s: %s\n", KEYS[key], own->values[key]);
    if (topic != SELF_CHECK) fprintf(stream, "precision: %s\n", PRECISIONS[topic]);
}

static void write_document(FILE *stream, const pm_device *device, const char *text,
                           const pm_news *news) {
    identity own = identify(device);
    bool written[TOPICS] = {false};
    if (!text) fprintf(stream, "%s%d\n", MAGIC, VERSION);
    pm_span rest = {text ? text : "", text ? strlen(text) : 0};
    for (section part; take_section(&rest, &own, &part);) {
        if (part.text.start != text) fputc('\n', stream);
        copy_section(stream, device, &part, news);
        if (part.distance != PM_REACH_EXACT || part.topic == UNKNOWN_TOPIC) continue;
        write_news(stream, news, part.topic);
        written[part.topic] = true;
    }
    for (size_t topic = 0; topic < TOPICS; topic++) {
        if (written[topic] || !has_news(news, topic)) continue;
        write_heading(stream, &own, topic);
        write_news(stream, news, topic);
    }
}

/* Into ever larger buffers: glibc's open_memstream() drops text unreported when memory runs out. */
pm_status pm_document_update(const pm_device *device, const char *text, const pm_news *news,
                             char **updated, pm_error *error) {
    for (size_t size = 4096 + (text ? strlen(text) : 0);; size *= 4) {
        *updated = calloc(size + 1, 1);
        FILE *stream = *updated ? fmemopen(*updated, size, "w") : NULL;
        if (stream) {
            write_document(stream, device, text, news);
            bool failed = ferror(stream);
            if (fclose(stream) == 0 && !failed && strlen(*updated) < size - 1) return PM_OK;
        }
        free(*updated);
        *updated = NULL;
        if (!stream) return PM_NO_MEMORY(error, "the text of plans");
    }
}
