/* The GPUs' scheduler, on launches that are nothing but sizes. */
#include "backends/gpu/schedule.h"
#include "support/fixture.h"

#include <stdio.h>
#include <string.h>

static pm_memory x, other_x;

/* A job's m, n and k stand for the bytes of its lists, its prepared x and its partial sums. */
static const char *plan(const pm_device *device, const pm_job *job, void *launch,
                        pm_scratch_sizes *sizes) {
    (void)device;
    *sizes = *(pm_scratch_sizes *)launch = (pm_scratch_sizes){job->m, job->n, job->k};
    return job->kind == PM_JOB_PRODUCT ? NULL : "it is no product";
}

static bool prepare_alike(const void *launch, const void *other) {
    const pm_scratch_sizes *a = launch, *b = other;
    return a->list_bytes == b->list_bytes && a->prepared_bytes == b->prepared_bytes;
}

static const pm_gpu_launcher sharing = {sizeof(pm_scratch_sizes), plan, prepare_alike};
static const pm_gpu_launcher unsharing = {sizeof(pm_scratch_sizes), plan, NULL};
static const pm_backend backend = {.title = "Paper"};
static const pm_device device = {.backend = &backend,
                                 .limits = {.allocation = 4096, .submit_microseconds = 1000}};

/* `expected` has a word for each dispatch: its phase's initial, its job, and for the main one the
 * places of inputs and partial sums. "|" is a barrier, and "#" one that starts a submission. */
static void assert_schedule(const pm_gpu_launcher *launcher, const pm_job *jobs, size_t count,
                            const char *expected, uint64_t scratch_bytes) {
    pm_gpu_schedule schedule;
    assert_int_equal(pm_gpu_schedule_create(&device, launcher, jobs, count, &schedule, NULL),
                     PM_OK);
    char text[512] = "";
    size_t submissions = 0;
    for (size_t first = 0; first < schedule.wave_count; submissions++) {
        size_t end = pm_gpu_schedule_submission_end(&schedule, first);
        size_t start = schedule.waves[first].first_dispatch;
        const pm_gpu_wave *last = &schedule.waves[end - 1];
        for (size_t i = start; i < last->first_dispatch + last->dispatch_count; i++) {
            const pm_gpu_dispatch *dispatch = &schedule.dispatches[i];
            const pm_gpu_step *step = dispatch->step;
            const char *barrier = !dispatch->waits ? "" : i == start ? " #" : " |";
            char places[48] = "";
            if (dispatch->phase == PM_PHASE_MAIN)
                snprintf(places, sizeof places, "@%d,%d", (int)step->inputs_at,
                         (int)step->partials_at);
            size_t used = strlen(text);
            snprintf(text + used, sizeof text - used, "%s %c%d%s", barrier, "LPMR"[dispatch->phase],
                     (int)(step->job - jobs), places);
        }
        first = end;
    }
    assert_string_equal(text + 1, expected);
    assert_int_equal(schedule.submission_count, submissions);
    assert_int_equal(schedule.scratch_bytes, scratch_bytes);
    pm_gpu_schedule_free(&schedule);
}

static void independent_jobs_share_their_barriers(void **state) {
    (void)state;
    const pm_job jobs[] = {{.waits = true, .m = 256, .n = 100, .k = 8, .x.memory = &x},
                           {.x.memory = &x},
                           {.n = 100, .k = 8, .x.memory = &other_x}};
    assert_schedule(&sharing, jobs, 3, "# L0 | P0 P2 | M0@0,512 M1@768,768 M2@768,1024 | R0 R2",
                    1032);
}

static void one_x_is_prepared_once_in_a_call(void **state) {
    (void)state;
    pm_job jobs[] = {{.waits = true, .n = 256, .x.memory = &x},
                     {.n = 256, .x.memory = &x},
                     {.waits = true, .n = 256, .x.memory = &x},
                     {.waits = true, .n = 256, .x.memory = &x, .call = 1}};
    assert_schedule(&sharing, jobs, 4, "# P0 | M0@0,256 M1@0,256 | M2@0,256 | P3 | M3@0,256", 256);
    assert_schedule(&unsharing, jobs, 3, "# P0 P1 | M0@0,256 M1@256,512 | P2 | M2@0,256", 512);
    jobs[1].x.offset = 64;
    assert_schedule(&sharing, jobs, 2, "# P0 P1 | M0@0,256 M1@256,512", 512);
}

static void full_scratch_is_used_again_after_a_barrier(void **state) {
    (void)state;
    const pm_job jobs[] = {
        {.waits = true, .n = 256, .k = 2048}, {.k = 1024}, {.n = 256, .k = 1024}};
    assert_schedule(&sharing, jobs, 3, "# P0 | M0@0,256 M1@2304,2304 | R0 R1 | P2 | M2@0,256 | R2",
                    3328);
}

static void long_work_takes_several_submissions(void **state) {
    (void)state;
    const pm_job jobs[] = {
        {.waits = true, .n = 256, .estimated_seconds = 6e-4},
        {.n = 256, .estimated_seconds = 6e-4},
        {.kind = PM_JOB_ENGINE, .waits = true, .call = 1, .estimated_seconds = 3e-4}};
    assert_schedule(&sharing, jobs, 3, "# P0 | M0@0,256 # M1@0,256 | M2@0,0", 256);
}

static void jobs_share_a_time_as_their_estimates_do(void **state) {
    (void)state;
    double times[3] = {0};
    const pm_job jobs[] = {
        {.waits = true, .estimated_seconds = 0x4p-20, .measured_seconds = &times[0]},
        {.waits = true, .estimated_seconds = 0x1p-20, .measured_seconds = &times[1]},
        {.estimated_seconds = 0x3p-20, .measured_seconds = &times[2]}};
    pm_gpu_schedule schedule;
    assert_int_equal(pm_gpu_schedule_create(&device, &sharing, jobs, 3, &schedule, NULL), PM_OK);
    pm_gpu_schedule_share_time(&schedule, 1, 2, 8);
    assert_true(times[0] == 0 && times[1] == 2 && times[2] == 6);
    pm_gpu_schedule_share_time(&schedule, 0, 2, 8);
    assert_true(times[0] == 4 && times[1] == 1 && times[2] == 3);
    pm_gpu_schedule_free(&schedule);
}

static void a_job_that_cannot_run_is_named(void **state) {
    (void)state;
    pm_gpu_schedule schedule;
    pm_error error;
    const pm_job job = {.kind = PM_JOB_COPY};
    assert_int_equal(pm_gpu_schedule_create(&device, &sharing, &job, 1, &schedule, &error),
                     PM_ERROR_UNSUPPORTED);
    assert_string_equal(error.message, "on Paper, it is no product");
    pm_gpu_schedule_free(&schedule);
}

static void the_parts_of_a_grid_cover_it_once(void **state) {
    (void)state;
    const uint32_t grid[3] = {7, 3, 4};
    uint32_t first[3], size[3], parts = 0;
    unsigned char visits[7 * 3 * 4] = {0};
    for (; pm_gpu_grid_part(grid, 3, parts, first, size); parts++) {
        for (size_t axis = 0; axis < 3; axis++) {
            assert_in_range(size[axis], 1, 3);
            assert_true(first[axis] + size[axis] <= grid[axis]);
        }
        for (uint32_t i = 0; i < size[0] * size[1] * size[2]; i++) {
            uint32_t row = i / size[0];
            visits[((first[2] + row / size[1]) * 3 + first[1] + row % size[1]) * 7 + first[0] +
                   i % size[0]]++;
        }
    }
    assert_int_equal(parts, 6);
    for (size_t i = 0; i < sizeof visits; i++) assert_int_equal(visits[i], 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(independent_jobs_share_their_barriers),
        cmocka_unit_test(one_x_is_prepared_once_in_a_call),
        cmocka_unit_test(full_scratch_is_used_again_after_a_barrier),
        cmocka_unit_test(long_work_takes_several_submissions),
        cmocka_unit_test(jobs_share_a_time_as_their_estimates_do),
        cmocka_unit_test(a_job_that_cannot_run_is_named),
        cmocka_unit_test(the_parts_of_a_grid_cover_it_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
