/* The subcommands. Each gets the arguments after its name, and returns the exit status. */
#ifndef TOOLS_CLI_COMMANDS_H
#define TOOLS_CLI_COMMANDS_H

#include "report.h"

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

/* argv[0] is the subcommand's name. */
int command_run(int argc, char **argv);
int command_bench(int argc, char **argv);
int command_selftest(int argc, char **argv);

void print_version(void);

/* Prints the device's description, unless that was the last one printed. It changes when a program
 * fails its trial on matrix units. */
void print_device(const lr_context_info *info);

/* Prints the complaint, and returns the status. */
int give_up(int status);

/* Answers what getopt_long, called with a leading colon, returned for help or for a bad flag. */
int other_flag(int flag, char **argv);

/* For a command that takes nothing: -1 if it was given nothing, or else the exit status. */
int refuse_arguments(int argc, char **argv);

#endif
