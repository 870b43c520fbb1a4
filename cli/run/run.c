#include "job.h"

#include "commands.h"
#include "progress.h"
#include "report.h"
#include "text.h"

#include <inttypes.h>
#include <stdlib.h>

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
