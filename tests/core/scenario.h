/* The problems of `packmul check`, staged in a fixture and judged by the command's float64 rules.
 */
#ifndef PM_TESTS_CORE_SCENARIO_H
#define PM_TESTS_CORE_SCENARIO_H

#include "core/numbers.h"
#include "problem/verdict.h"
#include "spy.h"

/* Its defaults differ here. With no format, W is unpacked and of the type of `w`. The precision is
 * f32, some ids name no expert, and each buffer ends with its operand. */
typedef problem scenario;

/* The fixture owns what it points to. */
typedef struct staged {
    pm_product product;
    inputs data;
    matrices weight, gate;
    resident packed_weight, packed_gate;
} staged;

staged scenario_stage(fixture *f, scenario plan);
void scenario_verify(fixture *f, const staged *run);
/* Stages, multiplies and verifies. */
void scenario_check(fixture *f, scenario plan);

/* Any form, of sizes that suit allocations from 8 KiB up. */
scenario scenario_random(uint64_t seed);

#endif
