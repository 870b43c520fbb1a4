/* A command's --help. */
#ifndef CLI_HELP_H
#define CLI_HELP_H

#include "options.h"

/* `options` are the command's own and the shared ones. */
void help_print(const command_spec *command, const option_spec *options, size_t count);
/* Writes "a|b|c". */
void help_join_choices(const char *const *choices, char *text, size_t size);

#endif
