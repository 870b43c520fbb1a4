/* The cost model's estimates for an H100, on a machine without one. fit_slowdowns.py runs it.
 *
 * Each line of the input is `route format m n k batch experts used unpacked`, as `packmul bench`
 * has them, and then a pm_input_rounding if x is rounded. Each line of the output is two times in
 * microseconds: the part that the route's slowdown leaves alone, and the part that it multiplies.
 */
#include "backends/vulkan/defaults.h"
#include "backends/vulkan/launch.h"
#include "formats/format.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Of the elements' order, the cost model reads only the counts. */
static void describe_h100(pm_vk_device *device) {
    device->base.description.kind = PM_DEVICE_DISCRETE_GPU;
    device->base.description.subgroup_size = 32;
    device->base.limits = (pm_limits){.shared = 48 << 10, .threads = 1024};
    device->physical = (pm_vk_physical){.description = device->base.description,
                                        .features = PM_FEATURE_MATRIX | PM_FEATURE_INTEGER_DOT |
                                                    PM_FEATURE_SUBGROUP,
                                        .vendor = 0x10de,
                                        .device_id = 0x2330,
                                        .fragment = {.rows = 16, .tokens = 8, .depth = 16}};
    device->order = (pm_vk_fragment_order){.columns = 4, .weights.lines = 2, .tokens.lines = 1};
    device->base.rates = pm_vk_defaults_for(&device->physical).rates;
}

static pm_job read_job(const pm_scheme *scheme, char *numbers) {
    static pm_memory stand_in;
    enum { M, N, K, BATCH, EXPERTS_THERE, EXPERTS_USED, UNPACKED, ROUNDING_OF_X, FIELDS };
    uint64_t field[FIELDS];
    for (size_t i = 0; i < FIELDS; i++) field[i] = strtoull(numbers, &numbers, 10);
    uint64_t m = field[M], n = field[N], k = field[K], row_bytes = k * scheme->bits / 8;
    pm_job job = {.m = m,
                  .n = n,
                  .k = k,
                  .batch = field[BATCH],
                  .w = {.count = field[BATCH],
                        .row_bytes = row_bytes,
                        .matrix_bytes = m * row_bytes,
                        .scheme = *scheme,
                        .packed = !field[UNPACKED]},
                  .x = {.row_stride = k, .batch_stride = n * k, .type = PM_F32},
                  .y = {.row_stride = m, .batch_stride = n * m, .type = PM_F32},
                  .x_rounded = (pm_input_rounding)field[ROUNDING_OF_X]};
    if (!field[EXPERTS_THERE]) return job;
    job.w.count = field[EXPERTS_THERE];
    job.batch = job.ids.row_stride = field[EXPERTS_USED];
    job.ids.memory = &stand_in;
    job.x.batch_stride = 0;
    return job;
}

/* Returns why there is no estimate, or NULL. */
static const char *print_estimate(const pm_vk_device *device, char *line, pm_error *error) {
    char route[48], format_name[48];
    int numbers_at;
    if (sscanf(line, "%47s %47s%n", route, format_name, &numbers_at) != 2) return "it is too short";
    pm_format format;
    pm_vk_tile tile;
    const char *obstacle;
    if (pm_format_parse(format_name, &format, error) != PM_OK ||
        pm_vk_tile_read(device, route, &tile, &obstacle, error) != PM_OK)
        return error->message;
    pm_job job = read_job(&format.scheme, line + numbers_at);
    if (!job.m || !job.n || !job.k || !job.batch) return "a size is missing";
    pm_vk_launch launch;
    pm_work work = {0};
    if (!obstacle) obstacle = pm_vk_launch_plan(device, &tile, &job, &launch);
    if (!obstacle) obstacle = pm_vk_launch_work(device, &tile, &job, &launch, &work);
    if (obstacle) return obstacle;
    double once = 1e6 * pm_estimate_seconds(&device->base.rates, &work);
    work.slowdown *= 2;
    double scaled = 1e6 * pm_estimate_seconds(&device->base.rates, &work) - once;
    printf("%.9g %.9g\n", once - scaled, scaled);
    return NULL;
}

int main(void) {
    static pm_vk_device device;
    describe_h100(&device);
    for (char line[256]; fgets(line, sizeof line, stdin);) {
        pm_error error;
        const char *problem = print_estimate(&device, line, &error);
        if (!problem) continue;
        fprintf(stderr, "no estimate, since %s: %s", problem, line);
        return 1;
    }
    return 0;
}
