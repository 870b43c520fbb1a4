/* A device's routes, and which side of the boundary between vector and matrix each is on. */
#include "backends/metal/launch.h"

#include <stdio.h>

/* The first applies to every product. A matrix tile has 32 or 64 rows, and from 16 tokens up to as
 * many as rows. */
static const pm_mtl_tile TILES[] = {
    {PM_MTL_VECTOR, 16, 1, 4, 1},      {PM_MTL_VECTOR, 32, 1, 4, 1},
    {PM_MTL_VECTOR, 16, 1, 32, 1},     {PM_MTL_VECTOR, 32, 4, 1, 1},
    {PM_MTL_VECTOR, 32, 8, 4, 1},      {PM_MTL_VECTOR, 16, 4, 16, 1},
    {PM_MTL_VECTOR, 16, 16, 4, 1},

    {PM_MTL_ROWWISE, 4, 1, 1, 1},      {PM_MTL_ROWWISE, 4, 1, 2, 1},
    {PM_MTL_ROWWISE, 4, 4, 1, 1},      {PM_MTL_ROWWISE, 4, 4, 2, 1},

    {PM_MTL_MATRIX_F16, 64, 64, 1, 1}, {PM_MTL_MATRIX_F16, 64, 32, 1, 1},
    {PM_MTL_MATRIX_F16, 64, 16, 1, 1}, {PM_MTL_MATRIX_F16, 64, 32, 1, 4},
    {PM_MTL_MATRIX_F16, 64, 16, 1, 4}, {PM_MTL_MATRIX_F16, 32, 32, 1, 16},

    {PM_MTL_MATRIX_F32, 64, 32, 1, 1}, {PM_MTL_MATRIX_F32, 32, 32, 1, 8},
};
_Static_assert(PM_COUNT(TILES) <= PM_MTL_MOST_ROUTES, "the device has room for every route");

static const char *count_work(const pm_mtl_device *device, const pm_mtl_tile *tile,
                              const pm_job *job, pm_work *work) {
    pm_mtl_launch launch;
    const char *declined = pm_mtl_launch_plan(device, tile, job, &launch);
    if (!declined) pm_mtl_launch_work(tile, job, &launch, work);
    return declined;
}

/* The estimate of the first route of that function that applies, or else 0. Both functions that
 * this is asked for meet every precision. */
static double first_estimate(const pm_mtl_device *device, pm_mtl_function function,
                             const pm_job *job) {
    for (size_t i = 0; i < device->base.route_count; i++) {
        const pm_mtl_tile *tile = device->routes[i].parameters;
        pm_work work;
        if (tile->function == function && !count_work(device, tile, job, &work))
            return pm_estimate_seconds(&device->base.rates, &work);
    }
    return 0;
}

/* The rates are guesses, so a table says where the matrix kernel takes over. A route on the wrong
 * side of it is charged a rival's time on top of its own. It then never wins by estimate, but it
 * keeps its rank in its family, and tuning still tries it. */
static const char *assess(const pm_device *base, const pm_route *route, const pm_job *job,
                          pm_work *work) {
    const pm_mtl_device *device = (const pm_mtl_device *)base;
    const char *declined = count_work(device, route->parameters, job, work);
    if (declined || job->ids.memory || pm_scheme_is_dense(&job->w.scheme)) return declined;
    bool wants_matrix = job->n >= pm_mtl_boundary(device->chip, &job->w.scheme, job->m, job->k);
    if (wants_matrix == pm_mtl_is_matrix(route->parameters)) return NULL;
    double rival = first_estimate(device, wants_matrix ? PM_MTL_MATRIX_F32 : PM_MTL_VECTOR, job);
    work->passes += rival / base->rates.pass_seconds;
    return NULL;
}

/* Tiles of one kernel that divide k alike give a token the same bits. */
static pm_route route_for(const pm_mtl_tile *tile) {
    static const char *const families[] = {[PM_MTL_VECTOR] = "vector",
                                           [PM_MTL_ROWWISE] = "rowwise",
                                           [PM_MTL_MATRIX_F16] = "matrix_f16",
                                           [PM_MTL_MATRIX_F32] = "matrix_f32"};
    pm_route route = {.family = families[tile->function],
                      .precision =
                          tile->function == PM_MTL_MATRIX_F16 ? PM_PRECISION_F16 : PM_PRECISION_F32,
                      .summation = tile->warps_k | tile->splits << 8 | tile->function << 16,
                      .assess = assess,
                      .parameters = tile};
    bool is_matrix = pm_mtl_is_matrix(tile);
    snprintf(route.name, sizeof route.name, "%s_r%u_t%u_%c%u", route.family, tile->rows,
             tile->tokens, is_matrix ? 's' : 'w',
             is_matrix ? tile->splits : tile->warps_k * SIMD_LANES);
    return route;
}

static uint64_t features_needed(const pm_mtl_tile *tile) {
    if (pm_mtl_is_matrix(tile)) return PM_FEATURE_MATRIX;
    return tile->function == PM_MTL_ROWWISE ? PM_FEATURE_SUBGROUP : 0;
}

pm_status pm_mtl_routes_open(pm_mtl_device *device, pm_error *error) {
    enum { PLAIN_LOCAL_BYTES = 4096 };
    pm_device *base = &device->base;
    if (base->limits.threads < SIMD_LANES || base->limits.shared < PLAIN_LOCAL_BYTES)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "the limits leave no kernel: the plain one needs %u threads and %d bytes of "
                       "shared memory",
                       SIMD_LANES, PLAIN_LOCAL_BYTES);
    base->routes = device->routes;
    for (const pm_mtl_tile *tile = TILES; tile < TILES + PM_COUNT(TILES); tile++) {
        if (!(features_needed(tile) & ~device->features))
            device->routes[base->route_count++] = route_for(tile);
    }
    return PM_OK;
}
