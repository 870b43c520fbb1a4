#include "options.h"

#include "output.h"
#include "report.h"
#include "text.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { PAGE_WIDTH = 80, HELP_COLUMN = 22 };

/* The cursor is at column `indent`. */
static void print_wrapped(const char *text, int indent) {
    int column = indent;
    while (*text) {
        int length = (int)strcspn(text, " \n");
        if (column > indent && column + 1 + length > PAGE_WIDTH)
            column = printf("\n%*s", indent, "") - 1;
        column += printf("%s%.*s", column > indent ? " " : "", length, text);
        text += length;
        if (*text == '\n') column = printf("\n%*s", indent, "") - 1;
        if (*text) text++;
    }
    putchar('\n');
}

/* Writes "a|b|c". */
static void help_join_choices(const char *const *choices, char *text, size_t size) {
    for (text[0] = '\0'; *choices; choices++) append_item(text, size, "|", *choices);
}

static void print_option(const option_spec *option) {
    char choices[128] = "";
    if (option->choices) help_join_choices(option->choices, choices, sizeof choices);
    const char *value = option->value ? option->value : choices;
    int column = printf("  %s%s%s", option->name, *value ? " " : "", value);
    if (column + 2 > HELP_COLUMN) {
        putchar('\n');
        column = 0;
    }
    printf("%*s", HELP_COLUMN - column, "");
    print_wrapped(option->help, HELP_COLUMN);
}

/* `options` are the command's own and the shared ones. */
static void help_print(const command_spec *command, const option_spec *options, size_t count) {
    print_wrapped(command->usage, printf("Usage: packmul %s ", command->name));
    putchar('\n');
    print_wrapped(command->description, 0);
    puts("\nOptions:");
    for (size_t i = 0; i < count; i++) print_option(&options[i]);
    print_option(&(option_spec){.name = "-h, --help", .help = "Show this help."});
    puts("\nExamples:");
    for (const char *line = command->examples; *line;) {
        int length = (int)strcspn(line, "\n");
        printf("%s%.*s\n", length ? "  " : "", length, line);
        line += length + (line[length] == '\n');
    }
}

enum { MOST_THREADS = 1024 };

const char *const PRECISION_NAMES[] = {"f32", "f16", "int8", NULL};

/* Appends the entries that `mask` selects, and returns how many. */
static size_t shared_option_specs(shared_options *shared, unsigned mask, option_spec *specs) {
    /* In the order of the mask's bits. */
    const option_spec all[SHARED_OPTION_COUNT] = {
        {"--device", "DEVICE",
         "auto, cpu, cuda[:N], vulkan[:N] or metal. The default is $PACKMUL_DEVICE, or else auto: "
         "the best real GPU, or else the CPU.",
         .text = &shared->device},
        {"--precision", NULL,
         "What a product may round: nothing, its operands to f16, or also x to 8 bits per block.",
         .choice = &shared->precision_choice, .choices = PRECISION_NAMES,
         .given = &shared->precision_given},
        {"--disable", "LIST",
         "Device features to leave unused, as in matrix,integer_dot. 'packmul devices' lists them.",
         .text = &shared->disable},
        {"--limits", "LIST", "Device limits to lower, as in allocation=134217728,workgroups=65535.",
         .text = &shared->limits},
        {"--threads", "N", "Threads for packing and for CPU products. The default is one per core.",
         .count = &shared->threads, .least = 1, .most = MOST_THREADS},
        {"--verbose", NULL, "Print the library's decisions on stderr.", .flag = &shared->verbose},
        {"--json", NULL, "Report as one JSON object on stdout.", .flag = &shared->json},
        {"--batch-invariant", NULL,
         "Give each token the same bits whatever n, its position and the tuning are.",
         .flag = &shared->batch_invariant},
        {"--untuned", NULL, "Ignore the plans that 'packmul tune' saved.",
         .flag = &shared->untuned},
    };
    size_t count = 0;
    for (unsigned i = 0; i < SHARED_OPTION_COUNT; i++)
        if (mask >> i & 1) specs[count++] = all[i];
    return count;
}

enum { MOST_OPTIONS = 64 };

typedef struct parser {
    const char *command;
    option_spec options[MOST_OPTIONS];
    bool seen[MOST_OPTIONS];
    size_t count;
    char **next, **end;
} parser;

static bool is_positional(const option_spec *option) { return option->name[0] != '-'; }

static int store_count(const char *command, const option_spec *option, const char *value) {
    errno = 0;
    uint64_t count = strtoull(value, NULL, 10), most = option->most ? option->most : UINT64_MAX;
    if (value[strspn(value, "0123456789")] || errno || count < option->least || count > most)
        return FAIL_USAGE(command,
                          "%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not '%s'",
                          option->name, option->least, most, value);
    *option->count = count;
    return STATUS_OK;
}

static int store_number(const char *command, const option_spec *option, const char *value) {
    char *end;
    double number = strtod(value, &end);
    if (*end || !isfinite(number) || number <= 0)
        return FAIL_USAGE(command, "%s takes a number above 0, not '%s'", option->name, value);
    *option->number = number;
    return STATUS_OK;
}

static int store_choice(const char *command, const option_spec *option, const char *value) {
    for (int i = 0; option->choices[i]; i++) {
        if (strcasecmp(option->choices[i], value) != 0) continue;
        *option->choice = i;
        return STATUS_OK;
    }
    char choices[256];
    help_join_choices(option->choices, choices, sizeof choices);
    return FAIL_USAGE(command, "%s takes %s, not '%s'", option->name, choices, value);
}

static int store(parser *state, size_t index, const char *value) {
    const option_spec *option = &state->options[index];
    state->seen[index] = true;
    if (option->given) *option->given = true;
    if (option->flag) {
        if (value) return FAIL_USAGE(state->command, "%s takes no value", option->name);
        *option->flag = true;
        return STATUS_OK;
    }
    if (value && option->text) {
        *option->text = value;
        return STATUS_OK;
    }
    if (!value || !*value) return FAIL_USAGE(state->command, "%s needs a value", option->name);
    if (option->count) return store_count(state->command, option, value);
    if (option->number) return store_number(state->command, option, value);
    return store_choice(state->command, option, value);
}

/* The index of the option that `word` names, or the count. *value is what is attached to the name,
 * as in "--tensor=NAME" and "-m4096", or NULL. */
static size_t find_option(const parser *state, const char *word, const char **value) {
    for (size_t i = 0; i < state->count; i++) {
        const option_spec *option = &state->options[i];
        size_t length = strlen(option->name);
        if (is_positional(option) || strncmp(word, option->name, length) != 0) continue;
        const char *rest = word + length;
        bool attached_number = length == 2 && *rest >= '0' && *rest <= '9';
        if (*rest && *rest != '=' && !attached_number) continue;
        *value = *rest ? rest + (*rest == '=') : NULL;
        return i;
    }
    return state->count;
}

static int refuse_option(const parser *state, const char *word) {
    char name[128];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    suggestion search = {.typed = name};
    suggestion_offer(&search, "--help");
    for (size_t i = 0; i < state->count; i++)
        if (!is_positional(&state->options[i])) suggestion_offer(&search, state->options[i].name);
    if (!search.nearest) return FAIL_USAGE(state->command, "unknown option '%s'", name);
    return FAIL_USAGE(state->command, "unknown option '%s'; did you mean '%s'?", name,
                      search.nearest);
}

/* In "--output --json" the value was forgotten; it is no wish for a file of that name. */
static const char *take_value(parser *state) {
    const char *unused;
    bool is_value =
        state->next < state->end && find_option(state, *state->next, &unused) == state->count;
    return is_value ? *state->next++ : NULL;
}

static int take_option(parser *state, const char *word) {
    const char *value = NULL;
    size_t index = find_option(state, word, &value);
    if (index == state->count) return refuse_option(state, word);
    const option_spec *option = &state->options[index];
    if (!value && !option->flag) value = take_value(state);
    if (option->second_text) {
        *option->second_text = take_value(state);
        if (!*option->second_text)
            return FAIL_USAGE(state->command, "%s needs two values", option->name);
    }
    return store(state, index, value);
}

static int take_positional(parser *state, const char *word) {
    for (size_t i = 0; i < state->count; i++)
        if (is_positional(&state->options[i]) && !state->seen[i]) return store(state, i, word);
    return FAIL_USAGE(state->command, "unexpected argument '%s'", word);
}

static int take_all(parser *state) {
    bool options_ended = false;
    while (state->next < state->end) {
        const char *word = *state->next++;
        if (options_ended || word[0] != '-' || !word[1])
            TRY(take_positional(state, word));
        else if (strcmp(word, "--") == 0)
            options_ended = true;
        else
            TRY(take_option(state, word));
    }
    for (size_t i = 0; i < state->count; i++) {
        if (state->options[i].required && !state->seen[i])
            return FAIL_USAGE(state->command, "%s is required", state->options[i].name);
    }
    return STATUS_OK;
}

static int check_files(const parser *state) {
    file_argument files[MOST_OPTIONS];
    size_t count = 0;
    for (const option_spec *each = state->options; each < state->options + state->count; each++)
        if ((each->reads || each->writes) && *each->text)
            files[count++] = (file_argument){each->name, *each->text, each->writes};
    return output_check_overwrites(files, count);
}

static bool asks_for_help(int argc, char **argv) {
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) return true;
    return false;
}

bool options_parse(const command_spec *command, int argc, char **argv, int *status) {
    parser state = {.command = command->name, .next = argv + 1, .end = argv + argc};
    if (command->option_count > MOST_OPTIONS - SHARED_OPTION_COUNT) {
        *status = FAIL("the option table of '%s' is too long", command->name);
        return false;
    }
    for (; state.count < command->option_count; state.count++)
        state.options[state.count] = command->options[state.count];
    state.count +=
        shared_option_specs(command->shared, command->shared_mask, state.options + state.count);
    if (asks_for_help(argc, argv)) {
        help_print(command, state.options, state.count);
        *status = STATUS_OK;
        return false;
    }
    *status = take_all(&state);
    if (*status == STATUS_OK) *status = check_files(&state);
    return *status == STATUS_OK;
}
