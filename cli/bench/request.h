/* The options that name products, which bench, tune and explain share. */
#ifndef CLI_BENCH_REQUEST_H
#define CLI_BENCH_REQUEST_H

#include "cases.h"
#include "options.h"

enum { CASE_OPTION_COUNT = 11 };

#define BENCH_TOKENS_HELP                                                                          \
    "Tokens, as in 1,8..12,512 (default: 1,16,512, or 1,512 for MODEL). With --cases, a filter."

/* Start it as {0}, and release `file`. */
typedef struct case_options {
    case_request request;
    const char *model, *cases, *tokens;
    pm_file *file; /* the model, once it is open */
} case_options;

/* Fills the first CASE_OPTION_COUNT entries. */
void case_option_specs(case_options *self, const char *tokens_help, option_spec *specs);
/* Whether they name anything, and do not just filter. */
bool case_options_given(const case_options *self);

/* Both return an exit status. The first checks the options and opens the model. The second takes
 * the built-in cases, `large` or small, if none are given. */
int case_options_open(case_options *self, const char *command);
int case_options_list(const case_options *self, bool large, case_list *list);

#endif
