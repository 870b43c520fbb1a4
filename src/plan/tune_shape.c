#include "plan/tune_shape.h"

#include "core/numbers.h"
#include "core/views.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Where tiles change. An n between two steps takes the upper one's route, and so is no slower. */
static const uint64_t STEPS[] = {1,  2,  3,  4,   6,   8,   12,  16,  24,   32,
                                 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048};
/* The steps end where x and y would be larger, as they are for a vocabulary's logits. */
static const double MOST_STEP_BYTES = 320 << 20;
/* Beyond any device, and far from overflowing. */
static const double MOST_BYTES = 0x1p48;

static double operand_bytes(const pm_plan_key *key, uint64_t n) {
    return sizeof(float) * (double)n * (double)key->batch * (double)(key->m + key->k);
}

static pm_status read_key(const pm_tune_shape *shape, pm_plan_key *key, pm_error *error) {
    pm_weight_desc desc = {sizeof desc, .format = shape->format, .m = shape->m, .k = shape->k,
                           .count = shape->count};
    pm_shape checked;
    PM_TRY(pm_shape_read(&desc, &checked, error));
    if ((unsigned)shape->precision > PM_PRECISION_INT8)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "precision is %d; it must be a pm_precision",
                       (int)shape->precision);
    if (shape->unpacked && (shape->slots || !pm_scheme_is_dense(&checked.format.scheme)))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "an unpacked weight is of f32, f16 or bf16, and has no experts");
    PM_TRY(pm_size_check("slots", shape->slots, 0, error));
    *key = (pm_plan_key){.m = checked.m,
                         .k = checked.k,
                         .matrices = checked.count,
                         .batch = shape->slots ? shape->slots : checked.count,
                         .kind = shape->slots      ? PM_PLAN_EXPERTS
                                 : shape->unpacked ? PM_PLAN_UNPACKED
                                                   : PM_PLAN_PACKED,
                         .precision = shape->precision ? shape->precision : PM_PRECISION_INT8};
    snprintf(key->format, sizeof key->format, "%s", checked.format.name);
    return PM_OK;
}

static int compare_points(const void *a, const void *b) {
    uint64_t left = ((const pm_tune_point *)a)->n, right = ((const pm_tune_point *)b)->n;
    return (left > right) - (left < right);
}

/* Drops repeats. Each point covers the n down to the step or the point below it. */
static void set_intervals(pm_tune_task *task) {
    size_t kept = 0;
    uint64_t below = 0;
    qsort(task->points, task->count, sizeof *task->points, compare_points);
    for (size_t i = 0; i < task->count; i++) {
        uint64_t n = task->points[i].n;
        if (n == below) continue;
        for (size_t step = 0; step < PM_COUNT(STEPS) && STEPS[step] < n; step++)
            below = pm_max(below, STEPS[step]);
        task->points[kept++] = (pm_tune_point){n, {below + 1, n}};
        below = n;
    }
    task->count = kept;
}

pm_status pm_tune_task_read(const pm_tune_shape *theirs, pm_tune_task *task, pm_error *error) {
    pm_tune_shape shape;
    *task = (pm_tune_task){.points = NULL};
    PM_TRY(PM_READ_STRUCT(pm_tune_shape, &shape, theirs, error));
    PM_TRY(read_key(&shape, &task->key, error));
    if (!shape.tokens != !shape.token_count)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "set both of tokens and token_count, or neither");
    const uint64_t *tokens = shape.tokens ? shape.tokens : STEPS;
    size_t count = shape.tokens ? shape.token_count : PM_COUNT(STEPS);
    while (!shape.tokens && count > 1 &&
           operand_bytes(&task->key, STEPS[count - 1]) > MOST_STEP_BYTES)
        count--;
    task->points = calloc(count, sizeof *task->points);
    if (!task->points) return PM_NO_MEMORY(error, "a shape to tune");
    for (; task->count < count; task->count++) {
        uint64_t n = task->points[task->count].n = tokens[task->count];
        PM_TRY(pm_size_check("each of tokens", n, 1, error));
        if (operand_bytes(&task->key, n) > MOST_BYTES)
            return PM_FAIL(error, PM_ERROR_DEVICE_MEMORY,
                           "no device has the memory for x and y of %" PRIu64 " tokens", n);
    }
    set_intervals(task);
    /* From some hundred tokens on, more of them only add tiles. */
    pm_tune_point *last = &task->points[task->count - 1];
    if (!shape.tokens && last->n >= 256) last->covers.last = UINT64_MAX;
    return PM_OK;
}
