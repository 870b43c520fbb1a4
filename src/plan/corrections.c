#include "plan/corrections.h"

#include "formats/format.h"

#include <math.h>

const pm_table pm_tables[] = {
#include "plan/tables/all.inc"
    {.backend = NULL}};

const pm_table *pm_table_for(const pm_table *tables, const char *backend,
                             const char *architecture) {
    const pm_table *found = NULL;
    size_t longest = strcspn(architecture, "-");
    /* The name that starts most alike wins, if it has at least the vendor and its hyphen. */
    for (const pm_table *table = tables; table->backend; table++) {
        if (strcmp(table->backend, backend) != 0) continue;
        if (strcmp(table->architecture, architecture) == 0) return table;
        size_t alike = 0;
        while (table->architecture[alike] == architecture[alike]) alike++;
        if (alike > longest) longest = alike, found = table;
    }
    return found;
}

/* Places a product in a space where doubling a size is a step of 1. Another kind of weight runs
 * other code, so it is a step of 2. An x of 16 bits is half a step, which lets cases in f32 stand
 * in where a table has no other. */
static void locate(const pm_scheme *scheme, double m, double n, double k, double batch,
                   double experts, bool has_16_bit_x, float features[PM_FEATURES]) {
    double matrices = experts ? experts * (1 - pow(1 - 1 / experts, n * batch)) : batch;
    const double place[PM_FEATURES] = {log2(m * matrices),
                                       log2(n * batch / matrices),
                                       log2(k),
                                       2 * log2(scheme->bits),
                                       2 * (scheme->code == PM_CODE_TABLE),
                                       2 * pm_scheme_is_dense(scheme),
                                       2 * (experts > 0),
                                       0.5 * has_16_bit_x};
    for (size_t i = 0; i < PM_FEATURES; i++) features[i] = (float)place[i];
}

void pm_corrections_open(pm_corrections *corrections, const pm_device *device,
                         const pm_table *table) {
    memset(corrections, 0, sizeof *corrections);
    if (!table) return;
    corrections->cases = table->cases;
    for (const pm_table_case *c = table->cases; c->format && corrections->count < PM_MOST_CASES;
         c++) {
        pm_format format;
        if (pm_format_parse(c->format, &format, NULL) != PM_OK) break;
        locate(&format.scheme, c->m, c->n, c->k, c->experts ? c->used : c->batch, c->experts,
               c->x_type != PM_F32, corrections->features[corrections->count++]);
        corrections->has_16_bit_x |= c->x_type != PM_F32;
    }
    for (size_t i = 0; i < device->route_count && i < PM_MOST_CORRECTED_ROUTES; i++) {
        for (uint16_t j = 0; table->routes[j]; j++) {
            if (strcmp(table->routes[j], device->routes[i].name) == 0)
                corrections->columns[i] = j + 1;
        }
    }
}

pm_neighbors pm_neighbors_of(const pm_corrections *corrections, const pm_job *job) {
    pm_neighbors found = {.corrections = corrections};
    if (!corrections || !corrections->count) return found;
    float here[PM_FEATURES];
    locate(&job->w.scheme, (double)pm_job_rows(job), (double)job->n, (double)job->k,
           (double)job->batch, job->ids.memory ? (double)job->w.count : 0,
           corrections->has_16_bit_x && job->x.type != PM_F32, here);
    for (size_t i = 0; i < corrections->count; i++) {
        /* Starting above 0 keeps the weight of a measured case finite. */
        float square = 0.05f;
        const float *there = corrections->features[i];
        for (size_t j = 0; j < PM_FEATURES; j++)
            square += (here[j] - there[j]) * (here[j] - there[j]);
        /* The weight falls steeply, or many distant cases would outvote a near one. */
        struct pm_neighbor next = {corrections->cases[i].percents, 1 / (square * square)};
        if (next.weight <= found.nearest[PM_NEIGHBORS - 1].weight) continue;
        size_t at = found.count < PM_NEIGHBORS ? found.count++ : PM_NEIGHBORS - 1;
        for (; at > 0 && found.nearest[at - 1].weight < next.weight; at--)
            found.nearest[at] = found.nearest[at - 1];
        found.nearest[at] = next;
    }
    return found;
}

/* Returns 0 if no neighbor has the column. */
static double mean_of(const pm_neighbors *neighbors, size_t column) {
    double sum = 0, weights = 0;
    for (size_t i = 0; i < neighbors->count; i++) {
        const struct pm_neighbor *each = &neighbors->nearest[i];
        sum += (double)each->weight * each->percents[column];
        weights += each->percents[column] ? each->weight : 0;
    }
    return weights > 0 ? sum / weights / 100 : 0;
}

double pm_correction(const pm_neighbors *neighbors, size_t route) {
    if (!neighbors->count) return 1;
    size_t column = route < PM_MOST_CORRECTED_ROUTES ? neighbors->corrections->columns[route] : 0;
    double own = mean_of(neighbors, column);
    return own > 0 ? own : mean_of(neighbors, 0);
}
