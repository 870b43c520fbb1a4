#include "plan/plans.h"

#include "core/handle.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Lists of plans and findings ---- */

static bool plan_replaces(const pm_plan *plan, const pm_plan *older) {
    return plan->n.first <= older->n.first && plan->n.last >= older->n.last &&
           pm_plan_keys_equal(&plan->key, &older->key);
}

pm_status pm_plan_list_reserve(pm_plan_list *list, size_t more, pm_error *error) {
    if (list->capacity - list->count >= more) return PM_OK;
    size_t capacity = 2 * list->capacity + more;
    pm_plan *plans = realloc(list->plans, capacity * sizeof *plans);
    if (!plans) return PM_NO_MEMORY(error, "plans");
    list->plans = plans;
    list->capacity = capacity;
    return PM_OK;
}

pm_status pm_plan_list_add(pm_plan_list *list, const pm_plan *plan, pm_error *error) {
    PM_TRY(pm_plan_list_reserve(list, 1, error));
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (plan_replaces(plan, &list->plans[i])) continue;
        if (kept != i) list->plans[kept] = list->plans[i];
        kept++;
    }
    list->plans[kept] = *plan;
    list->count = kept + 1;
    return PM_OK;
}

const pm_finding *pm_trust_find(const pm_trust *trust, const char *family) {
    for (size_t i = atomic_load(&trust->count); i-- > 0;) {
        if (strcmp(trust->findings[i].family, family) == 0) return &trust->findings[i];
    }
    return NULL;
}

void pm_trust_add(pm_trust *trust, const pm_finding *finding) {
    size_t count = atomic_load(&trust->count);
    const pm_finding *known = pm_trust_find(trust, finding->family);
    if (count == PM_MOST_FAMILIES || (known && (known->wrong || !finding->wrong))) return;
    trust->findings[count] = *finding;
    atomic_store(&trust->count, count + 1);
}

bool pm_family_miscomputes(const pm_trust *trust, const char *family) {
    const pm_finding *finding = pm_trust_find(trust, family);
    return finding && finding->wrong;
}

/* ---- Single lines of the text ---- */

/* A line is a word and then fields such as m=4096. Numbers are whole, so that the caller's locale
 * plays no part. */

/* Part of a text. */
typedef struct text_span {
    const char *start;
    size_t length;
} text_span;

typedef enum line_state {
    LINE_READ,
    LINE_UNKNOWN, /* another kind of line, or of product */
    LINE_UNKNOWN_ROUTE,
    LINE_DAMAGED
} line_state;

static const char *const KINDS[] = {"packed", "experts", "unpacked"};

static bool span_is(text_span span, const char *text) {
    return strlen(text) == span.length && memcmp(span.start, text, span.length) == 0;
}

static bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

static text_span span_trim(text_span span) {
    while (span.length && is_blank(span.start[0])) span.start++, span.length--;
    while (span.length && is_blank(span.start[span.length - 1])) span.length--;
    return span;
}

static text_span take_word(text_span *rest) {
    *rest = span_trim(*rest);
    text_span word = {rest->start, 0};
    while (word.length < rest->length && !is_blank(word.start[word.length])) word.length++;
    *rest = (text_span){rest->start + word.length, rest->length - word.length};
    return word;
}

/* Empty if the line has no such field. */
static text_span field(text_span line, const char *name) {
    size_t length = strlen(name);
    for (text_span word; (word = take_word(&line)).length;) {
        if (word.length > length && word.start[length] == '=' && !memcmp(word.start, name, length))
            return (text_span){word.start + length + 1, word.length - length - 1};
    }
    return (text_span){line.start, 0};
}

static bool read_number(text_span digits, uint64_t *value) {
    enum { MOST_DIGITS = 18 };
    *value = 0;
    for (size_t i = 0; i < digits.length; i++) {
        if (digits.start[i] < '0' || digits.start[i] > '9' || i == MOST_DIGITS) return false;
        *value = *value * 10 + (uint64_t)(digits.start[i] - '0');
    }
    return *value > 0;
}

/* "9..16", or "1025.." with no end. */
static bool read_interval(text_span text, pm_interval *interval) {
    const char *dots = memmem(text.start, text.length, "..", 2);
    if (!dots) return false;
    text_span first = {text.start, (size_t)(dots - text.start)};
    text_span last = {dots + 2, text.length - first.length - 2};
    interval->last = UINT64_MAX;
    return read_number(first, &interval->first) &&
           (!last.length || read_number(last, &interval->last)) &&
           interval->first <= interval->last;
}

static double read_seconds(text_span line, const char *name) {
    uint64_t nanoseconds;
    return read_number(field(line, name), &nanoseconds) ? (double)nanoseconds * 1e-9 : 0;
}

static bool copy_span(text_span span, char *text, size_t size) {
    if (span.length == 0 || span.length >= size) return false;
    memcpy(text, span.start, span.length);
    text[span.length] = '\0';
    return true;
}

/* It leaves the key's precision alone, which is the section's. */
static line_state plan_line_read(const pm_device *device, text_span line, pm_plan *plan) {
    if (!span_is(take_word(&line), "product")) return LINE_UNKNOWN;
    pm_plan_key *key = &plan->key;
    text_span kind = field(line, "kind"), route = field(line, "route");
    size_t index = 0;
    while (index < PM_COUNT(KINDS) && !span_is(kind, KINDS[index])) index++;
    if (kind.length && index == PM_COUNT(KINDS)) return LINE_UNKNOWN;
    key->kind = (pm_plan_kind)index;
    if (!kind.length || !route.length ||
        !copy_span(field(line, "format"), key->format, sizeof key->format) ||
        !read_number(field(line, "m"), &key->m) || !read_number(field(line, "k"), &key->k) ||
        !read_number(field(line, "matrices"), &key->matrices) ||
        !read_number(field(line, "batch"), &key->batch) ||
        !read_interval(field(line, "n"), &plan->n))
        return LINE_DAMAGED;
    plan->seconds = read_seconds(line, "ns");
    plan->default_seconds = read_seconds(line, "default_ns");
    for (size_t i = 0; i < device->route_count; i++) {
        plan->route = &device->routes[i];
        if (span_is(route, plan->route->name)) return LINE_READ;
    }
    return LINE_UNKNOWN_ROUTE;
}

static void plan_line_write(FILE *stream, const pm_plan *plan) {
    const pm_plan_key *key = &plan->key;
    fprintf(stream,
            "product format=%s m=%" PRIu64 " k=%" PRIu64 " kind=%s matrices=%" PRIu64
            " batch=%" PRIu64 " n=%" PRIu64 "..",
            key->format, key->m, key->k, KINDS[key->kind], key->matrices, key->batch,
            plan->n.first);
    if (plan->n.last != UINT64_MAX) fprintf(stream, "%" PRIu64, plan->n.last);
    fprintf(stream, " route=%s", plan->route->name);
    if (plan->seconds > 0) fprintf(stream, " ns=%.0f", plan->seconds * 1e9);
    if (plan->default_seconds > 0) fprintf(stream, " default_ns=%.0f", plan->default_seconds * 1e9);
    fputc('\n', stream);
}

static line_state finding_line_read(text_span line, pm_finding *finding) {
    if (!span_is(take_word(&line), "family")) return LINE_UNKNOWN;
    text_span result = field(line, "result");
    *finding = (pm_finding){.wrong = span_is(result, "wrong")};
    if (!result.length || !copy_span(field(line, "name"), finding->family, sizeof finding->family))
        return LINE_DAMAGED;
    const char *rest = result.start + result.length;
    copy_span(span_trim((text_span){rest, (size_t)(line.start + line.length - rest)}),
              finding->evidence, sizeof finding->evidence);
    return finding->wrong || span_is(result, "right") ? LINE_READ : LINE_UNKNOWN;
}

static void finding_line_write(FILE *stream, const pm_finding *finding) {
    fprintf(stream, "family name=%s result=%s%s%s\n", finding->family,
            finding->wrong ? "wrong" : "right", finding->evidence[0] ? " " : "", finding->evidence);
}

/* ---- Sections of the text ---- */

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
    text_span text;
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
        text_span trimmed = span_trim((text_span){value, strlen(value)});
        memmove(value, trimmed.start, trimmed.length);
        value[trimmed.length] = '\0';
    }
    return own;
}

/* The line has its end, if there is one. */
static bool take_line(text_span *rest, text_span *line) {
    const char *end = memchr(rest->start, '\n', rest->length);
    *line = (text_span){rest->start, end ? (size_t)(end + 1 - rest->start) : rest->length};
    *rest = (text_span){rest->start + line->length, rest->length - line->length};
    return line->length > 0;
}

/* Of the line "key: value". */
static text_span value_of(text_span text, const char *key) {
    size_t length = strlen(key);
    for (text_span line; take_line(&text, &line);) {
        if (line.length > length && line.start[length] == ':' && !memcmp(line.start, key, length))
            return span_trim((text_span){line.start + length + 1, line.length - length - 1});
    }
    return (text_span){text.start, 0};
}

static size_t topic_of(text_span heading, text_span text) {
    if (span_is(heading, "[self-check]")) return SELF_CHECK;
    for (size_t topic = PM_PRECISION_F32; topic < TOPICS && span_is(heading, "[plans]"); topic++) {
        if (span_is(value_of(text, "precision"), PRECISIONS[topic])) return topic;
    }
    return UNKNOWN_TOPIC;
}

static bool take_section(text_span *rest, const identity *own, section *found) {
    text_span heading, line;
    if (!take_line(rest, &heading)) return false;
    while (rest->length && rest->start[0] != '[') take_line(rest, &line);
    found->text = (text_span){heading.start, (size_t)(rest->start - heading.start)};
    found->topic = topic_of(span_trim(heading), found->text);
    size_t equal = 0;
    while (equal < IDENTITY_KEYS && span_is(value_of(found->text, KEYS[equal]), own->values[equal]))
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

static line_state read_entry(const pm_device *device, size_t topic, text_span line, entry *found) {
    if (topic == UNKNOWN_TOPIC) return LINE_UNKNOWN;
    found->plan.key.precision = (pm_precision)topic;
    return topic == SELF_CHECK ? finding_line_read(line, &found->finding)
                               : plan_line_read(device, line, &found->plan);
}

static pm_status read_section(const pm_device *device, const section *part, pm_reading *reading,
                              pm_error *error) {
    text_span rest = part->text;
    bool in_reach = part->distance <= reading->reach, of_plans = part->topic != SELF_CHECK;
    for (text_span line; take_line(&rest, &line);) {
        entry found;
        line_state state = read_entry(device, part->topic, line, &found);
        reading->foreign_plans += !in_reach && of_plans && state != LINE_UNKNOWN;
        if (!in_reach) continue;
        reading->damaged_lines += state == LINE_DAMAGED;
        reading->unknown_routes += state == LINE_UNKNOWN_ROUTE;
        if (state != LINE_READ) continue;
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
        text_span rest = {text, strlen(text)};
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
    if (topic == SELF_CHECK && news->finding) finding_line_write(stream, news->finding);
    for (size_t i = 0; i < news->plans.count; i++) {
        const pm_plan *plan = &news->plans.plans[i];
        if (plan->key.precision == topic) plan_line_write(stream, plan);
    }
}

static bool is_replaced(const pm_news *news, size_t topic, const entry *old) {
    if (topic == SELF_CHECK)
        return news->finding && strcmp(news->finding->family, old->finding.family) == 0 &&
               (news->finding->wrong || !old->finding.wrong);
    for (size_t i = 0; i < news->plans.count; i++) {
        if (plan_replaces(&news->plans.plans[i], &old->plan)) return true;
    }
    return false;
}

/* Of our own sections, lines that are damaged or replaced go. All else stays. */
static void copy_section(FILE *stream, const pm_device *device, const section *part,
                         const pm_news *news) {
    text_span rest = span_trim(part->text);
    size_t topic = part->distance == PM_REACH_EXACT ? part->topic : UNKNOWN_TOPIC;
    for (text_span line; take_line(&rest, &line);) {
        entry old;
        line_state state = read_entry(device, topic, line, &old);
        if (state == LINE_DAMAGED || (state == LINE_READ && is_replaced(news, topic, &old)))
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
    text_span rest = {text ? text : "", text ? strlen(text) : 0};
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
