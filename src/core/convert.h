/* Arrays of the three float types, at any alignment. */
#ifndef PM_CORE_CONVERT_H
#define PM_CORE_CONVERT_H

#include "packmul.h"

/* `field` and `member` together name the caller's value in the message. */
pm_status pm_dtype_check(pm_dtype type, const char *field, const char *member, pm_error *error);

void pm_convert_floats(pm_dtype from, const void *source, pm_dtype to, void *target, size_t count);

#endif
