/* Errors that travel as pm_error, since worker threads must not print, and seeded randomness. */
#ifndef CLI_PROBLEM_BASICS_H
#define CLI_PROBLEM_BASICS_H

#include "report.h"

/* Returns from the caller unless `call` gives PM_OK. */
#define PASS_ON(call)                                                                              \
    do {                                                                                           \
        pm_status passed_status = (call);                                                          \
        if (passed_status != PM_OK) return passed_status;                                          \
    } while (0)

void error_print(pm_error *error, pm_status status, const char *format, ...) PRINTF_LIKE(3, 4);

/* Macros, so that analysers see the status returned. */
#define REFUSE(error, status, ...) (error_print(error, status, __VA_ARGS__), (status))
#define OUT_OF_MEMORY(error) REFUSE(error, PM_ERROR_HOST_MEMORY, "out of memory for the test data")

static inline uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t divide_up(uint64_t a, uint64_t b) { return a / b + (a % b != 0); }

/* A stream of its own for each `part` of the data that `seed` stands for. */
uint64_t random_stream(uint64_t seed, uint64_t part);
uint64_t random_next(uint64_t *stream);
/* Bell-shaped, with mean 0 and variance 1. */
float random_normal(uint64_t *stream);

#endif
