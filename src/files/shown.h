/* Names and paths as messages show them. */
#ifndef PM_FILES_SHOWN_H
#define PM_FILES_SHOWN_H

#include <stddef.h>

/* Short enough for three to fit in a pm_error beside the cause. It is returned by value, so that it
 * can be an argument of PM_FAIL: pm_show(path).text. */
typedef struct pm_shown {
    char text[240];
} pm_shown;

/* Valid UTF-8 that cannot steer a terminal: other bytes become \xNN. A long text loses its start.
 */
pm_shown pm_show(const char *text);
pm_shown pm_show_bytes(const void *bytes, size_t size);

#endif
