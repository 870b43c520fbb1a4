#ifndef CLI_BENCH_BANDWIDTH_H
#define CLI_BENCH_BANDWIDTH_H

#include <stddef.h>

/* The bytes per second at which the workers read host memory that no cache holds: the limit for
 * one token on the CPU. NaN if there is no memory to measure it with. */
double measure_read_bandwidth(void);

#endif
