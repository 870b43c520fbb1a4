#include "plot.h"

#include "base/text.h"

#include <math.h>

enum { LEFT = 76, RIGHT = PLOT_WIDTH - 20, TOP = 60, BOTTOM = PLOT_HEIGHT - 48 };

static const char *const COLOURS[] = {"#0072b2", "#d55e00", "#666666"};

void write_markup(FILE *stream, const char *text) {
    while (*text) {
        uint32_t code;
        size_t length = utf8_decode(text, &code);
        if (!length || is_hidden_character(code) || code == 0xfffe || code == 0xffff)
            fputs("&#xfffd;", stream);
        else if (code == '<' || code == '>' || code == '&' || code == '"' || code == '\'')
            fprintf(stream, "&#%u;", (unsigned)code);
        else
            fwrite(text, 1, length, stream);
        text += length ? length : 1;
    }
}

void axis_include(axis *self, double value) {
    if (!(value > 0)) return;
    self->least = self->least > 0 ? fmin(self->least, value) : value;
    self->most = fmax(self->most, value);
}

static double fraction(const axis *self, double value) {
    return log(value / self->least) / log(self->most / self->least);
}

static double x_at(const plot *self, double x) {
    return LEFT + (RIGHT - LEFT) * fraction(&self->x, x);
}

static double y_at(const plot *self, double y) {
    return BOTTOM - (BOTTOM - TOP) * fraction(&self->y, y);
}

/* Tick `index` of 1, 2, 5, 10, 20 and so on, in both directions from 1. */
static double round_number(int index) {
    static const double leading[] = {1, 2, 5};
    int decade = (int)floor(index / 3.0);
    return leading[index - 3 * decade] * pow(10, decade);
}

static double power_of_two(int index) { return ldexp(1, index); }

static void write_text(const plot *self, double x, double y, const char *attributes,
                       const char *text) {
    fprintf(self->stream, "<text x=\"%.1f\" y=\"%.1f\" %s>", x, y, attributes);
    write_markup(self->stream, text);
    fputs("</text>\n", self->stream);
}

static void draw_tick(const plot *self, bool vertical, double value) {
    char label[32];
    snprintf(label, sizeof label, "%g", value);
    if (vertical) {
        fprintf(self->stream, "<path d=\"M%d %.1fH%d\" stroke=\"#e4e4e4\"/>\n", LEFT,
                y_at(self, value), RIGHT);
        write_text(self, LEFT - 8, y_at(self, value) + 4, "text-anchor=\"end\"", label);
    } else {
        fprintf(self->stream, "<path d=\"M%.1f %dV%d\" stroke=\"#e4e4e4\"/>\n", x_at(self, value),
                TOP, BOTTOM);
        write_text(self, x_at(self, value), BOTTOM + 18, "text-anchor=\"middle\"", label);
    }
}

/* Widens the axis to ticks at both ends, and draws them. */
static void draw_axis(plot *self, bool vertical) {
    enum { MOST_TICKS = 12 };
    axis *range = vertical ? &self->y : &self->x;
    bool counts = !vertical && self->x_counts;
    double (*tick)(int) = counts ? power_of_two : round_number;
    int first = 0, last = 0;
    while (tick(first) <= range->least) first++;
    while (tick(first) > range->least) first--;
    for (last = first + 1; tick(last) < range->most;) last++;
    *range = (axis){tick(first), tick(last)};
    int step = 1;
    while (last - first > step * MOST_TICKS) step += counts ? 1 : step == 1 ? 2 : 3;
    for (int index = first; index <= last; index++)
        if (index % step == 0) draw_tick(self, vertical, tick(index));
}

void plot_begin(plot *self, int top, const char *title, const char *x_name, const char *y_name) {
    fprintf(
        self->stream,
        "<g transform=\"translate(0 %d)\" font-family=\"system-ui,sans-serif\" font-size=\"12\" "
        "fill=\"#333\">\n<rect width=\"%d\" height=\"%d\" fill=\"#fff\"/>\n",
        top, PLOT_WIDTH, PLOT_HEIGHT);
    write_text(self, LEFT, 22, "font-size=\"14\" font-weight=\"600\"", title);
    draw_axis(self, false);
    draw_axis(self, true);
    write_text(self, (LEFT + RIGHT) / 2.0, BOTTOM + 38, "text-anchor=\"middle\"", x_name);
    write_text(self, -(TOP + BOTTOM) / 2.0, 16, "text-anchor=\"middle\" transform=\"rotate(-90)\"",
               y_name);
    self->legend_at = LEFT;
}

static void end_path(const plot *self, series kind) {
    fprintf(self->stream,
            "\" fill=\"none\" stroke=\"%s\" stroke-width=\"2\" stroke-linejoin=\"round\"%s/>\n",
            COLOURS[kind], kind == SERIES_FLOOR ? " stroke-dasharray=\"6 4\"" : "");
}

static void draw_mark(const plot *self, series kind, double x, double y, const char *tip) {
    if (kind == SERIES_OURS)
        fprintf(self->stream, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3\"", x, y);
    else
        fprintf(self->stream, "<rect x=\"%.1f\" y=\"%.1f\" width=\"6\" height=\"6\"", x - 3, y - 3);
    fprintf(self->stream, " fill=\"%s\"><title>", COLOURS[kind]);
    write_markup(self->stream, tip);
    fprintf(self->stream, "</title></%s>\n", kind == SERIES_OURS ? "circle" : "rect");
}

void plot_legend(plot *self, series kind, const char *name) {
    enum { LEGEND_Y = 42, SAMPLE = 24, LETTER = 7 };
    fprintf(self->stream, "<path d=\"M%d %dh%d", self->legend_at, LEGEND_Y, SAMPLE);
    end_path(self, kind);
    if (kind != SERIES_FLOOR) draw_mark(self, kind, self->legend_at + SAMPLE / 2.0, LEGEND_Y, name);
    write_text(self, self->legend_at + SAMPLE + 6, LEGEND_Y + 4, "", name);
    self->legend_at += 2 * SAMPLE + LETTER * (int)print_escaped(NULL, name);
}

void plot_line_to(plot *self, double x, double y) {
    if (!(y > 0)) return;
    fprintf(self->stream, "%s%.1f %.1f", self->in_line ? "L" : "<path d=\"M", x_at(self, x),
            y_at(self, y));
    self->in_line = true;
}

void plot_end_line(plot *self, series kind) {
    if (self->in_line) end_path(self, kind);
    self->in_line = false;
}

void plot_mark(const plot *self, series kind, double x, double y, const char *tip) {
    if (x > 0 && y > 0) draw_mark(self, kind, x_at(self, x), y_at(self, y), tip);
}

void plot_end(const plot *self) { fputs("</g>\n", self->stream); }
