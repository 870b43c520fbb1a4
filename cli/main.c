#include "base/report.h"
#include "base/text.h"
#include "base/workers.h"
#include "commands.h"

#include <string.h>

static const struct {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} COMMANDS[] = {
    {"devices", "List the CPU and the GPUs", devices_command},
    {"inspect", "List a model's tensors and their sizes", inspect_command},
    {"run", "Multiply activations by one tensor of a model", run_command},
    {"check", "Verify every route against float64", check_command},
    {"bench", "Time products, alone or against ggml", bench_command},
    {"tune", "Find and save the fastest routes for a model", tune_command},
    {"explain", "Show how the route for a product is chosen", explain_command},
    {"exec", "Run a llama.cpp program with the plug-in", exec_command},
    {"plugin-path", "Print where the llama.cpp plug-in is", plugin_path_command},
};

static void print_help(FILE *stream) {
    fputs("Usage: packmul COMMAND [options]\n\n"
          "Quantized weights times activations: y[n][m] = x[n][k] * W[m][k]^T.\n\n"
          "Commands:\n",
          stream);
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        fprintf(stream, "  %-13s%s\n", COMMANDS[i].name, COMMANDS[i].summary);
    fputs("\nOptions:\n"
          "  -h, --help   Show this help; 'packmul COMMAND --help' shows a command's.\n"
          "  --version    Show the version.\n\n"
          "Examples:\n"
          "  packmul devices\n"
          "  packmul inspect model.gguf\n"
          "  packmul run model.gguf --tensor output.weight --input x.npy --output y.npy\n"
          "  packmul bench --type q4_K -m 4096 -n 16 -k 14336\n",
          stream);
}

static int run_named(int argc, char **argv) {
    const char *name = argv[0];
    suggestion search = {.typed = name};
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++) {
        if (strcmp(name, COMMANDS[i].name) == 0) return COMMANDS[i].run(argc, argv);
        suggestion_offer(&search, COMMANDS[i].name);
    }
    suggestion_offer(&search, "--help");
    suggestion_offer(&search, "--version");
    if (search.nearest && name[0] == '-' && search.nearest[0] != '-') search.nearest = NULL;
    if (search.nearest)
        return FAIL_USAGE(NULL, "unknown command '%s'; did you mean '%s'?", name, search.nearest);
    if (name[0] == '-') return FAIL_USAGE(NULL, "a command must come before '%s'", name);
    return FAIL_USAGE(NULL, "unknown command '%s'", name);
}

static int dispatch(int argc, char **argv) {
    if (argc < 1) {
        print_help(stderr);
        return STATUS_USAGE;
    }
    if (strcmp(argv[0], "--version") == 0) {
        printf("packmul %s\n", pm_version());
        return STATUS_OK;
    }
    if (strcmp(argv[0], "help") == 0 && argc > 1)
        return run_named(2, (char *[]){argv[1], "--help", NULL});
    if (strcmp(argv[0], "help") == 0 || strcmp(argv[0], "--help") == 0 ||
        strcmp(argv[0], "-h") == 0) {
        print_help(stdout);
        return STATUS_OK;
    }
    return run_named(argc, argv);
}

int main(int argc, char **argv) {
    /* Whole lines, so that messages of processes that share a log do not mix. */
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    affinity_restore();
    return report_finish(dispatch(argc - 1, argv + 1));
}
