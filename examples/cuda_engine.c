/* An engine that owns its CUDA context, stream and memory, and captures a prepared product in its
 * graph. Link it with -lcuda too. */
#include <cuda.h>
#include <packmul.h>

#include <stdio.h>
#include <stdlib.h>

enum { M = 4, K = 64, STEPS = 2 };

static pm_error error;

static void require(bool succeeded, const char *message) {
    if (succeeded) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

#define CU(call) require((call) == CUDA_SUCCESS, #call " failed")
#define PM(call) require((call) == PM_OK, error.message)

/* Row r of the weight is all r + 1. x and y are whatever spans 0 and 1 of each run will be. */
static pm_prepared *prepare_product(pm_context *context) {
    float values[M][K];
    for (int row = 0; row < M; row++) {
        for (int i = 0; i < K; i++) values[row][i] = (float)(row + 1);
    }
    pm_weight_desc desc = {sizeof desc, .format = "f32", .m = M, .k = K};
    pm_source source = {sizeof source, .data = values, .data_size = sizeof values};
    pm_weight *weight;
    PM(pm_weight_create(context, &desc, &source, NULL, &weight, &error));

    pm_product product = {sizeof product, .weight = weight, .n = 1};
    PM(pm_buffer_placeholder(context, 0, &product.x.buffer, &error));
    PM(pm_buffer_placeholder(context, 1, &product.y.buffer, &error));
    pm_prepared *prepared;
    PM(pm_prepared_create(context, (const pm_product *[]){&product}, 1, &prepared, &error));
    /* The prepared product keeps these alive. */
    pm_buffer_release(product.x.buffer);
    pm_buffer_release(product.y.buffer);
    pm_weight_release(weight);
    return prepared;
}

int main(void) {
    /* What the engine has anyway. */
    float x[K], y[M];
    CUdevice card;
    CUcontext own;
    CUstream stream;
    CUdeviceptr x_address, y_address;
    CU(cuInit(0));
    CU(cuDeviceGet(&card, 0));
    CU(cuDevicePrimaryCtxRetain(&own, card));
    CU(cuCtxSetCurrent(own));
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CU(cuMemAlloc(&x_address, sizeof x));
    CU(cuMemAlloc(&y_address, sizeof y));

    /* What it adds for packmul, before it captures. */
    pm_cuda_device device = {sizeof device, .context = own};
    pm_context_options options = {sizeof options, .cuda = &device};
    pm_context *context;
    PM(pm_context_open(&options, &context, &error));
    pm_prepared *prepared = prepare_product(context);
    pm_span spans[] = {{NULL, x_address, sizeof x}, {NULL, y_address, sizeof y}}, workspace = {0};
    PM(pm_buffer_create(context, pm_prepared_workspace(prepared), &workspace.buffer, &error));

    CUgraph graph;
    CUgraphExec runnable;
    CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    PM(pm_prepared_enqueue(prepared, spans, 2, &workspace, stream, &error));
    CU(cuStreamEndCapture(stream, &graph));
    CU(cuGraphInstantiateWithFlags(&runnable, graph, 0));

    for (int step = 1; step <= STEPS; step++) {
        for (int i = 0; i < K; i++) x[i] = (float)step;
        CU(cuMemcpyHtoDAsync(x_address, x, sizeof x, stream));
        CU(cuGraphLaunch(runnable, stream));
        CU(cuMemcpyDtoHAsync(y, y_address, sizeof y, stream));
        CU(cuStreamSynchronize(stream));
        printf("step %d: y = %g %g %g %g\n", step, y[0], y[1], y[2], y[3]);
    }

    /* The graph goes before packmul's handles, and those before the engine's context. */
    CU(cuGraphExecDestroy(runnable));
    CU(cuGraphDestroy(graph));
    pm_prepared_release(prepared);
    pm_buffer_release(workspace.buffer);
    pm_context_release(context);
    CU(cuMemFree(x_address));
    CU(cuMemFree(y_address));
    CU(cuStreamDestroy(stream));
    CU(cuDevicePrimaryCtxRelease(card));
    return 0;
}
