/* A mock GPU over the CPU's reference route. Its clock reads what each route is told to take, which
 * is not what the cost model expects, and a route can be told to miscompute. */
#ifndef PM_TESTS_PLAN_MOCK_H
#define PM_TESTS_PLAN_MOCK_H

#include "runtime/context.h"
#include "support/fixture.h"

enum { PLAIN, VECTOR, WIDE_VECTOR, MATRIX, MOCK_ROUTES };

/* In microseconds: fixed + each * n. */
typedef struct mock_cost {
    double fixed, each;
} mock_cost;

typedef struct mock_route {
    mock_cost estimate, actual;
    uint64_t most_n; /* it declines more; 0: no limit */
    bool wrong;
    uint64_t most_right_m; /* a wrong route is still right up to this many rows */
    size_t runs;           /* of its jobs */
} mock_route;

typedef struct mock_state {
    mock_route routes[MOCK_ROUTES];
    double noise; /* each reading of the clock is up to this fraction too long */
    const char *name, *driver, *features;
    uint64_t kernels;
    char cache[64], file[128]; /* a fresh folder, and the file of plans in it */
    char warnings[8192];       /* since the context opened */
} mock_state;

extern mock_state mock;

int mock_setup(void **state);
int mock_teardown(void **state);
#define ON_MOCK(test)                                                                              \
    { #test, test, mock_setup, mock_teardown, "cpu" }

/* Opens it anew, as `mock` now describes it. */
fixture *mock_open(void **state);

enum { MOCK_M = 20, MOCK_K = 32 };

/* Of a q8_0 weight of MOCK_M rows and MOCK_K columns. */
pm_product mock_product(fixture *f, uint64_t n);
pm_tune_shape mock_shape(const uint64_t *tokens, size_t count);
/* With time to spare, so that the host's speed plays no part. `options` may be NULL. */
pm_status mock_tune(fixture *f, pm_tune_shape shape, const pm_tune_options *options);
pm_route_choice mock_choice(fixture *f, uint64_t n, uint64_t flags);

/* The file's text, which the fixture owns. */
char *read_text(fixture *f, const char *path);
void write_text(const char *path, const char *text);

#endif
