#include "job.h"

#include "progress.h"
#include "report.h"

#include <stdlib.h>

/* Of x and y together. It bounds the memory for any n, and is enough tokens for the fastest routes.
 */
enum { PIECE_BYTES = 64 << 20 };

static uint64_t divide_up(uint64_t value, uint64_t divisor) {
    return (value + divisor - 1) / divisor;
}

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
    pm_route_info route = PM_INIT(pm_route_info);
    TRY_CALL(job, pm_route_choose(job->context, &job->product, &index, &job->error));
    TRY_CALL(job, pm_route_describe(job->context, index, NULL, &route, &job->error));
    job->route = route.name;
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

int run_multiply(run_job *job) {
    uint64_t n = job->input.header.rows;
    char header[NPY_HEADER_SIZE];
    npy_header_format(n, job->desc.m, header);
    TRY(pack_weight(job));
    TRY(output_write(&job->output, header, sizeof header));
    return n ? multiply_pieces(job, n) : STATUS_OK;
}
