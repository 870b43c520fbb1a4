/* Keeps count of the checks, and reports them. Any thread may add to it. */
#ifndef CLI_CHECK_LEDGER_H
#define CLI_CHECK_LEDGER_H

#include "base/shared.h"
#include "plan.h"
#include "problem/verdict.h"

#include <pthread.h>

/* The checks of one route, format or case. */
typedef struct account {
    char name[64];
    pm_route_info route; /* for a route */
    uint64_t checks, failures;
    double largest_error;
    const trial *first_chance; /* for a route: the earliest trial that it applies to */
} account;

typedef struct accounts {
    account *items;
    size_t count;
} accounts;

typedef struct failure failure;

/* Start it with the first three fields. It points into the trials and their contexts. */
typedef struct ledger {
    pthread_mutex_t lock;
    const shared_options *options;
    const char *model; /* its path, or NULL */
    accounts routes, formats, cases;
    failure *failures; /* by trial and route, whatever order they were found in */
    uint64_t checks, failed;
    double busy, preparing; /* seconds, summed over the threads */
} ledger;

/* Opens the route's account, so that it is reported even if nothing reaches it. `chance` is a trial
 * that it applies to, or NULL. */
void ledger_expect_route(ledger *self, const pm_route_info *route, const trial *chance);
void ledger_expect_trial(ledger *self, const trial *item);
/* Reports a failure at once. `route` is NULL if the trial failed before it had one. */
void ledger_add(ledger *self, const trial *item, const pm_route_info *route, const verdict *found);
/* Shows that `done` trials of `total` are done, and books the seconds that a thread has worked. */
void ledger_show_progress(ledger *self, size_t done, size_t total, double busy, double preparing);

void ledger_print(const ledger *self, const pm_device_info *device, depth level, double seconds);
void ledger_release(ledger *self);

#endif
