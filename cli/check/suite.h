/* The built-in cases. */
#ifndef CLI_CHECK_SUITE_H
#define CLI_CHECK_SUITE_H

#include "problem/problem.h"

typedef enum depth { DEPTH_QUICK, DEPTH_DEFAULT, DEPTH_FULL } depth;
extern const char *const DEPTH_NAMES[];

/* What a case is there to cover, which decides how many routes and formats it gets. */
typedef enum case_kind {
    KIND_EVERY_ROUTE,
    KIND_EVERY_FAMILY,
    KIND_FORMATS,
    KIND_FORM,
    KIND_HARD
} case_kind;

/* What else is in the recording. */
typedef enum company {
    ALONE,
    AFTER_NAN,     /* a larger product whose x is all NaN, which leaves NaN in the scratch memory */
    BETWEEN_SMALL, /* one token before and after, each added after a submission */
    WITH_SIBLINGS  /* two more weights on the same x, in one call */
} company;

/* A context of its own, with lowered limits or masked features. */
typedef struct restriction {
    const char *limits, *disable;
} restriction;

enum { UNRESTRICTED, PHONE, HUGE_GRID, TINY, NARROW, PLAIN, RESTRICTION_COUNT };
extern const restriction RESTRICTIONS[RESTRICTION_COUNT];

typedef struct check_case {
    const char *name;
    case_kind kind;
    const char *formats; /* --quick takes the first */
    const char *tokens;
    problem task; /* without format, n and seed; k is rounded up to suit the format */
    company others;
    size_t restricted; /* an index into RESTRICTIONS */
    depth least_depth;
    bool odd_groups;    /* k becomes an odd multiple of the format's step */
    bool fixed_formats; /* it makes no sense with others */
    bool heavy;         /* --quick leaves its route to the planner */
    bool repeated;      /* it runs many times, and must give the same bits */
} check_case;

extern const check_case SUITE[];
extern const size_t SUITE_COUNT;

#endif
