#include "base/report.h"
#include "base/shared.h"
#include "base/text.h"
#include "commands.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A longer name pushes its own line out of step, and no other. */
enum { WIDEST_COLUMN = 64 };

typedef struct entry {
    pm_tensor_info info;
    uint64_t resident_bytes; /* 0 unless it is a matrix that can be packed */
    char *refusal;           /* the device's, if any */
} entry;

typedef struct inspection {
    const char *path;
    pm_file *file;
    pm_context *context;
    pm_device_info device;
    entry *entries;
    size_t count, matrices;
    uint64_t file_bytes, matrix_file_bytes, resident_bytes;
} inspection;

static const char *problem_of(const entry *tensor) {
    return tensor->refusal ? tensor->refusal : tensor->info.problem;
}

static double growth(uint64_t resident_bytes, uint64_t file_bytes) {
    return resident_bytes ? (double)resident_bytes / (double)file_bytes : NAN;
}

static int measure(inspection *model, size_t index) {
    entry *tensor = &model->entries[index];
    pm_error error;
    tensor->info = (pm_tensor_info)PM_INIT(pm_tensor_info);
    TRY(checked(pm_file_tensor(model->file, index, &tensor->info, &error), &error));
    model->file_bytes += tensor->info.file_bytes;
    /* Biases and norms are never packed, and the padding of their one row would distort the total.
     */
    if (tensor->info.problem || tensor->info.rank < 2) return STATUS_OK;

    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    TRY(checked(pm_file_source(model->file, index, &desc, NULL, &error), &error));
    if (pm_weight_size(model->context, &desc, &tensor->resident_bytes, &error) != PM_OK) {
        tensor->refusal = strdup(error.message);
        return tensor->refusal ? STATUS_OK : FAIL("out of memory");
    }
    model->matrices++;
    model->matrix_file_bytes += tensor->info.file_bytes;
    model->resident_bytes += tensor->resident_bytes;
    return STATUS_OK;
}

static void put_size(json_writer *json, const char *key, uint64_t bytes, bool known) {
    if (known)
        json_put_count(json, key, bytes);
    else
        json_put_null(json, key);
}

static void put_tensor(json_writer *json, const entry *tensor) {
    const pm_tensor_info *info = &tensor->info;
    json_begin_object(json, NULL);
    json_put_text(json, "name", info->name);
    json_put_text(json, "format", info->format);
    json_put_counts(json, "shape", info->shape, info->rank);
    json_put_count(json, "m", info->m);
    json_put_count(json, "k", info->k);
    json_put_count(json, "count", info->count);
    json_put_count(json, "file_bytes", info->file_bytes);
    put_size(json, "resident_bytes", tensor->resident_bytes, tensor->resident_bytes != 0);
    json_put_number(json, "growth", growth(tensor->resident_bytes, info->file_bytes));
    json_put_text(json, "problem", problem_of(tensor));
    json_end_object(json);
}

static void print_json(const inspection *model) {
    json_writer json = {.stream = stdout};
    json_begin_object(&json, NULL);
    json_put_text(&json, "model", model->path);
    json_put_text(&json, "kind", pm_file_kind(model->file));
    json_put_device(&json, "device", &model->device);
    json_begin_array(&json, "tensors");
    for (size_t i = 0; i < model->count; i++) put_tensor(&json, &model->entries[i]);
    json_end_array(&json);
    json_begin_object(&json, "total");
    json_put_count(&json, "tensors", model->count);
    json_put_count(&json, "file_bytes", model->file_bytes);
    json_put_count(&json, "matrices", model->matrices);
    json_put_count(&json, "matrix_file_bytes", model->matrix_file_bytes);
    json_put_count(&json, "resident_bytes", model->resident_bytes);
    json_put_number(&json, "growth", growth(model->resident_bytes, model->matrix_file_bytes));
    json_end_object(&json);
    json_end_object(&json);
}

enum { NAME, FORMAT, SHAPE, TEXT_COLUMNS };

typedef struct table_row {
    const char *cells[TEXT_COLUMNS];
    char shape[PM_MAX_RANK * sizeof "[18446744073709551615]"];
} table_row;

static void fill_row(const pm_tensor_info *info, table_row *row) {
    *row = (table_row){{info->name, info->format, row->shape}, ""};
    for (size_t axis = 0, used = 0; axis < info->rank; axis++)
        used += (size_t)snprintf(row->shape + used, sizeof row->shape - used, "[%" PRIu64 "]",
                                 info->shape[axis]);
}

static void print_cells(const char *const *cells, const size_t *widths) {
    for (size_t column = 0; column < TEXT_COLUMNS; column++) {
        print_padded(stdout, cells[column], widths[column]);
        fputs("  ", stdout);
    }
}

static void print_sizes(const entry *tensor) {
    uint64_t file_bytes = tensor->info.file_bytes;
    printf("%11s", file_bytes ? format_bytes(file_bytes).text : "-");
    if (tensor->resident_bytes)
        printf("  %11s  %+6.1f%%", format_bytes(tensor->resident_bytes).text,
               100 * (growth(tensor->resident_bytes, file_bytes) - 1));
    if (problem_of(tensor)) {
        fputs("  not usable: ", stdout);
        print_escaped(stdout, problem_of(tensor));
    }
    putchar('\n');
}

static void print_table(const inspection *model) {
    static const char *const titles[TEXT_COLUMNS] = {"tensor", "format", "shape"};
    size_t widths[TEXT_COLUMNS];
    table_row row;
    for (size_t column = 0; column < TEXT_COLUMNS; column++)
        widths[column] = strlen(titles[column]);
    for (size_t i = 0; i < model->count; i++) {
        fill_row(&model->entries[i].info, &row);
        for (size_t column = 0; column < TEXT_COLUMNS; column++) {
            size_t width = print_escaped(NULL, row.cells[column]);
            if (width > widths[column] && width <= WIDEST_COLUMN) widths[column] = width;
        }
    }
    print_cells(titles, widths);
    printf("%11s  %11s  %7s\n", "in file", "resident", "growth");
    for (size_t i = 0; i < model->count; i++) {
        fill_row(&model->entries[i].info, &row);
        print_cells(row.cells, widths);
        print_sizes(&model->entries[i]);
    }
}

static void print_text(const inspection *model) {
    print_table(model);
    putchar('\n');
    print_escaped(stdout, model->path);
    printf(": %s; %zu tensor%s, %s\n", pm_file_kind(model->file), model->count,
           model->count == 1 ? "" : "s", format_bytes(model->file_bytes).text);
    if (!model->matrices) return;
    printf("%zu %s: %s in the file, %s resident on %s (%+.1f%%)\n", model->matrices,
           model->matrices == 1 ? "matrix" : "matrices",
           format_bytes(model->matrix_file_bytes).text, format_bytes(model->resident_bytes).text,
           model->device.id, 100 * (growth(model->resident_bytes, model->matrix_file_bytes) - 1));
}

static int inspect(inspection *model, const shared_options *shared) {
    pm_error error;
    TRY(checked(pm_file_open(model->path, &model->file, &error), &error));
    TRY(shared_open_context(shared, &model->context, &model->device));
    model->entries = calloc(pm_file_tensor_count(model->file) + 1, sizeof *model->entries);
    if (!model->entries) return FAIL("out of memory");
    model->count = pm_file_tensor_count(model->file);
    for (size_t i = 0; i < model->count; i++) TRY(measure(model, i));
    if (shared->json)
        print_json(model);
    else
        print_text(model);
    return STATUS_OK;
}

int inspect_command(int argc, char **argv) {
    shared_options shared = {0};
    inspection model = {0};
    const option_spec options[] = {
        {"MODEL", NULL, MODEL_HELP, .text = &model.path, .required = true},
    };
    const command_spec command = {
        .name = "inspect",
        .usage = "MODEL [options]",
        .description = "List a model's tensors, with the size that each matrix has in the file and "
                       "would have once packed on a device. Only the header is read.",
        .examples = "packmul inspect model.gguf\n"
                    "packmul inspect model-00001-of-00003.gguf --device vulkan\n"
                    "packmul inspect mlx-folder --json",
        .options = options,
        .option_count = COUNT_OF(options),
        .shared = &shared,
        .shared_mask = SHARED_ALL & ~(SHARED_PRECISION | SHARED_THREADS | SHARED_PLANNING),
    };
    int status;
    if (!options_parse(&command, argc, argv, &status)) return status;
    status = inspect(&model, &shared);
    for (size_t i = 0; i < model.count; i++) free(model.entries[i].refusal);
    free(model.entries);
    pm_context_release(model.context);
    pm_file_release(model.file);
    return status;
}
