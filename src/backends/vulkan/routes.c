/* The list of routes. tile.h says how to read their names. */
#include "backends/vulkan/launch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first is the plain one, which applies to every product on every device. */
static const char built_in[] =
    "vector_f32.1x1.1x1x1.w1x0,vector_f32.1x1.1x1x8.w2x0,vector_f32.2x4.1x1x8.w1x0,"
    "vector_f32.1x4.1x1x4.w1x0.k4,"
    "vector_i8.1x1.1x1x16.w4x0,vector_i8.2x2.1x1x8.w4x0,rowwise.1x1.1x1x8.w1x0,"
    "tiled_f32.4x4.16x16x1.w1x1,tiled_i8.4x4.16x16x1.w1x1,"
    "fragment.2x2.1x1x16.w2x4,fragment.2x4.1x1x16.w2x8,fragment.2x8.1x1x8.w2x8,"
    "fragment.4x8.4x1x2.w1x2,direct.2x1.1x1x16.w2x2,"
    "direct_f16.1x1.2x1x2.w1x1,fragment.1x1.2x2x2.w1x1,"
    "staged.1x1.2x2x2.w1x0,staged_direct.1x1.2x1x2.w1x0";

static const char *assess(const pm_device *base, const pm_route *route, const pm_job *job,
                          pm_work *work) {
    const pm_vk_device *device = (const pm_vk_device *)base;
    pm_vk_launch launch;
    const char *declined = pm_vk_launch_plan(device, route->parameters, job, &launch);
    return declined ? declined : pm_vk_launch_work(device, route->parameters, job, &launch, work);
}

static bool is_listed(const pm_vk_device *device, const char *name) {
    for (size_t i = 0; i < device->base.route_count; i++) {
        if (strcmp(device->routes[i].name, name) == 0) return true;
    }
    return false;
}

/* Adds those of the names that the device can run, and logs the others at `level`. */
static pm_status add_routes(pm_vk_device *device, const char *names, pm_log_level level,
                            pm_error *error) {
    for (size_t length; *names; names += length + (names[length] == ',')) {
        length = strcspn(names, ",");
        pm_route *route = &device->routes[device->base.route_count];
        pm_vk_tile *tile = &device->tiles[device->base.route_count];
        snprintf(route->name, sizeof route->name, "%.*s", (int)length, names);
        if (!length || is_listed(device, route->name)) continue;
        const char *obstacle;
        PM_TRY(pm_vk_tile_read(device, route->name, tile, &obstacle, error));
        if (obstacle) {
            pm_log(&device->base.settings->log, level, "no route %s: %s", route->name, obstacle);
            continue;
        }
        route->family = tile->family->name;
        route->precision = tile->family->precision;
        route->assess = assess;
        route->parameters = tile;
        device->base.route_count++;
    }
    return PM_OK;
}

static size_t count_names(const char *names) {
    size_t count = 1;
    for (; *names; names++) count += *names == ',';
    return count;
}

pm_status pm_vk_routes_open(pm_vk_device *device, pm_error *error) {
    const char *extra = getenv("PACKMUL_VULKAN_ROUTES");
    if (!extra) extra = "";
    size_t most = count_names(built_in) + count_names(extra);
    device->base.routes = device->routes = calloc(most, sizeof *device->routes);
    device->tiles = calloc(most, sizeof *device->tiles);
    if (!device->routes || !device->tiles)
        return pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, "list the routes", error);
    PM_TRY(add_routes(device, built_in, PM_LOG_DEBUG, error));
    if (device->base.route_count == 0 || strstr(built_in, device->routes[0].name) != built_in)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "the limits leave no kernel: the plain one needs %u threads and 2 KiB of "
                       "shared memory",
                       STEP_SLOTS);
    return add_routes(device, extra, PM_LOG_WARNING, error);
}
