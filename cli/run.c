/* `packmul run`. Each step returns an exit status, having reported any failure. */
#include "base/lists.h"
#include "base/output.h"
#include "base/report.h"
#include "base/shared.h"
#include "base/text.h"
#include "commands.h"
#include "npy.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct run_request {
    const char *model, *tensor, *input, *output, *route, *bias, *bias_tensor;
    uint64_t matrix;
    bool matrix_given;
    shared_options shared;
} run_request;

typedef struct run_job {
    run_request request;
    pm_error error;

    pm_file *file;
    pm_weight_desc desc; /* of the one matrix that is used */
    pm_source source;
    uint64_t stack_count;
    npy_reader input;
    float *bias; /* [m], or NULL */
    output_file output;

    pm_context *context;
    pm_device_info device;
    pm_weight *weight;
    pm_product product; /* of one piece of the input */
    pm_recording *recording;
    float *staging; /* a piece of x, then of y */

    const char *route;
    uint64_t resident_bytes, pieces;
    double pack_seconds, seconds;
} run_job;

#define TRY_CALL(job, call) TRY(checked(call, &(job)->error))

static int find_tensor(run_job *job, const char *name, pm_weight_desc *desc, pm_source *source) {
    size_t index;
    *desc = (pm_weight_desc)PM_INIT(pm_weight_desc);
    *source = (pm_source)PM_INIT(pm_source);
    TRY_CALL(job, pm_file_find(job->file, name, &index, &job->error));
    return checked(pm_file_source(job->file, index, desc, source, &job->error), &job->error);
}

static void narrow(const void **array, size_t *size, uint64_t part, uint64_t parts) {
    *size /= parts;
    if (*array) *array = (const char *)*array + part * *size;
}

/* In every format that files hold, the matrices of a stack follow each other in each array. */
static int pick_matrix(run_job *job) {
    const run_request *request = &job->request;
    uint64_t count = job->stack_count = job->desc.count;
    if (count > 1 && !request->matrix_given)
        return FAIL("'%s' is a stack of %" PRIu64
                    " matrices: pick one with --matrix, from 0 to %" PRIu64,
                    request->tensor, count, count - 1);
    if (request->matrix >= count)
        return FAIL("'%s' has no matrix %" PRIu64 ": --matrix must be from 0 to %" PRIu64,
                    request->tensor, request->matrix, count - 1);
    pm_source *source = &job->source;
    narrow(&source->data, &source->data_size, request->matrix, count);
    narrow(&source->scales, &source->scales_size, request->matrix, count);
    narrow(&source->offsets, &source->offsets_size, request->matrix, count);
    if (job->desc.matrix_scales) job->desc.matrix_scales += request->matrix;
    if (job->desc.column_order) job->desc.column_order += request->matrix * job->desc.k;
    job->desc.count = 1;
    return STATUS_OK;
}

static int check_input(const run_job *job) {
    const npy_header *x = &job->input.header;
    uint64_t m = job->desc.m, k = job->desc.k;
    if (x->columns == k) return STATUS_OK;
    const char *hint = "";
    if (x->columns == m) hint = "; if the model stores this weight as [k][m], transpose it there";
    if (x->rows == k) hint = "; is x transposed?";
    return FAIL("'%s' has the shape [%" PRIu64 "][%" PRIu64 "], but must be [n][%" PRIu64
                "], since '%s' has m = %" PRIu64 " and k = %" PRIu64 "%s",
                job->input.path, x->rows, x->columns, k, job->request.tensor, m, k, hint);
}

/* A bias has one row, or one for each matrix of the stack. */
static int find_bias_row(const run_job *job, const char *name, uint64_t rows, uint64_t columns,
                         uint64_t *row) {
    *row = rows == 1 ? 0 : job->request.matrix;
    if (columns == job->desc.m && (rows == 1 || rows == job->stack_count)) return STATUS_OK;
    return FAIL(
        "the bias '%s' has the shape [%" PRIu64 "][%" PRIu64 "], but must be [%" PRIu64 "]%s", name,
        rows, columns, job->desc.m, job->stack_count > 1 ? ", or such a row for each matrix" : "");
}

static int read_bias_file(run_job *job) {
    npy_reader reader;
    uint64_t row = 0;
    int status = npy_open(job->request.bias, &reader);
    if (status == STATUS_OK)
        status = find_bias_row(job, reader.path, reader.header.rows, reader.header.columns, &row);
    if (status == STATUS_OK) status = npy_read_rows(&reader, row, 1, job->bias);
    npy_close(&reader);
    return status;
}

static int read_bias_tensor(run_job *job) {
    pm_weight_desc desc;
    pm_source source;
    uint64_t row;
    TRY(find_tensor(job, job->request.bias_tensor, &desc, &source));
    TRY(find_bias_row(job, job->request.bias_tensor, desc.count * desc.m, desc.k, &row));
    return checked(pm_dequantize(&desc, &source, row, 1, job->bias, &job->error), &job->error);
}

static int run_open_operands(run_job *job) {
    const run_request *request = &job->request;
    TRY_CALL(job, pm_file_open(request->model, &job->file, &job->error));
    TRY(find_tensor(job, request->tensor, &job->desc, &job->source));
    TRY(pick_matrix(job));
    TRY(npy_open(request->input, &job->input));
    TRY(check_input(job));
    if (!request->bias && !request->bias_tensor) return STATUS_OK;
    job->bias = calloc(job->desc.m, sizeof *job->bias);
    if (!job->bias) return FAIL("out of memory for the bias");
    return request->bias ? read_bias_file(job) : read_bias_tensor(job);
}

/* Of x and y together. It bounds the memory for any n, and is enough tokens for the fastest routes.
 */
enum { PIECE_BYTES = 64 << 20 };

static int pack_weight(run_job *job) {
    pm_weight_options options = PM_INIT(pm_weight_options);
    options.progress = progress_callback;
    options.progress_user = "packing";
    TRY_CALL(job, pm_weight_size(job->context, &job->desc, &job->resident_bytes, &job->error));
    double start = seconds_now();
    /* Loading by name holds less of the file in memory, but it cannot pick a matrix. */
    pm_status status = job->stack_count == 1
                           ? pm_weight_load(job->context, job->file, job->request.tensor, &options,
                                            &job->weight, &job->error)
                           : pm_weight_create(job->context, &job->desc, &job->source, &options,
                                              &job->weight, &job->error);
    job->pack_seconds = seconds_now() - start;
    return checked(status, &job->error);
}

static int create_floats(run_job *job, uint64_t count, pm_view *view) {
    return checked(
        pm_buffer_create(job->context, count * sizeof(float), &view->buffer, &job->error),
        &job->error);
}

static int describe_product(run_job *job, uint64_t n) {
    pm_product *product = &job->product;
    uint64_t m = job->desc.m, k = job->desc.k;
    *product = (pm_product)PM_INIT(pm_product);
    product->weight = job->weight;
    product->n = n;
    product->precision = shared_precision(&job->request.shared);
    product->flags = shared_product_flags(&job->request.shared);
    product->route = job->request.route;
    job->staging = calloc(n * (m > k ? m : k), sizeof(float));
    if (!job->staging) return FAIL("out of memory for a piece of x");
    TRY(create_floats(job, n * k, &product->x));
    TRY(create_floats(job, n * m, &product->y));
    if (!job->bias) return STATUS_OK;
    TRY(create_floats(job, m, &product->bias));
    return checked(
        pm_buffer_write(product->bias.buffer, 0, job->bias, m * sizeof(float), &job->error),
        &job->error);
}

static int record_product(run_job *job) {
    size_t index;
    TRY_CALL(job, pm_route_choose(job->context, &job->product, &index, &job->error));
    job->route = route_at(job->context, index).name;
    TRY_CALL(job, pm_recording_create(job->context, &job->recording, &job->error));
    TRY_CALL(job, pm_record_product(job->recording, &job->product, &job->error));
    return checked(pm_recording_prepare(job->recording, &job->error), &job->error);
}

static int multiply_piece(run_job *job, uint64_t first, size_t count) {
    const pm_product *product = &job->product;
    size_t x_size = count * job->desc.k * sizeof(float),
           y_size = count * job->desc.m * sizeof(float);
    double seconds;
    TRY(npy_read_rows(&job->input, first, count, job->staging));
    TRY_CALL(job, pm_buffer_write(product->x.buffer, 0, job->staging, x_size, &job->error));
    TRY_CALL(job, pm_recording_submit(job->recording, &job->error));
    TRY_CALL(job, pm_recording_wait(job->recording, &seconds, &job->error));
    TRY_CALL(job, pm_buffer_read(product->y.buffer, 0, job->staging, y_size, &job->error));
    job->seconds += seconds;
    job->pieces++;
    return output_write(&job->output, job->staging, y_size);
}

/* Pieces are of nearly one size and replay one recording, so every token takes the same route. The
 * last one's spare rows still hold tokens of the piece before. */
static int multiply_pieces(run_job *job, uint64_t n) {
    uint64_t most = divide_up(PIECE_BYTES, (job->desc.m + job->desc.k) * sizeof(float));
    uint64_t piece = divide_up(n, divide_up(n, most));
    TRY(describe_product(job, piece));
    TRY(record_product(job));
    for (uint64_t first = 0; first < n; first += piece) {
        progress_show("multiplying", first, n);
        TRY(multiply_piece(job, first, n - first < piece ? n - first : piece));
    }
    return STATUS_OK;
}

/* Packs the weight, and writes all of y to the output. */
static int run_multiply(run_job *job) {
    uint64_t n = job->input.header.rows;
    char header[NPY_HEADER_SIZE];
    npy_header_format(n, job->desc.m, header);
    TRY(pack_weight(job));
    TRY(output_write(&job->output, header, sizeof header));
    return n ? multiply_pieces(job, n) : STATUS_OK;
}

static void print_json(const run_job *job) {
    const run_request *request = &job->request;
    json_writer json = {.stream = stdout};
    json_begin_object(&json, NULL);
    json_put_text(&json, "model", request->model);
    json_put_text(&json, "tensor", request->tensor);
    json_put_count(&json, "matrix", request->matrix);
    json_put_text(&json, "format", job->desc.format);
    json_put_count(&json, "m", job->desc.m);
    json_put_count(&json, "n", job->input.header.rows);
    json_put_count(&json, "k", job->desc.k);
    json_put_device(&json, "device", &job->device);
    json_put_text(&json, "precision", precision_name(shared_precision(&request->shared)));
    json_put_text(&json, "route", job->route);
    json_put_count(&json, "pieces", job->pieces);
    json_put_count(&json, "resident_bytes", job->resident_bytes);
    json_put_number(&json, "pack_seconds", job->pack_seconds);
    json_put_number(&json, "seconds", job->seconds);
    json_put_text(&json, "output", request->output);
    json_end_object(&json);
}

static void print_summary(const run_job *job) {
    print_escaped(stdout, job->request.output);
    printf(": f32 [%" PRIu64 "][%" PRIu64 "] from %s weights on %s at %s precision",
           job->input.header.rows, job->desc.m, job->desc.format, job->device.id,
           precision_name(shared_precision(&job->request.shared)));
    if (job->route) printf(", by %s in %.3f ms", job->route, job->seconds * 1e3);
    putchar('\n');
}

static int check_request(const run_request *request) {
    if (request->bias && request->bias_tensor)
        return FAIL_USAGE("run", "give --bias or --bias-tensor, not both");
    if (request->shared.json && output_is_stdout(request->output))
        return FAIL_USAGE("run", "--json and --output cannot both go to standard output");
    return STATUS_OK;
}

static int perform(run_job *job) {
    const run_request *request = &job->request;
    bool quiet = output_is_stdout(request->output);
    TRY(check_request(request));
    TRY(run_open_operands(job));
    TRY(output_open(request->output, &job->output));
    TRY(shared_open_context(&request->shared, &job->context, &job->device));
    TRY(run_multiply(job));
    /* After an error in the log, such as a validation layer's, y cannot be trusted. */
    if (report_had_error()) return STATUS_FAILED;
    TRY(output_commit(&job->output));
    progress_clear();
    if (request->shared.json)
        print_json(job);
    else if (!quiet)
        print_summary(job);
    return STATUS_OK;
}

static void release(run_job *job) {
    output_close(&job->output);
    pm_recording_release(job->recording);
    pm_buffer_release(job->product.x.buffer);
    pm_buffer_release(job->product.y.buffer);
    pm_buffer_release(job->product.bias.buffer);
    pm_weight_release(job->weight);
    pm_context_release(job->context);
    pm_file_release(job->file);
    npy_close(&job->input);
    free(job->staging);
    free(job->bias);
}

int run_command(int argc, char **argv) {
    run_job job = {0};
    run_request *request = &job.request;
    const option_spec options[] = {
        {"MODEL", NULL, MODEL_HELP, .text = &request->model, .required = true, .reads = true},
        {"--tensor", "NAME", "The weight W, of shape [m][k]. 'packmul inspect' lists the names.",
         .text = &request->tensor, .required = true},
        {"--input", "X.npy",
         "x, of shape [n][k], or [k] for one token: float16, float32 or float64, in either order. "
         "'-' is standard input.",
         .text = &request->input, .required = true, .reads = true},
        {"--output", "Y.npy",
         "y, as float32 [n][m]. A failure leaves an existing file untouched. '-' is standard "
         "output.",
         .text = &request->output, .required = true, .writes = "\x93NUMPY"},
        {"--matrix", "N", "Which matrix of a stack to use, such as an expert, counted from 0.",
         .count = &request->matrix, .given = &request->matrix_given},
        {"--bias", "B.npy", "Add this bias, of shape [m].", .text = &request->bias, .reads = true},
        {"--bias-tensor", "NAME", "Add this tensor of the model as the bias.",
         .text = &request->bias_tensor},
        {"--route", "NAME", "Force a route, in place of the planner's choice.",
         .text = &request->route},
    };
    const command_spec command = {
        .name = "run",
        .usage = "MODEL --tensor NAME --input X.npy --output Y.npy [options]",
        .description = "Multiply activations by one tensor of a model: y[n][m] = x[n][k] * "
                       "W[m][k]^T. The precision is int8 unless --precision asks for more.",
        .examples =
            "packmul run model.gguf --tensor output.weight --input x.npy --output y.npy\n"
            "packmul run mlx-folder --tensor lm_head.weight --input x.npy --output y.npy \\\n"
            "    --device cpu --precision f32 --json\n"
            "packmul run moe.gguf --tensor blk.0.ffn_up_exps.weight --matrix 5 \\\n"
            "    --input x.npy --output y.npy",
        .options = options,
        .option_count = COUNT_OF(options),
        .shared = &request->shared,
        .shared_mask = SHARED_ALL,
    };
    int status;
    if (!options_parse(&command, argc, argv, &status)) return status;
    status = perform(&job);
    release(&job);
    return status;
}
