/* A program is a schedule with its functions, which can be launched into any stream. A replay
 * captures those launches in a graph. */
#include "backends/cuda/device.h"

#include "core/handle.h"
#include "core/numbers.h"

#include <stdlib.h>

typedef struct cuda_program {
    pm_program head;
    pm_gpu_schedule schedule;
    pm_cu_function *functions; /* one for each dispatch */
} cuda_program;

static pm_status build(pm_device *device, const pm_job *jobs, size_t count, cuda_program *program,
                       pm_error *error) {
    pm_gpu_schedule *schedule = &program->schedule;
    PM_TRY(pm_gpu_schedule_create(device, &pm_cuda_launcher, jobs, count, schedule, error));
    program->head.scratch_bytes = schedule->scratch_bytes;
    program->functions = calloc(schedule->dispatch_count, sizeof(pm_cu_function));
    if (!program->functions) return PM_NO_MEMORY(error, "a program");
    return pm_cuda_functions_for((pm_cuda_card *)device, schedule, program->functions, error);
}

pm_status pm_cuda_compile(pm_device *device, const pm_job *jobs, size_t count,
                          pm_program **compiled, pm_error *error) {
    cuda_program *program = calloc(1, sizeof *program);
    if (!program) return PM_NO_MEMORY(error, "a program");
    pm_status status = build(device, jobs, count, program, error);
    if (status == PM_OK) *compiled = &program->head;
    if (status != PM_OK) pm_cuda_discard(device, &program->head);
    return status;
}

void pm_cuda_discard(pm_device *device, pm_program *compiled) {
    (void)device;
    cuda_program *program = (cuda_program *)compiled;
    free(program->functions);
    pm_gpu_schedule_free(&program->schedule);
    free(program);
}

/* ---- Launching ---- */

typedef struct cuda_run {
    const pm_cuda_card *card;
    const cuda_program *program;
    const pm_location *bindings;
} cuda_run;

static pm_status map_x(const pm_cu_driver *cu, const pm_cuda_arguments *arguments,
                       uint32_t box_tokens, pm_cu_tensor_map *map, pm_error *error) {
    enum { BOX_COLUMNS = 64, STRIDE_ALIGNMENT = 16 };
    const uint64_t sizes[] = {arguments->k, (uint64_t)arguments->n * arguments->batch};
    const uint32_t box[] = {BOX_COLUMNS, box_tokens}, steps[] = {1, 1};
    /* A lone row may have any stride, but the driver checks it all the same. */
    uint64_t stride_bytes = sizes[1] > 1
                                ? arguments->x16.row_stride * sizeof(uint16_t)
                                : pm_round_up(sizes[0] * sizeof(uint16_t), STRIDE_ALIGNMENT);
    void *address = (void *)(uintptr_t)arguments->x16.address; // NOLINT(performance-no-int-to-ptr)
    return PM_CU_CALL(
        TensorMapEncodeTiled(map, PM_CU_TENSOR_MAP_DATA_TYPE_UINT16, PM_COUNT(sizes), address,
                             sizes, &stride_bytes, box, steps, PM_CU_TENSOR_MAP_INTERLEAVE_NONE,
                             PM_CU_TENSOR_MAP_SWIZZLE_128B, PM_CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                             PM_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe x to its copy engine");
}

/* If `overlaps`, the kernel may start before the one ahead of it in the stream has ended. */
static pm_status launch(const cuda_run *run, size_t index, bool overlaps, pm_cu_stream stream,
                        pm_error *error) {
    const pm_cu_driver *cu = &run->card->driver;
    const pm_cuda_gpu *gpu = &run->card->gpu;
    const pm_gpu_dispatch *scheduled = &run->program->schedule.dispatches[index];
    const pm_cuda_dispatch *dispatch = pm_cuda_dispatch_of(scheduled);
    pm_cuda_arguments arguments = pm_cuda_bind(scheduled->step, run->bindings);
    pm_cu_tensor_map map;
    if (dispatch->box_tokens) PM_TRY(map_x(cu, &arguments, dispatch->box_tokens, &map, error));
    void *parameters[] = {&arguments, dispatch->box_tokens ? &map : NULL};

    pm_cu_launch_attribute attributes[2];
    pm_cu_launch_config config = {
        {1, 1, 1}, {dispatch->threads, 1, 1}, dispatch->shared_bytes, stream, attributes, 0};
    uint32_t cluster = (uint32_t)pm_max(dispatch->cluster, 1);
    if (cluster > 1)
        attributes[config.attribute_count++] =
            (pm_cu_launch_attribute){PM_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, {cluster, 1, 1}};
    if (overlaps && gpu->features & PM_FEATURE_DEPENDENT_LAUNCH)
        attributes[config.attribute_count++] =
            (pm_cu_launch_attribute){PM_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};

    uint64_t most_blocks = pm_max(gpu->base.limits.workgroups / cluster, 1) * cluster;
    for (uint32_t first = 0; first < dispatch->blocks; first += config.grid[0]) {
        arguments.first_block = first;
        config.grid[0] = (uint32_t)pm_min(dispatch->blocks - first, most_blocks);
        PM_CU_TRY(LaunchKernelEx(&config, run->program->functions[index], parameters, NULL),
                  "launch a kernel");
    }
    return PM_OK;
}

/* The first may overlap with what is ahead of it only if `follows_kernel` allows for that. */
static pm_status launch_all(const cuda_run *run, size_t first, size_t count, bool follows_kernel,
                            pm_cu_stream stream, pm_error *error) {
    for (size_t i = 0; i < count; i++)
        PM_TRY(launch(run, first + i, follows_kernel || i > 0, stream, error));
    return PM_OK;
}

pm_status pm_cuda_enqueue_program(pm_device *device, const pm_program *program,
                                  const pm_location *bindings, void *stream, pm_error *error) {
    cuda_run run = {(pm_cuda_card *)device, (const cuda_program *)program, bindings};
    int mode;
    PM_TRY(pm_cu_enter(&run.card->driver, run.card->context, &mode, error));
    pm_status status =
        launch_all(&run, 0, run.program->schedule.dispatch_count, true, stream, error);
    pm_cu_leave(&run.card->driver, mode);
    return status;
}

/* ---- Replays ---- */

/* Events. In a profile, wave i runs from WAVE_STARTS + i to the next. */
enum { PROGRAM_START, PROGRAM_END, WAVE_STARTS };

/* Making a graph costs far more than a few launches, and a short recording is often run only once.
 * So with fewer dispatches than this, the graph waits for the second run. */
enum { LONG_RECORDING = 8 };

struct pm_replay {
    cuda_run run;
    pm_cu_graph_exec graph;
    bool has_run;
    size_t event_count;
    pm_cu_event events[];
};

static pm_status launch_into_graph(const pm_replay *replay, pm_cu_stream stream, pm_error *error) {
    const pm_cu_driver *cu = &replay->run.card->driver;
    const pm_gpu_schedule *schedule = &replay->run.program->schedule;
    if (!pm_gpu_schedule_is_profiled(schedule))
        return launch_all(&replay->run, 0, schedule->dispatch_count, false, stream, error);
    for (size_t i = 0;; i++) {
        PM_CU_TRY(EventRecordWithFlags(replay->events[WAVE_STARTS + i], stream,
                                       PM_CU_EVENT_RECORD_EXTERNAL),
                  "record an event");
        if (i == schedule->wave_count) return PM_OK;
        const pm_gpu_wave *wave = &schedule->waves[i];
        PM_TRY(launch_all(&replay->run, wave->first_dispatch, wave->dispatch_count, false, stream,
                          error));
    }
}

static pm_status capture_on(pm_replay *replay, pm_cu_stream stream, pm_error *error) {
    const pm_cu_driver *cu = &replay->run.card->driver;
    pm_cu_graph graph = NULL;
    pm_cu_graph_exec runnable;
    PM_CU_TRY(StreamBeginCapture(stream, PM_CU_STREAM_CAPTURE_MODE_RELAXED), "capture a graph");
    pm_status status = launch_into_graph(replay, stream, error);
    int result = cu->StreamEndCapture(stream, &graph);
    if (status == PM_OK) status = pm_cu_status(cu, result, "capture a graph", error);
    if (status == PM_OK)
        status = PM_CU_CALL(GraphInstantiateWithFlags(&runnable, graph, 0), "build a graph");
    if (status == PM_OK) replay->graph = runnable;
    if (graph) cu->GraphDestroy(graph);
    return status;
}

/* It takes a stream of its own, since other threads submit to the queue meanwhile. */
static pm_status make_graph(pm_replay *replay, pm_error *error) {
    const pm_cu_driver *cu = &replay->run.card->driver;
    pm_cu_stream stream;
    PM_CU_TRY(StreamCreate(&stream, PM_CU_STREAM_NON_BLOCKING), "create a stream");
    pm_status status = capture_on(replay, stream, error);
    cu->StreamDestroy(stream);
    if (status != PM_OK) return status;
    /* Otherwise the first run would be timed with the upload. */
    return PM_CU_CALL(GraphUpload(replay->graph, replay->run.card->queue), "upload a graph");
}

static pm_status set_up_replay(pm_replay *replay, size_t event_count, pm_error *error) {
    const pm_cu_driver *cu = &replay->run.card->driver;
    const pm_gpu_schedule *schedule = &replay->run.program->schedule;
    for (; replay->event_count < event_count; replay->event_count++)
        PM_CU_TRY(EventCreate(&replay->events[replay->event_count], 0), "create an event");
    /* Outside a graph, a profile would show the host's time between short kernels. */
    bool needs_graph =
        schedule->dispatch_count >= LONG_RECORDING || pm_gpu_schedule_is_profiled(schedule);
    return needs_graph ? make_graph(replay, error) : PM_OK;
}

pm_status pm_cuda_capture(pm_device *device, const pm_program *program, const pm_location *bindings,
                          pm_replay **captured, pm_error *error) {
    cuda_run run = {(pm_cuda_card *)device, (const cuda_program *)program, bindings};
    const pm_gpu_schedule *schedule = &run.program->schedule;
    size_t event_count =
        WAVE_STARTS + (pm_gpu_schedule_is_profiled(schedule) ? schedule->wave_count + 1 : 0);
    pm_replay *replay = calloc(1, sizeof *replay + event_count * sizeof(pm_cu_event));
    if (!replay) return PM_NO_MEMORY(error, "a recording's graph");
    replay->run = run;
    int mode;
    pm_status status = pm_cu_enter(&run.card->driver, run.card->context, &mode, error);
    if (status == PM_OK) {
        status = set_up_replay(replay, event_count, error);
        pm_cu_leave(&run.card->driver, mode);
    }
    if (status == PM_OK) *captured = replay;
    if (status != PM_OK) pm_cuda_discard_replay(device, replay);
    return status;
}

static pm_status start(const pm_replay *replay, pm_cu_stream queue, pm_error *error) {
    const cuda_run *run = &replay->run;
    const pm_cu_driver *cu = &run->card->driver;
    PM_CU_TRY(EventRecordWithFlags(replay->events[PROGRAM_START], queue, 0), "record an event");
    PM_TRY(replay->graph
               ? PM_CU_CALL(GraphLaunch(replay->graph, queue), "launch a graph")
               : launch_all(run, 0, run->program->schedule.dispatch_count, false, queue, error));
    return PM_CU_CALL(EventRecordWithFlags(replay->events[PROGRAM_END], queue, 0),
                      "record an event");
}

pm_status pm_cuda_submit(pm_device *device, pm_replay *replay, pm_error *error) {
    pm_cuda_card *card = (pm_cuda_card *)device;
    int mode;
    PM_TRY(pm_cu_enter(&card->driver, card->context, &mode, error));
    pm_status status = replay->has_run && !replay->graph ? make_graph(replay, error) : PM_OK;
    replay->has_run = true;
    if (status == PM_OK) {
        pthread_mutex_lock(&card->queue_lock);
        status = start(replay, card->queue, error);
        pthread_mutex_unlock(&card->queue_lock);
    }
    /* No wait follows a failure, and what did start must not outlive its memory. */
    if (status != PM_OK) card->driver.StreamSynchronize(card->queue);
    pm_cu_leave(&card->driver, mode);
    return status;
}

/* From an event to the next. */
static pm_status read_seconds(const pm_replay *replay, size_t index, double *seconds,
                              pm_error *error) {
    const pm_cu_driver *cu = &replay->run.card->driver;
    float milliseconds;
    PM_CU_TRY(EventElapsedTime(&milliseconds, replay->events[index], replay->events[index + 1]),
              "read the device's clock");
    *seconds = milliseconds * 1e-3;
    return PM_OK;
}

static pm_status finish(const pm_replay *replay, double *seconds, pm_error *error) {
    const pm_cu_driver *cu = &replay->run.card->driver;
    const pm_gpu_schedule *schedule = &replay->run.program->schedule;
    PM_CU_TRY(EventSynchronize(replay->events[PROGRAM_END]), "run a recording");
    for (size_t i = 0; pm_gpu_schedule_is_profiled(schedule) && i < schedule->wave_count; i++) {
        double wave_seconds;
        PM_TRY(read_seconds(replay, WAVE_STARTS + i, &wave_seconds, error));
        pm_gpu_schedule_share_time(schedule, i, i + 1, wave_seconds);
    }
    return read_seconds(replay, PROGRAM_START, seconds, error);
}

pm_status pm_cuda_wait(pm_device *device, pm_replay *replay, double *seconds, pm_error *error) {
    const pm_cuda_card *card = (pm_cuda_card *)device;
    int mode;
    PM_TRY(pm_cu_enter(&card->driver, card->context, &mode, error));
    pm_status status = finish(replay, seconds, error);
    pm_cu_leave(&card->driver, mode);
    return status;
}

void pm_cuda_discard_replay(pm_device *device, pm_replay *replay) {
    const pm_cuda_card *card = (pm_cuda_card *)device;
    const pm_cu_driver *cu = &card->driver;
    int mode;
    bool has_entered = pm_cu_enter(cu, card->context, &mode, NULL) == PM_OK;
    if (replay->graph) cu->GraphExecDestroy(replay->graph);
    for (size_t i = 0; i < replay->event_count; i++) cu->EventDestroy(replay->events[i]);
    if (has_entered) pm_cu_leave(cu, mode);
    free(replay);
}
