/* Verifies two sides on one case, and times them in pairs beside a control. */
#ifndef CLI_BENCH_PAIRING_H
#define CLI_BENCH_PAIRING_H

#include "ratio.h"
#include "side.h"

typedef struct pairing_result {
    const char *routes[2];
    double seconds[2];
    ratio speedup; /* A's time over B's */
    ratio control; /* A's time over that of a second recording of A */
    size_t pairs;
} pairing_result;

/* For three runners that take `round` seconds for one product each: the products in a sample and
 * the rounds that fit `seconds`, and who has a turn. */
uint64_t pairing_products(double seconds, double round);
size_t pairing_rounds(double seconds, double round);
size_t pairing_turn(size_t round, size_t turn);

/* `stocks` has one for each side; with one device, the second stays empty. */
pm_status pairing_run(const side sides[2], const bench_case *item, stock stocks[2],
                      pairing_result *result, pm_error *error);

#endif
