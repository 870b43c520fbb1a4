/* Numbers are whole, so that the caller's locale plays no part. */
#include "plan/lines.h"

#include <inttypes.h>

static const char *const KINDS[] = {"packed", "experts", "unpacked"};

bool pm_span_is(pm_span span, const char *text) {
    return strlen(text) == span.length && memcmp(span.start, text, span.length) == 0;
}

static bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

pm_span pm_span_trim(pm_span span) {
    while (span.length && is_blank(span.start[0])) span.start++, span.length--;
    while (span.length && is_blank(span.start[span.length - 1])) span.length--;
    return span;
}

static pm_span take_word(pm_span *rest) {
    *rest = pm_span_trim(*rest);
    pm_span word = {rest->start, 0};
    while (word.length < rest->length && !is_blank(word.start[word.length])) word.length++;
    *rest = (pm_span){rest->start + word.length, rest->length - word.length};
    return word;
}

/* Empty if the line has no such field. */
static pm_span field(pm_span line, const char *name) {
    size_t length = strlen(name);
    for (pm_span word; (word = take_word(&line)).length;) {
        if (word.length > length && word.start[length] == '=' && !memcmp(word.start, name, length))
            return (pm_span){word.start + length + 1, word.length - length - 1};
    }
    return (pm_span){line.start, 0};
}

static bool read_number(pm_span digits, uint64_t *value) {
    enum { MOST_DIGITS = 18 };
    *value = 0;
    for (size_t i = 0; i < digits.length; i++) {
        if (digits.start[i] < '0' || digits.start[i] > '9' || i == MOST_DIGITS) return false;
        *value = *value * 10 + (uint64_t)(digits.start[i] - '0');
    }
    return *value > 0;
}

/* "9..16", or "1025.." with no end. */
static bool read_interval(pm_span text, pm_interval *interval) {
    const char *dots = memmem(text.start, text.length, "..", 2);
    if (!dots) return false;
    pm_span first = {text.start, (size_t)(dots - text.start)};
    pm_span last = {dots + 2, text.length - first.length - 2};
    interval->last = UINT64_MAX;
    return read_number(first, &interval->first) &&
           (!last.length || read_number(last, &interval->last)) &&
           interval->first <= interval->last;
}

static double read_seconds(pm_span line, const char *name) {
    uint64_t nanoseconds;
    return read_number(field(line, name), &nanoseconds) ? (double)nanoseconds * 1e-9 : 0;
}

static bool copy_span(pm_span span, char *text, size_t size) {
    if (span.length == 0 || span.length >= size) return false;
    memcpy(text, span.start, span.length);
    text[span.length] = '\0';
    return true;
}

pm_line_state pm_plan_line_read(const pm_device *device, pm_span line, pm_plan *plan) {
    if (!pm_span_is(take_word(&line), "product")) return PM_LINE_UNKNOWN;
    pm_plan_key *key = &plan->key;
    pm_span kind = field(line, "kind"), route = field(line, "route");
    size_t index = 0;
    while (index < PM_COUNT(KINDS) && !pm_span_is(kind, KINDS[index])) index++;
    if (kind.length && index == PM_COUNT(KINDS)) return PM_LINE_UNKNOWN;
    key->kind = (pm_plan_kind)index;
    if (!kind.length || !route.length ||
        !copy_span(field(line, "format"), key->format, sizeof key->format) ||
        !read_number(field(line, "m"), &key->m) || !read_number(field(line, "k"), &key->k) ||
        !read_number(field(line, "matrices"), &key->matrices) ||
        !read_number(field(line, "batch"), &key->batch) ||
        !read_interval(field(line, "n"), &plan->n))
        return PM_LINE_DAMAGED;
    plan->seconds = read_seconds(line, "ns");
    plan->default_seconds = read_seconds(line, "default_ns");
    for (size_t i = 0; i < device->route_count; i++) {
        plan->route = &device->routes[i];
        if (pm_span_is(route, plan->route->name)) return PM_LINE_READ;
    }
    return PM_LINE_UNKNOWN_ROUTE;
}

void pm_plan_line_write(FILE *stream, const pm_plan *plan) {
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

pm_line_state pm_finding_line_read(pm_span line, pm_finding *finding) {
    if (!pm_span_is(take_word(&line), "family")) return PM_LINE_UNKNOWN;
    pm_span result = field(line, "result");
    *finding = (pm_finding){.wrong = pm_span_is(result, "wrong")};
    if (!result.length || !copy_span(field(line, "name"), finding->family, sizeof finding->family))
        return PM_LINE_DAMAGED;
    const char *rest = result.start + result.length;
    copy_span(pm_span_trim((pm_span){rest, (size_t)(line.start + line.length - rest)}),
              finding->evidence, sizeof finding->evidence);
    return finding->wrong || pm_span_is(result, "right") ? PM_LINE_READ : PM_LINE_UNKNOWN;
}

void pm_finding_line_write(FILE *stream, const pm_finding *finding) {
    fprintf(stream, "family name=%s result=%s%s%s\n", finding->family,
            finding->wrong ? "wrong" : "right", finding->evidence[0] ? " " : "", finding->evidence);
}
