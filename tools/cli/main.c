#include "commands.h"
#include "shape.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

static const char HELP[] =
    "usage: linrec COMMAND\n"
    "\n"
    "  devices\n"
    "      Lists each backend and device, or why it is unavailable.\n"
    "  run CASE.safetensors -o OUT [--dtype f32|f16|bf16]\n"
    "      Runs a case file and writes its results. Checks them if the file has answers.\n"
    "  bench [--case NAME]... [--pass forward|train] [--json] [--check] [--scaling | --sweep]\n"
    "        [--threads N] [WORD...]\n"
    "      Times the standard cases against their floors. --check also compares with the\n"
    "      reference, --scaling with ten times the tokens, and --sweep with other shapes.\n"
    "      Words after --case change it; without one they are an op and its sizes:\n"
    "      linrec bench gated_delta bf16 time=512 key_heads=2 heads=4 key_dim=64 value_dim=64\n"
    "  selftest\n"
    "      Checks every op against the reference.\n"
    "\n"
    "LINREC_BACKEND chooses the device: auto, cuda[:N], opencl[:N], cpu or reference.\n"
    "\n"
    "Words for bench:\n" SHAPE_HELP;

int give_up(int status) {
    fflush(stdout);
    fprintf(stderr, "linrec: %s\n", complaint());
    if (status == EXIT_USAGE)
        fprintf(stderr, "Try \"linrec --help\".\n");
    return status;
}

int other_flag(int flag, char **argv) {
    if (flag == 'h') {
        fputs(HELP, stdout);
        return 0;
    }
    if (flag == ':')
        set_complaint("%s needs a value", argv[optind - 1]);
    else if (optopt && strncmp(argv[optind - 1], "--", 2) != 0)
        set_complaint("%s has no flag -%c", argv[0], optopt);
    else
        set_complaint("%s has no flag %s", argv[0], argv[optind - 1]);
    return give_up(EXIT_USAGE);
}

int refuse_arguments(int argc, char **argv) {
    static const struct option flags[] = {{"help", no_argument, NULL, 'h'}, {0}};
    const int flag = getopt_long(argc, argv, ":h", flags, NULL);
    if (flag != -1)
        return other_flag(flag, argv);
    if (optind == argc)
        return -1;
    set_complaint("%s takes no arguments, but got \"%s\"", argv[0], argv[optind]);
    return give_up(EXIT_USAGE);
}

void print_version(void) {
    const int version = lr_version();
    printf("linrec %d.%d.%d\n", version / 10000, version / 100 % 100, version % 100);
}

void print_device(const lr_context_info *info) {
    static lr_device_info last;
    if (!strcmp(last.description, info->description))
        return;
    snprintf(last.description, sizeof last.description, "%s", info->description);
    printf("%s: %s\n", info->selector, info->description);
}

static int command_devices(int argc, char **argv) {
    const int refused = refuse_arguments(argc, argv);
    if (refused >= 0)
        return refused;
    lr_context *context;
    lr_context_info chosen = {.size = sizeof chosen, .selector = ""};
    const bool created = ok(lr_context_create(NULL, &context));
    if (created)
        lr_context_describe(context, &chosen);
    lr_device_info info = {.size = sizeof info};
    for (int i = 0; lr_device_describe(i, &info) == LR_OK; i++)
        printf("%-10s %s%s%s\n", info.selector,
               info.available ? "" : "unavailable: ", info.description,
               strcmp(info.selector, chosen.selector) ? "" : " (chosen)");
    lr_context_destroy(context);
    return created ? 0 : give_up(EXIT_FAILED);
}

static int dispatch(int argc, char **argv) {
    static const struct {
        const char *name;
        int (*run)(int, char **);
    } commands[] = {{"devices", command_devices},
                    {"run", command_run},
                    {"bench", command_bench},
                    {"selftest", command_selftest}};
    if (argc < 2) {
        set_complaint("name a command: devices, run, bench or selftest");
        return give_up(EXIT_USAGE);
    }
    for (int i = 0; i < COUNT_OF(commands); i++)
        if (is_word(argv[1], commands[i].name))
            return commands[i].run(argc - 1, argv + 1);
    if (is_word(argv[1], "--help") || is_word(argv[1], "-h") || is_word(argv[1], "help"))
        return other_flag('h', argv);
    if (is_word(argv[1], "--version")) {
        print_version();
        return 0;
    }
    set_complaint("there is no command \"%s\"; there are devices, run, bench and selftest",
                  argv[1]);
    return give_up(EXIT_USAGE);
}

int main(int argc, char **argv) {
    const int status = dispatch(argc, argv);
    if (status || (!fflush(stdout) && !ferror(stdout)))
        return status;
    set_complaint("cannot write to standard output");
    return give_up(EXIT_FAILED);
}
