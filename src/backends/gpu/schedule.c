#include "backends/gpu/schedule.h"

#include "core/handle.h"
#include "core/numbers.h"

#include <stdlib.h>

/* More scratch would gain nothing, and take memory from the model. */
enum { MOST_SCRATCH = 1 << 30 };
/* Products of one x come together, and a call may have thousands of jobs, so the search for shared
 * inputs goes back only this many steps. */
enum { SEARCH_DEPTH = 16 };

static uint64_t input_bytes(const pm_gpu_step *step) {
    return pm_round_up(step->sizes.list_bytes + step->sizes.prepared_bytes, PM_SCRATCH_ALIGNMENT);
}

static bool read_the_same(const pm_job *a, const pm_job *b) {
    return a->x.memory == b->x.memory && a->x.offset == b->x.offset &&
           a->ids.memory == b->ids.memory && a->ids.offset == b->ids.offset &&
           a->rounding.scale == b->rounding.scale &&
           a->rounding.zero_point == b->rounding.zero_point;
}

/* An earlier step, from `first` on, whose inputs `step` can use; or NULL. */
static const pm_gpu_step *find_inputs(const pm_gpu_launcher *launcher, const pm_gpu_step *first,
                                      const pm_gpu_step *step) {
    if (!launcher->prepare_alike || !input_bytes(step)) return NULL;
    for (size_t back = 1; back <= pm_min((size_t)(step - first), SEARCH_DEPTH); back++) {
        const pm_gpu_step *other = step - back;
        if (input_bytes(other) && read_the_same(other->job, step->job) &&
            launcher->prepare_alike(other->launch, step->launch))
            return other;
    }
    return NULL;
}

/* Groups the steps into waves, and gives each its places in scratch memory. That memory is handed
 * out from its start again with each call, when it is full, and at each job that waits, unless that
 * job can use inputs which are still there. */
static void arrange(const pm_limits *limits, const pm_gpu_launcher *launcher,
                    pm_gpu_schedule *schedule) {
    uint64_t most = pm_min(limits->allocation, MOST_SCRATCH), used = 0;
    double seconds = 0, longest = (double)limits->submit_microseconds * 1e-6;
    const pm_gpu_step *first = schedule->steps; /* the earliest whose scratch is intact */
    for (size_t i = 0; i < schedule->step_count; i++) {
        pm_gpu_step *step = &schedule->steps[i];
        const pm_job *job = step->job;
        bool starts_submission = i == 0 || seconds + job->estimated_seconds > longest;
        seconds = (starts_submission ? 0 : seconds) + job->estimated_seconds;
        schedule->submission_count += starts_submission;

        uint64_t inputs = input_bytes(step), partials = step->sizes.partial_bytes;
        const pm_gpu_step *maker = find_inputs(launcher, first, step);
        bool starts_over = job->call != first->job->call || used + inputs + partials > most ||
                           (job->waits && !maker);
        if (starts_over) first = step, maker = NULL, used = 0;
        if (starts_over || job->waits || starts_submission)
            schedule->waves[schedule->wave_count++] =
                (pm_gpu_wave){.first_step = i, .starts_submission = starts_submission};
        schedule->waves[schedule->wave_count - 1].step_count++;

        step->makes_inputs = inputs && !maker;
        step->inputs_at = maker ? maker->inputs_at : used;
        step->partials_at = used + (step->makes_inputs ? inputs : 0);
        schedule->scratch_bytes = pm_max(schedule->scratch_bytes, step->partials_at + partials);
        used = pm_round_up(step->partials_at + partials, PM_SCRATCH_ALIGNMENT);
    }
}

static bool has_phase(const pm_gpu_step *step, pm_phase phase) {
    switch (phase) {
    case PM_PHASE_LIST: return step->makes_inputs && step->sizes.list_bytes;
    case PM_PHASE_PREPARE: return step->makes_inputs && step->sizes.prepared_bytes;
    case PM_PHASE_REDUCE: return step->sizes.partial_bytes;
    default: return !step->is_fused;
    }
}

static void add_dispatches(pm_gpu_schedule *schedule, pm_gpu_wave *wave) {
    const pm_gpu_step *steps = &schedule->steps[wave->first_step];
    wave->first_dispatch = schedule->dispatch_count;
    for (pm_phase phase = 0; phase < PM_PHASES; phase++) {
        bool waits = true;
        for (const pm_gpu_step *step = steps; step < steps + wave->step_count; step++) {
            if (!has_phase(step, phase)) continue;
            schedule->dispatches[schedule->dispatch_count++] =
                (pm_gpu_dispatch){step, phase, waits};
            waits = false;
        }
    }
    wave->dispatch_count = schedule->dispatch_count - wave->first_dispatch;
}

pm_status pm_gpu_schedule_create(const pm_device *device, const pm_gpu_launcher *launcher,
                                 const pm_job *jobs, size_t count, pm_gpu_schedule *schedule,
                                 pm_error *error) {
    *schedule = (pm_gpu_schedule){.steps = calloc(count, sizeof(pm_gpu_step)),
                                  .dispatches = calloc(count, PM_PHASES * sizeof(pm_gpu_dispatch)),
                                  .waves = calloc(count, sizeof(pm_gpu_wave)),
                                  .step_count = count,
                                  .launches = calloc(count, launcher->launch_size)};
    if (!schedule->steps || !schedule->dispatches || !schedule->waves || !schedule->launches)
        return PM_NO_MEMORY(error, "a program's dispatches");
    for (size_t i = 0, launched = 0; i < count; i++) {
        pm_gpu_step *step = &schedule->steps[i];
        step->job = &jobs[i];
        step->is_fused = i < launched;
        if (step->is_fused) continue;
        launched = i + 1 + jobs[i].fused;
        step->launch = (char *)schedule->launches + i * launcher->launch_size;
        if (jobs[i].kind == PM_JOB_ENGINE) continue;
        const char *declined = launcher->plan(device, step->job, step->launch, &step->sizes);
        if (declined)
            return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "on %s, %s", device->backend->title,
                           declined);
    }
    arrange(&device->limits, launcher, schedule);
    for (size_t i = 0; i < schedule->wave_count; i++) add_dispatches(schedule, &schedule->waves[i]);
    return PM_OK;
}

void pm_gpu_schedule_free(pm_gpu_schedule *schedule) {
    free(schedule->steps);
    free(schedule->dispatches);
    free(schedule->waves);
    free(schedule->launches);
}

static uint64_t address_in(const pm_location *bindings, const pm_operand *operand) {
    return pm_address_of(pm_locate(bindings, operand->memory, operand->offset));
}

pm_gpu_addresses pm_gpu_step_addresses(const pm_gpu_step *step, const pm_location *bindings) {
    const pm_job *job = step->job;
    bool has_scratch = input_bytes(step) || step->sizes.partial_bytes;
    uint64_t scratch = has_scratch ? pm_address_of(bindings[PM_BINDING_SCRATCH]) : 0;
    return (pm_gpu_addresses){.w = pm_address_of(pm_locate(bindings, job->w.memory, job->w.offset)),
                              .x = address_in(bindings, &job->x),
                              .y = address_in(bindings, &job->y),
                              .bias = address_in(bindings, &job->bias),
                              .extra = address_in(bindings, &job->extra),
                              .ids = address_in(bindings, &job->ids),
                              .lists = scratch + step->inputs_at,
                              .prepared = scratch + step->inputs_at + step->sizes.list_bytes,
                              .partials = scratch + step->partials_at};
}

size_t pm_gpu_schedule_submission_end(const pm_gpu_schedule *schedule, size_t wave) {
    size_t end = wave + 1;
    while (end < schedule->wave_count && !schedule->waves[end].starts_submission) end++;
    return end;
}

void pm_gpu_schedule_share_time(const pm_gpu_schedule *schedule, size_t first, size_t end,
                                double seconds) {
    const pm_gpu_wave *last = &schedule->waves[end - 1];
    size_t first_step = schedule->waves[first].first_step;
    size_t count = last->first_step + last->step_count - first_step;
    const pm_job *jobs = schedule->steps[first_step].job;
    double estimated = 0;
    for (size_t i = 0; i < count; i++) estimated += jobs[i].estimated_seconds;
    for (size_t i = 0; i < count; i++)
        *jobs[i].measured_seconds = seconds * jobs[i].estimated_seconds / estimated;
}

bool pm_gpu_grid_part(const uint32_t grid[3], uint64_t limit, uint64_t index, uint32_t first[3],
                      uint32_t size[3]) {
    for (size_t axis = 0; axis < 3; axis++) {
        uint64_t parts = pm_divide_up(grid[axis], limit);
        if (parts == 0) return false;
        first[axis] = (uint32_t)(index % parts * limit);
        size[axis] = (uint32_t)pm_min(grid[axis] - first[axis], limit);
        index /= parts;
    }
    return index == 0;
}
