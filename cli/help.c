#include "help.h"

#include <stdio.h>
#include <string.h>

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

void help_join_choices(const char *const *choices, char *text, size_t size) {
    size_t used = 0;
    text[0] = '\0';
    for (size_t i = 0; choices[i] && used < size; i++)
        used += (size_t)snprintf(text + used, size - used, "%s%s", i ? "|" : "", choices[i]);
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

void help_print(const command_spec *command, const option_spec *options, size_t count) {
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
