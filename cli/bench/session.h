/* One run of bench, explain or tune: its device, its cases, and the time and the weights that they
 * share. */
#ifndef CLI_BENCH_SESSION_H
#define CLI_BENCH_SESSION_H

#include "base/shared.h"
#include "cases.h"
#include "peer.h"

/* A weight and its copies on one device, kept for the later cases that share them. */
typedef struct stock {
    struct stock *next;
    bench_case item;
    const pm_context *context;
    matrices host;
    resident copies[METHOD_PRODUCTS];
    size_t count;
    peer_weights peer;
} stock;

typedef struct session {
    pm_context *context;
    pm_device_info device;
    pm_file *model;           /* or NULL */
    const ggml_library *ggml; /* or NULL */
    const char *routes;       /* patterns; NULL for the planner's choice alone */
    pm_precision precision;
    uint64_t flags; /* of each product */
    size_t threads;
    json_writer writer, *json; /* the latter is NULL for text */
    double seconds, warmup;
    double opening_seconds;      /* that the device took */
    double time_limit, deadline; /* of the whole run, or infinite; the latter on the clock */
    double case_seconds;         /* the part of that for the case at hand */
    double read_bandwidth;       /* bytes per second; NaN unless the device is the CPU */
    stock *stocks;

    case_list list;
    bool groups;            /* neighbours that share their weights are taken together */
    const bench_case *item; /* the first of the `taken` cases at hand */
    size_t done, taken, failures;
    pm_error error;
} session;

/* Opens the model and the device, and leaves `list` to the caller. It returns an exit status. Close
 * it even after a failure. */
int session_open(session *self, const char *command, const shared_options *shared,
                 case_options *cases);
void session_close(session *self);
bool is_real_gpu(const session *self);

/* A `warmup` of 0 takes the usual one. The `limit` counts from now, and 0 is none. */
void session_set_times(session *self, double seconds, double warmup, double limit);
/* For the samples of each of a case's `rows`. */
double session_row_seconds(const session *self, size_t rows);
double session_warmup(const session *self);

/* Moves on to the next case, and gives it its part of the time. It returns false at the end, or
 * with a warning if the time has run out. */
bool session_next(session *self);
/* Takes the outcome of the case at hand. A failure, with its message in `error`, is reported and
 * counted. */
bool session_passed(session *self, pm_status status);

/* The stock for this case, which may still be empty, or NULL if memory has run out. */
stock *session_stock(session *self, const pm_context *context, const bench_case *item);
/* Releases the stocks that none of the next `count` cases wants. */
void session_drop_stocks(session *self, size_t count);

/* Starts a report with how it ran. Text stays on that line. */
void session_begin_report(session *self);
/* Ends it, and returns the exit status. */
int session_end_report(session *self);

#endif
