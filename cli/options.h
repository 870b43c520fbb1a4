/* Parses a command line from a table, and prints the help that the table implies. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Set exactly one of the five targets. It keeps its value unless the option is given; the last of
 * several uses wins. */
typedef struct option_spec {
    const char *name;  /* "--tensor", "-m", or "MODEL" for an argument given by position */
    const char *value; /* what the help calls its value: "NAME" */
    const char *help;
    bool *flag;
    const char **text;
    const char **second_text;   /* with `text`, for an option that takes two values */
    uint64_t *count;            /* from `least` to `most`; a `most` of 0 is no limit */
    double *number;             /* finite and above 0 */
    int *choice;                /* an index into `choices` */
    const char *const *choices; /* ends with NULL */
    uint64_t least, most;
    bool *given; /* may be NULL */
    bool required;
    /* An option whose `text` is a path sets one of these, so that no output replaces an input. */
    bool reads;
    const char *writes; /* how the files that it writes begin */
} option_spec;

typedef struct shared_options shared_options;

typedef struct command_spec {
    const char *name;
    const char *usage;       /* what follows "packmul NAME" */
    const char *description; /* wrapped for printing; a newline starts a new line */
    const char *examples;    /* printed as it is, indented */
    const option_spec *options;
    size_t option_count;
    shared_options *shared; /* see shared.h */
    unsigned shared_mask;
} command_spec;

/* argv[0] is the command's name. False means: return *status now, as the help or an error has
 * been printed. */
bool options_parse(const command_spec *command, int argc, char **argv, int *status);

#endif
