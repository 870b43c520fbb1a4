#include "backends/cpu/schedule.h"

#include "core/numbers.h"

pm_schedule pm_schedule_make(size_t units, size_t threads, size_t least, size_t most) {
    pm_schedule made = {.units = units, .threads = threads, .least = least};
    size_t size = least;
    for (; units > threads * size && 2 * size <= most; size *= 2, made.doublings++)
        units -= threads * size;
    made.tasks = made.doublings * threads + pm_divide_up(units, size);
    return made;
}

size_t pm_schedule_start(const pm_schedule *schedule, size_t task) {
    size_t later = schedule->tasks - task, threads = schedule->threads;
    size_t doublings = pm_min(later / threads, schedule->doublings);
    size_t size = schedule->least << doublings;
    size_t left = threads * (size - schedule->least) + (later - doublings * threads) * size;
    return schedule->units - pm_min(left, schedule->units);
}
