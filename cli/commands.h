/* Each command gets its own name as argv[0], and returns an exit status of report.h. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

int devices_command(int argc, char **argv);
int inspect_command(int argc, char **argv);
int run_command(int argc, char **argv);
int check_command(int argc, char **argv);
int bench_command(int argc, char **argv);
int tune_command(int argc, char **argv);
int explain_command(int argc, char **argv);
int exec_command(int argc, char **argv);
int plugin_path_command(int argc, char **argv);

#endif
