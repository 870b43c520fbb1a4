/* Timing a trial's candidates at one n, and deciding whether one beats the default. */
#ifndef PM_PLAN_RACE_H
#define PM_PLAN_RACE_H

#include "plan/trial.h"

enum { PM_MOST_RUNNERS = 32, PM_RACE_ROUNDS = 5 };

typedef struct pm_runner {
    const pm_route *route;
    double estimate;
    double seconds; /* of one product; NaN if it did not run, or was wrong */
    pm_recording *recording;
    double samples[PM_RACE_ROUNDS];
    size_t sample_count;
} pm_runner;

/* What races share. */
typedef struct pm_track {
    double last_run;       /* when the device last worked, by pm_now() */
    double warmup_seconds; /* of work after a pause */
    bool cold;
    bool (*cancelled)(void *user);
    void *user;
} pm_track;

typedef struct pm_race {
    uint64_t n;
    pm_runner runners[PM_MOST_RUNNERS]; /* the default, then the others from the most promising */
    size_t count;
    size_t winner; /* `count` if none was right */
} pm_race;

/* Adds the route, unless it is there or the race is full. */
void pm_race_enter(pm_race *race, const pm_route *route, double estimate);
/* It aims to take `allowance` seconds, by shorter samples and by leaving the last runners out. */
pm_status pm_race_run(pm_race *race, const pm_trial *trial, pm_track *track, double allowance,
                      pm_error *error);

#endif
