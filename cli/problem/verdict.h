/* Judges an output against its reference. docs/check.md explains the rules. */
#ifndef CLI_PROBLEM_VERDICT_H
#define CLI_PROBLEM_VERDICT_H

#include "reference.h"

typedef struct verdict {
    double error;    /* relative L2, beyond the rounding of y; NaN if there is none to give */
    char fault[320]; /* empty if the output is right */
} verdict;

static inline bool verdict_passed(const verdict *self) { return !self->fault[0]; }

/* For a run that gave no output. */
verdict verdict_of_error(const pm_error *error);

/* `output` is what became of all of y's bytes, guard bands included. */
verdict verdict_of_bytes(const array *y, const reference *expected, const unsigned char *output,
                         double tolerance);
verdict verdict_of_buffer(const array *y, const reference *expected, const pm_buffer *output,
                          double tolerance);

#endif
