/* A device's routes: those of defaults.c that it can run, and any from the environment. */
#include "backends/vulkan/defaults.h"
#include "backends/vulkan/launch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

/* Routes with the same result here give a token the same bits. Those depend on how k is divided and
 * on the decoding, so tiles for matrix units that agree on both agree on the bits. In the other
 * kernels the compiler may fuse differently for each tile. */
static uint64_t summation_of(const pm_vk_tile *tile, size_t index) {
    const pm_vk_kernel *kernel = &tile->kernel;
    if (!pm_vk_uses_matrix_units(tile->family)) return (uint64_t)(index + 1) << 32;
    uint32_t k_tile = VALUE(K_PARTITIONS) * VALUE(SPLIT_K) > 1 ? VALUE(K_TILE_STEPS) : 0;
    return VALUE(K_PARTITIONS) | k_tile << 8 | VALUE(SPLIT_K) << 16 | VALUE(EXACT) << 24;
}

/* If the device cannot run the route, this logs the reason at `level` and leaves the route out. */
static pm_status add_route(pm_vk_device *device, const char *name, pm_log_level level,
                           pm_error *error) {
    if (is_listed(device, name)) return PM_OK;
    size_t index = device->base.route_count;
    pm_vk_tile *tile = &device->tiles[index];
    const char *obstacle;
    PM_TRY(pm_vk_tile_read(device, name, tile, &obstacle, error));
    if (obstacle) {
        pm_log(&device->base.settings->log, level, "no route %s: %s", name, obstacle);
        return PM_OK;
    }
    pm_route *route = &device->routes[device->base.route_count++];
    *route = (pm_route){.family = tile->family->name,
                        .precision = tile->family->precision,
                        .summation = summation_of(tile, index),
                        .assess = assess,
                        .parameters = tile};
    snprintf(route->name, sizeof route->name, "%s", name);
    return PM_OK;
}

static pm_status add_listed(pm_vk_device *device, const char *const *names, pm_error *error) {
    for (; *names; names++) PM_TRY(add_route(device, *names, PM_LOG_DEBUG, error));
    return PM_OK;
}

static pm_status add_named(pm_vk_device *device, const char *names, pm_error *error) {
    for (size_t length; *names; names += length + (names[length] == ',')) {
        length = strcspn(names, ",");
        char name[sizeof device->routes->name];
        snprintf(name, sizeof name, "%.*s", (int)length, names);
        if (length) PM_TRY(add_route(device, name, PM_LOG_WARNING, error));
    }
    return PM_OK;
}

static size_t count_listed(const char *const *names) {
    size_t count = 0;
    while (names[count]) count++;
    return count;
}

pm_status pm_vk_routes_open(pm_vk_device *device, pm_error *error) {
    const char *extra = getenv("PACKMUL_VULKAN_ROUTES");
    if (!extra) extra = "";
    const char *const *matrix = device->order.columns == 1      ? pm_vk_smallest_matrix_routes
                                : device->order.tokens.sets > 1 ? pm_vk_intel_matrix_routes
                                                                : pm_vk_matrix_routes;
    size_t most = count_listed(pm_vk_scalar_routes) + count_listed(matrix) + 1;
    for (const char *at = extra; *at; at++) most += *at == ',';
    device->base.routes = device->routes = calloc(most, sizeof *device->routes);
    device->tiles = calloc(most, sizeof *device->tiles);
    if (!device->routes || !device->tiles)
        return pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, "list the routes", error);

    device->base.rates = pm_vk_rates(&device->physical);
    PM_TRY(add_listed(device, pm_vk_scalar_routes, error));
    if (!is_listed(device, pm_vk_scalar_routes[0]))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "the limits leave no kernel: the plain one needs %u threads and 2 KiB of "
                       "shared memory",
                       WARP_THREADS);
    if (pm_vk_has(device, PM_FEATURE_MATRIX)) PM_TRY(add_listed(device, matrix, error));
    return add_named(device, extra, error);
}
