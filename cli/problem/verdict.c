#include "verdict.h"

#include "base/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* From this many elements on, the tolerance applies to a whole output as it stands. */
enum { MANY_ELEMENTS = 64 };

/* Stands in for a predicted size of zero: any error at all is then far too large. */
static const double NEXT_TO_NOTHING = 1e-60;

/* Sums of squares over some elements. */
typedef struct tally {
    double errors, sizes, predicted;
} tally;

typedef struct judge {
    const array *y;
    const reference *expected;
    const unsigned char *output;
    double tolerance;
    /* In lines and columns each element is in units of its predicted size, so that large tokens or
     * rows do not hide small ones. */
    tally *columns;
    tally whole;
    double fourth_powers; /* of the predicted sizes */
    verdict result;
} judge;

static void find_fault(judge *self, const char *format, ...) PRINTF_LIKE(2, 3);

static void find_fault(judge *self, const char *format, ...) {
    if (!verdict_passed(&self->result)) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->result.fault, sizeof self->result.fault, format, arguments);
    va_end(arguments);
}

typedef struct line_name {
    char text[64];
} line_name;

static line_name name_line(const array *y, uint64_t line) {
    line_name name;
    if (array_lines(y) == y->rows)
        snprintf(name.text, sizeof name.text, "token %" PRIu64, line);
    else
        snprintf(name.text, sizeof name.text, "batch %" PRIu64 ", token %" PRIu64, line / y->rows,
                 line % y->rows);
    return name;
}

static void add(tally *sums, double error, double size, double predicted) {
    sums->errors += error * error;
    sums->sizes += size * size;
    sums->predicted += predicted * predicted;
}

static double relative_error(const tally *sums) {
    return sums->errors == 0 ? 0 : sqrt(sums->errors / fmax(sums->sizes, sums->predicted));
}

/* How far the root mean square of `count` errors may stray by chance above that of many: over five
 * standard deviations, whatever the count. */
static double chance(double count) { return 1 + 4 / sqrt(count); }

static bool part_is_wrong(const judge *self, const tally *part) {
    return part->errors > 0 && relative_error(part) > self->tolerance * chance(part->predicted);
}

/* Half the distance between a 16-bit value and the next. */
static double rounding_of(pm_dtype type, float value) {
    if (type == PM_F32) return 0;
    int lowest = type == PM_F16 ? -14 : -126, fraction_bits = type == PM_F16 ? 10 : 7;
    int exponent = value == 0 || ilogbf(value) < lowest ? lowest : ilogbf(value);
    return ldexp(1, exponent - fraction_bits - 1);
}

static void judge_element(judge *self, uint64_t line, uint64_t column, float value, tally *sums) {
    expectation want = reference_at(self->expected, line, column, self->tolerance);
    double allowed = want.slack + rounding_of(self->y->view.type, value);
    double error = fmax(fabs(value - want.value) - allowed, 0);
    double predicted = fmax(want.predicted, NEXT_TO_NOTHING);
    if (!isfinite(want.value) ||
        error > ELEMENT_TOLERANCES * self->tolerance * fmax(want.size, predicted))
        find_fault(self, "%s, row %" PRIu64 " is %.9g, not %.9g", name_line(self->y, line).text,
                   column, value, want.value);
    add(sums, error / predicted, want.size / predicted, 1);
    add(&self->columns[column], error / predicted, want.size / predicted, 1);
    add(&self->whole, error, want.size, predicted);
    self->fourth_powers += predicted * predicted * predicted * predicted;
}

static bool is_finite_line(judge *self, uint64_t line, const float *values) {
    size_t size = element_size(self->y->view.type);
    for (uint64_t i = 0; i < self->y->columns; i++) {
        if (isfinite(values[i])) continue;
        size_t place = array_place(self->y, line) + i * size;
        bool untouched = memcmp(self->output + place, self->y->bytes + place, size) == 0;
        if ((line + i) % self->expected->stride == 0 &&
            !isfinite(reference_at(self->expected, line, i, self->tolerance).value))
            find_fault(self, "the weights of row %" PRIu64 " are not finite", i);
        find_fault(self, "%s, row %" PRIu64 " %s", name_line(self->y, line).text, i,
                   untouched          ? "was not written"
                   : isnan(values[i]) ? "is NaN"
                                      : "is infinite");
        return false;
    }
    return true;
}

static void judge_values(judge *self, float *values) {
    const array *y = self->y;
    const reference *expected = self->expected;
    for (uint64_t line = 0; line < array_lines(y); line++) {
        array_get(y, self->output, line, values);
        if (!is_finite_line(self, line, values)) return;
        tally sums = {0};
        for (uint64_t i = reference_first_column(expected, line); i < y->columns;
             i += expected->stride)
            judge_element(self, line, i, values[i], &sums);
        if (part_is_wrong(self, &sums))
            find_fault(self, "%s has an error of %.3g", name_line(y, line).text,
                       relative_error(&sums));
    }
    for (uint64_t i = 0; i < y->columns; i++)
        if (part_is_wrong(self, &self->columns[i]))
            find_fault(self, "row %" PRIu64 " has an error of %.3g", i,
                       relative_error(&self->columns[i]));
    self->result.error = relative_error(&self->whole);
    /* The elements that matter: all if their sizes are alike, and few if a few dwarf the rest. */
    double count = self->whole.predicted * self->whole.predicted / self->fourth_powers;
    if (self->result.error > self->tolerance * (count < MANY_ELEMENTS ? chance(count) : 1))
        find_fault(self, "the error is %.3g, over %g", self->result.error, self->tolerance);
}

static void judge_gap(judge *self, size_t begin, size_t end) {
    if (memcmp(self->output + begin, self->y->bytes + begin, end - begin) == 0) return;
    while (self->output[begin] == self->y->bytes[begin]) begin++;
    const char *where = begin < self->y->view.offset ? "before y"
                        : end == self->y->size       ? "after y"
                                                     : "in a gap between y's rows";
    find_fault(self, "wrote %s, at byte %+" PRId64 " from its start", where,
               (int64_t)begin - (int64_t)self->y->view.offset);
}

static int compare_places(const void *a, const void *b) {
    size_t left = *(const size_t *)a, right = *(const size_t *)b;
    return (left > right) - (left < right);
}

static void judge_gaps(judge *self, size_t *places) {
    const array *y = self->y;
    size_t lines = array_lines(y), end = 0;
    for (size_t line = 0; line < lines; line++) places[line] = array_place(y, line);
    if (lines > y->rows) qsort(places, lines, sizeof *places, compare_places);
    for (size_t line = 0; line < lines; line++) {
        judge_gap(self, end, places[line]);
        end = places[line] + y->columns * element_size(y->view.type);
    }
    judge_gap(self, end, y->size);
}

verdict verdict_of_error(const pm_error *error) {
    verdict result = {.error = NAN};
    snprintf(result.fault, sizeof result.fault, "%.*s", (int)sizeof result.fault - 1,
             *error->message ? error->message : pm_status_name(error->status));
    return result;
}

verdict verdict_of_bytes(const array *y, const reference *expected, const unsigned char *output,
                         double tolerance) {
    judge self = {.y = y,
                  .expected = expected,
                  .output = output,
                  .tolerance = tolerance,
                  .columns = calloc(y->columns, sizeof *self.columns),
                  .result = {.error = NAN}};
    float *values = calloc(y->columns, sizeof *values);
    size_t *places = calloc(array_lines(y), sizeof *places);
    if (self.columns && values && places) {
        judge_gaps(&self, places);
        judge_values(&self, values);
    } else {
        find_fault(&self, "out of memory for verifying");
    }
    free(self.columns);
    free(values);
    free(places);
    return self.result;
}

verdict verdict_of_buffer(const array *y, const reference *expected, const pm_buffer *output,
                          double tolerance) {
    pm_error error;
    unsigned char *bytes = malloc(y->size);
    pm_status status =
        bytes ? pm_buffer_read(output, 0, bytes, y->size, &error) : OUT_OF_MEMORY(&error);
    verdict result = status == PM_OK ? verdict_of_bytes(y, expected, bytes, tolerance)
                                     : verdict_of_error(&error);
    free(bytes);
    return result;
}
