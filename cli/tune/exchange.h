/* Plans to and from files. Both return an exit status, having reported any failure. */
#ifndef CLI_TUNE_EXCHANGE_H
#define CLI_TUNE_EXCHANGE_H

#include "output.h"
#include "packmul.h"

int plans_import(pm_context *context, const char *path, bool any_device, size_t *count);
/* Writes and commits an open output. */
int plans_export(const pm_context *context, output_file *output);

#endif
