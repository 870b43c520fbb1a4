/* A run's plots, each as a group for an SVG element. */
#ifndef CLI_BENCH_CHARTS_H
#define CLI_BENCH_CHARTS_H

#include "plot.h"
#include "results.h"

/* Whether a plot of time against n starts with this row: it is its shape's first, and the shape has
 * several n, or no shape has. */
bool chart_starts_at(const results *run, const result_row *row);
void chart_times(FILE *stream, const results *run, const result_row *first, int top);
/* For a run with at least one time. */
void chart_roofline(FILE *stream, const results *run);

#endif
