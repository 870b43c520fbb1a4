#include "job.h"

#include "report.h"

#include <inttypes.h>
#include <stdlib.h>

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

int run_open_operands(run_job *job) {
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
