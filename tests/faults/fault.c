#include "fault.h"

static _Thread_local fault plan;
static _Thread_local const char *victim;

void fault_plan(fault planned) {
    plan = planned;
    victim = NULL;
}

void fault_end(void) { plan.site = NO_FAULT; }

bool fault_strikes(fault_site site, const char *call) {
    if (site != plan.site || (victim && !plan.lasts)) return false;
    if (plan.calls_before > 0) {
        plan.calls_before--;
        return false;
    }
    if (!victim) victim = call;
    return true;
}

const char *fault_victim(void) { return victim; }
