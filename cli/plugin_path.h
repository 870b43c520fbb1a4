/* Where the llama.cpp plug-in that came with this command is. */
#ifndef CLI_PLUGIN_PATH_H
#define CLI_PLUGIN_PATH_H

#include <limits.h>

/* Gives an absolute path, and returns a status of report.h. */
int plugin_path_find(char path[PATH_MAX]);

#endif
