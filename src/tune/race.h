/* Timing a trial's candidates at one n, and deciding whether one beats the default. */
#ifndef PM_TUNE_RACE_H
#define PM_TUNE_RACE_H

#include "runtime/trial.h"
#include "tune/timer.h"

enum { PM_MOST_RUNNERS = 32, PM_RACE_ROUNDS = 5 };

typedef struct pm_runner {
    const pm_route *route;
    double estimate;
    double seconds; /* of one product; NaN if it did not run, or was wrong */
    pm_timer timer;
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

/* Enters the default, the best several by estimate and the best of each family, at race->n. */
pm_status pm_candidates_enter(pm_race *race, const pm_trial *trial, pm_error *error);
/* Learns from the `count` races at smaller n that precede `race` in its array: the last winner runs
 * early, and a family that was far behind stays out unless its estimate has gained on the rest. */
void pm_candidates_revise(pm_race *race, size_t count, const pm_trial *trial);
/* Enters the route if it applies. */
void pm_candidates_invite(pm_race *race, const pm_trial *trial, const pm_route *route);

#endif
