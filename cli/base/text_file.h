/* Reads a whole file of text, as any system's editors and spreadsheets save it. */
#ifndef CLI_BASE_TEXT_FILE_H
#define CLI_BASE_TEXT_FILE_H

/* *text is malloc'd, has no byte order mark, and its lines end in '\n' alone. "-" is standard
 * input. `kind` is for messages: "a table of cases". Returns an exit status, having reported any
 * failure. */
int text_file_read(const char *path, const char *kind, char **text);

#endif
