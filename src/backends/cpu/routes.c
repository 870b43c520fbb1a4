/* The CPU's routes, and what each would cost. A lane operation is one vector multiplication here,
 * with whatever runs beside it: half a cycle. */
#include "backends/cpu/product.h"
#include "backends/reference/reference.h"
#include "core/numbers.h"

#include <math.h>

enum { BY_REFERENCE = 1, BY_INTEGERS, BY_SHORTS, BY_COLUMNS, BY_DOTS };

static const char *decline(pm_kernel kernel, const pm_job *job) {
    const pm_scheme *scheme = &job->w.scheme;
    if (kernel <= PM_KERNEL_INTEGER_PANEL && scheme->code > PM_CODE_TABLE)
        return "the weights are not integers";
    if ((kernel == PM_KERNEL_FLOAT_VECTOR || kernel == PM_KERNEL_SHORT_PANEL) &&
        !(job->w.packed && pm_scheme_is_dense(scheme)))
        return "the weights are not packed plain floats";
    return NULL;
}

/* Lane operations for one weight: once for each block, and again for each of its items. */
typedef struct price {
    double block, item;
} price;

static price price_of(const pm_cpu_kernels *kernels, pm_kernel kernel, const pm_cpu_form *form,
                      const pm_job *job) {
    const pm_scheme *scheme = &form->scheme;
    double integer = (form->in_subblocks ? 1.35 : 1) / kernels->integer_macs;
    double decoding = 1.5 / kernels->integer_macs, real = 1 / kernels->float_macs;
    double expanding =
        !job->w.packed ? kernels->transposing_ops : (pm_scheme_is_dense(scheme) ? 2 : 5) * real;
    switch (kernel) {
    case PM_KERNEL_INTEGER_VECTOR: return (price){decoding / 2, integer + decoding};
    case PM_KERNEL_INTEGER_PANEL: return (price){2.2 * decoding, integer};
    case PM_KERNEL_SHORT_PANEL: return (price){0.45, 0.08};
    case PM_KERNEL_FLOAT_VECTOR: return (price){0, 3 * real};
    case PM_KERNEL_FLOAT_PANEL: return (price){expanding + 2 * real, real};
    default: break;
    }
    if (!job->w.packed) return (price){0, 3 * real};
    return (price){(scheme->code == PM_CODE_F32 ? 0 : PM_TILE_ROWS * expanding) + 3, 2 * real};
}

static const char *assess(const pm_device *device, const pm_route *route, const pm_job *job,
                          pm_work *work) {
    const pm_cpu_method *method = route->parameters;
    const char *declined = decline(method->kernel, job);
    if (declined) return declined;
    /* It depends on the threads, as the estimate must not: see guess_rates(). */
    const pm_cpu_method fitted = pm_cpu_fit_method(device, route, job);
    double items = (double)(job->n * job->batch), count = (double)job->w.count;
    double matrices = job->ids.memory ? count * (1 - pow(1 - 1 / count, items))
                                      : (double)pm_divide_up(job->batch, job->repeat);
    double blocks = matrices * ceil(items / matrices / method->block_items);
    double bands = (double)pm_divide_up(job->m, PM_TILE_ROWS), k = (double)job->k;
    double rows = method->kernel == PM_KERNEL_FLOAT_DOTS ? (double)job->m : bands * PM_TILE_ROWS;
    double passes = ceil(bands / method->pass_bands);
    double matrix_bytes = job->w.packed
                              ? bands * (double)pm_cpu_layout.band_bytes(&job->w.scheme, job->k)
                              : (double)job->m * k * job->w.scheme.bits / 8;
    bool rounds = pm_method_rounds(method);
    pm_cpu_form form = pm_cpu_product_form(device, method, job);
    if (!pm_cpu_can_round(&form, job->k))
        return "k ends in too few columns to round x in subblocks";
    price each = price_of(pm_kernels_of(device), method->kernel, &form, job);
    const pm_wide_kernel *wide = &pm_kernels_of(device)->wide[method->kernel];
    if (wide->bands && fmin(bands, method->pass_bands) >= (double)wide->bands)
        each.item /= wide->speedup;
    const double rounding_ops = 2.5;
    *work =
        (pm_work){.memory_bytes = matrices * matrix_bytes,
                  .cache_bytes = blocks * matrix_bytes + items * (double)job->m * sizeof(float) +
                                 passes * items * k * (rounds ? 1.5 : sizeof(float)),
                  .lane_ops = rows * k * (blocks * each.block + items * each.item) +
                              (rounds ? rounding_ops * items * k : 0),
                  .workgroups = blocks * passes,
                  .resident = 1,
                  .passes = rounds ? 2 : 1,
                  .scratch_bytes = pm_cpu_product_scratch(&fitted, &form, job)};
    /* What does not set the pace still costs a little, which also breaks ties between routes. */
    const double unhidden = 0.1;
    work->side_bytes =
        unhidden * device->rates.memory_bytes *
        (work->lane_ops / device->rates.lane_ops + work->cache_bytes / device->rates.cache_bytes);
    return NULL;
}

#define ROUTE(name_, family_, precision_, summation_, ...)                                         \
    {                                                                                              \
        .name = {name_}, .family = (family_), .precision = (precision_),                           \
        .summation = (summation_), .assess = assess,                                               \
        .parameters = &(const pm_cpu_method){__VA_ARGS__},                                         \
    }

static const pm_route routes[] = {
    ROUTE("vector_int8", "vector", PM_PRECISION_INT8, BY_INTEGERS, PM_KERNEL_INTEGER_VECTOR, 8,
          PM_MOST_PASS_BANDS),
    ROUTE("tiled_int8", "tiled", PM_PRECISION_INT8, BY_INTEGERS, PM_KERNEL_INTEGER_PANEL, 32, 1),
    ROUTE("blocked_int8", "blocked", PM_PRECISION_INT8, BY_INTEGERS, PM_KERNEL_INTEGER_PANEL,
          PM_MOST_BLOCK_ITEMS, PM_MOST_PASS_BANDS),
    ROUTE("vector_f32", "vector", PM_PRECISION_F32, BY_COLUMNS, PM_KERNEL_FLOAT_VECTOR, 8,
          PM_MOST_PASS_BANDS),
    ROUTE("tiled_f32", "tiled", PM_PRECISION_F32, BY_COLUMNS, PM_KERNEL_FLOAT_PANEL, 48, 1),
    ROUTE("blocked_f32", "blocked", PM_PRECISION_F32, BY_COLUMNS, PM_KERNEL_FLOAT_PANEL,
          PM_MOST_BLOCK_ITEMS, PM_MOST_PASS_BANDS),
    ROUTE("dots_f32", "dots", PM_PRECISION_F32, BY_DOTS, PM_KERNEL_FLOAT_DOTS, PM_MOST_BLOCK_ITEMS,
          1),
    {.name = "reference",
     .family = "reference",
     .precision = PM_PRECISION_F32,
     .summation = BY_REFERENCE,
     .assess = pm_reference_assess},
    /* Last, as only some instruction sets have its kernel. */
    ROUTE("blocked_int16", "blocked", PM_PRECISION_INT8, BY_SHORTS, PM_KERNEL_SHORT_PANEL,
          PM_MOST_BLOCK_ITEMS, PM_MOST_PASS_BANDS),
};

void pm_cpu_list_routes(pm_device *device) {
    device->routes = routes;
    device->route_count =
        PM_COUNT(routes) - !pm_kernels_of(device)->multiply[PM_KERNEL_SHORT_PANEL];
}
