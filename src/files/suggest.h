/* The tensors that a mistyped name may have meant. */
#ifndef PM_FILES_SUGGEST_H
#define PM_FILES_SUGGEST_H

#include "files/model.h"

/* Writes the closest names, escaped: "'a', 'b', 'c'". It takes time in proportion to the header. */
void pm_suggest_names(const pm_file *file, const char *typed, char *text, size_t size);

#endif
