/* Plots with two logarithmic axes, as SVG. Colours are Okabe and Ito's, which stay apart under
 * every common colour blindness; each series also has a mark or a dash of its own. */
#ifndef CLI_BENCH_PLOT_H
#define CLI_BENCH_PLOT_H

#include <stdbool.h>
#include <stdio.h>

enum { PLOT_WIDTH = 560, PLOT_HEIGHT = 380 };

typedef enum series { SERIES_OURS, SERIES_PEER, SERIES_FLOOR } series;

/* Start it as {0}. */
typedef struct axis {
    double least, most;
} axis;

typedef struct plot {
    FILE *stream;
    axis x, y;
    bool x_counts; /* its ticks are powers of two */
    int legend_at;
    bool in_line;
} plot;

/* Escaped for HTML and XML, with U+FFFD for what is invalid or hidden. */
void write_markup(FILE *stream, const char *text);

/* It passes over values that are not above 0. */
void axis_include(axis *self, double value);
/* Opens a group at `top`, and draws the title and both axes, which must have included a value. */
void plot_begin(plot *self, int top, const char *title, const char *x_name, const char *y_name);
void plot_legend(plot *self, series kind, const char *name);
/* Starts a line or goes on with it. Like a mark, it passes over a `y` that is not above 0. */
void plot_line_to(plot *self, double x, double y);
void plot_end_line(plot *self, series kind);
/* `tip` shows when the pointer rests on it. */
void plot_mark(const plot *self, series kind, double x, double y, const char *tip);
void plot_end(const plot *self);

#endif
