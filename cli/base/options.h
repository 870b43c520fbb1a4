/* Parses a command line from a table, and prints the help that the table implies. */
#ifndef CLI_BASE_OPTIONS_H
#define CLI_BASE_OPTIONS_H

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

/* The options that several commands have. */
enum {
    SHARED_DEVICE = 1 << 0,
    SHARED_PRECISION = 1 << 1,
    SHARED_DISABLE = 1 << 2,
    SHARED_LIMITS = 1 << 3,
    SHARED_THREADS = 1 << 4,
    SHARED_VERBOSE = 1 << 5,
    SHARED_JSON = 1 << 6,
    SHARED_BATCH_INVARIANT = 1 << 7,
    SHARED_UNTUNED = 1 << 8,
    SHARED_PLANNING = SHARED_BATCH_INVARIANT | SHARED_UNTUNED,
    SHARED_OPTION_COUNT = 9,
    SHARED_ALL = (1 << SHARED_OPTION_COUNT) - 1
};

#define MODEL_HELP                                                                                 \
    "A GGUF file or any shard of one, a safetensors file or index, or a folder such as MLX's."

/* Start it as {0}. It must outlive the context, whose log callback reads it. */
typedef struct shared_options {
    const char *device, *disable, *limits;
    uint64_t threads;
    int precision_choice; /* read it through shared_precision() */
    bool precision_given, verbose, json, batch_invariant, untuned;
} shared_options;

/* In the order of pm_precision, from PM_PRECISION_F32. It ends with NULL. */
extern const char *const PRECISION_NAMES[];

typedef struct command_spec {
    const char *name;
    const char *usage;       /* what follows "packmul NAME" */
    const char *description; /* wrapped for printing; a newline starts a new line */
    const char *examples;    /* printed as it is, indented */
    const option_spec *options;
    size_t option_count;
    shared_options *shared;
    unsigned shared_mask;
} command_spec;

/* argv[0] is the command's name. False means: return *status now, as the help or an error has
 * been printed. */
bool options_parse(const command_spec *command, int argc, char **argv, int *status);

#endif
