/* A run as one self-contained page, or its plots as one picture. Each returns an exit status. */
#ifndef CLI_BENCH_PAGE_H
#define CLI_BENCH_PAGE_H

#include "results.h"

/* So that a wrong path shows before the run, and not after it. It changes no file. */
int page_check_path(const char *path);
int page_write_html(const results *run, const char *path);
int page_write_svg(const results *run, const char *path);

#endif
