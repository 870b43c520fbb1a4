/* Lists with commas between, as options take them. */
#ifndef CLI_BASE_LISTS_H
#define CLI_BASE_LISTS_H

#include "packmul.h"

typedef struct list_item {
    char text[256];
} list_item;

/* Takes the next item off *list, skipping empty ones. False at the end, or if *list is NULL. */
bool list_next(const char **list, list_item *item);
/* Whether any of the shell patterns matches, in any case. NULL matches everything. */
bool list_matches(const char *patterns, const char *name);

/* Whether the list names this format, in any spelling. NULL names them all. */
bool formats_hold(const char *formats, const char *format);

/* Reads a whole number from 0 to 2^31 - 1. */
bool parse_size(const char *text, uint64_t *size);

typedef struct size_list {
    uint64_t sizes[1024];
    size_t count;
} size_list;

/* Reads a list such as "1,8..12,512". Returns an exit status, having reported a bad one. */
int parse_tokens(const char *command, const char *text, size_list *list);

/* For an index below pm_route_count(), which cannot fail. */
pm_route_info route_at(const pm_context *context, size_t index);

/* These return an exit status, having reported a pattern that matches no route or an unknown
 * format. The list may be NULL. */
int require_routes(const char *command, const pm_context *context, const char *patterns);
int require_formats(const char *command, const char *formats);

#endif
