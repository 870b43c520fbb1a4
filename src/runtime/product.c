#include "runtime/product.h"

#include "core/convert.h"
#include "core/numbers.h"

#include <inttypes.h>
#include <math.h>

/* ---- Sizes and views ---- */

/* How much of a view is used: `rows` of `length` elements, in each of `batches`. */
typedef struct pm_extent {
    uint64_t length, rows, batches[2];
} pm_extent;

pm_status pm_size_check(const char *name, uint64_t value, uint64_t least, pm_error *error) {
    if (value >= least && value < PM_SIZE_LIMIT) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "%s is %" PRIu64 "; it must be from %" PRIu64 " to %" PRIu64, name, value, least,
                   PM_SIZE_LIMIT - 1);
}

pm_footprint pm_footprint_at(const char *name, const pm_buffer *buffer, uint64_t offset,
                             uint64_t run) {
    pm_footprint footprint = {.name = name, .start = offset, .run = run, .counts = {1, 1, 1}};
    if (buffer && buffer->is_placeholder) {
        footprint.space = buffer->pieces[0];
        footprint.binding = buffer->pieces[0]->binding;
    } else if (buffer) {
        footprint.space = buffer->address ? NULL : buffer;
        footprint.start += buffer->address;
    }
    return footprint;
}

static pm_status check_fields(const pm_context *context, const char *name, const pm_view *view,
                              pm_error *error) {
    if (!view->buffer) return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s.buffer is NULL", name);
    if (view->buffer->context != context)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s.buffer belongs to another context", name);
    PM_TRY(pm_dtype_check(view->type, name, ".type", error));
    if (view->offset % pm_dtype_size(view->type) != 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "%s.offset is %" PRIu64 "; it must be a multiple of %zu, an element's size",
                       name, view->offset, pm_dtype_size(view->type));
    static const char *const members[] = {"row_stride", "batch_stride[0]", "batch_stride[1]"};
    uint64_t strides[] = {view->row_stride, view->batch_stride[0], view->batch_stride[1]};
    for (size_t i = 0; i < PM_COUNT(strides); i++) {
        if (strides[i] >= PM_STRIDE_LIMIT)
            return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s.%s is %" PRIu64 "; it must be below 2^32",
                           name, members[i], strides[i]);
    }
    return PM_OK;
}

/* UINT64_MAX if it overflows. */
static uint64_t end_of(const pm_footprint *footprint, uint64_t offset) {
    uint64_t end, bytes;
    bool overflow = __builtin_add_overflow(offset, footprint->run, &end);
    for (size_t i = 0; i < PM_FOOTPRINT_AXES; i++) {
        overflow |= __builtin_mul_overflow(footprint->counts[i] - 1, footprint->strides[i], &bytes);
        overflow |= __builtin_add_overflow(end, bytes, &end);
    }
    return overflow ? UINT64_MAX : end;
}

/* The view must be there, and its row stride is taken literally. With no rows it is never out of
 * bounds, and its footprint is absent. */
static pm_status check_view(const pm_context *context, const char *name, const pm_view *view,
                            pm_extent extent, pm_footprint *footprint, pm_error *error) {
    PM_TRY(check_fields(context, name, view, error));
    *footprint = (pm_footprint){0};
    if (extent.rows == 0) return PM_OK;
    uint64_t element = pm_dtype_size(view->type);
    *footprint = pm_footprint_at(name, view->buffer, view->offset, extent.length * element);
    footprint->counts[0] = extent.rows;
    footprint->strides[0] = view->row_stride * element;
    for (size_t i = 0; i < 2; i++) {
        footprint->counts[1 + i] = extent.batches[i];
        footprint->strides[1 + i] = view->batch_stride[i] * element;
    }
    uint64_t end = end_of(footprint, view->offset);
    if (end <= view->buffer->size) return PM_OK;
    if (view->buffer->is_placeholder)
        return end <= INT64_MAX
                   ? PM_OK
                   : PM_FAIL(error, PM_ERROR_ARGUMENT, "%s ends beyond 2^63 bytes", name);
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "%s needs a buffer of at least %" PRIu64 " bytes, but its buffer has %" PRIu64
                   " (offset %" PRIu64 ", rows %" PRIu64 ", length %" PRIu64 ", row_stride %" PRIu64
                   ", batches %" PRIu64 " x %" PRIu64 ", %" PRIu64 " bytes an element)",
                   name, end, view->buffer->size, view->offset, extent.rows, extent.length,
                   view->row_stride, extent.batches[0], extent.batches[1], element);
}

/* A weight has a footprint only if it lies in a buffer. */
static pm_status check_weight(const pm_context *context, const char *name, const pm_weight *weight,
                              pm_footprint *footprint, pm_error *error) {
    if (!weight) return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s is NULL", name);
    if (weight->context != context)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s belongs to another context", name);
    *footprint = weight->storage
                     ? pm_footprint_at(name, weight->storage, weight->storage_offset, weight->bytes)
                     : (pm_footprint){0};
    return PM_OK;
}

/* That `y` overlaps neither itself nor any of `inputs`. */
static pm_status check_output(const pm_footprint *y, const pm_footprint *inputs, size_t count,
                              pm_error *error) {
    if (!y->name) return PM_OK;
    if (pm_footprint_overlaps_itself(y))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "y overlaps itself: its row_stride and batch_stride must give each of its "
                       "%" PRIu64 " rows in %" PRIu64 " x %" PRIu64 " batches a place of its own",
                       y->counts[0], y->counts[1], y->counts[2]);
    for (size_t i = 0; i < count; i++) {
        if (pm_footprints_overlap(y, &inputs[i]))
            return PM_FAIL(error, PM_ERROR_ARGUMENT,
                           "y overlaps %s; it may only be the very same view as residual",
                           inputs[i].name);
    }
    return PM_OK;
}

/* ---- Products and gathers ---- */

static pm_footprint *next_input(pm_checked *checked) {
    return &checked->accesses.inputs[checked->accesses.input_count++];
}

static pm_status check_combination(const pm_product *product, pm_error *error) {
    const char *problem = NULL;
    if (!product->weight && !product->unpacked.buffer)
        problem = "weight is NULL: set it, or else unpacked";
    else if (product->weight && product->unpacked.buffer)
        problem = "both weight and unpacked are set; a product takes one of them";
    else if (product->experts.buffer && !product->weight)
        problem = "experts needs a packed weight, not unpacked";
    else if (product->gate && !product->weight)
        problem = "gate needs a packed weight, not unpacked";
    else if (product->gate && product->residual.buffer)
        problem = "both gate and residual are set; a product takes at most one of them";
    else if (product->gate_bias.buffer && !product->gate)
        problem = "gate_bias is set, but gate is NULL";
    else if ((product->glu || product->glu_limit != 0) && !product->gate)
        problem = "glu or glu_limit is set, but gate is NULL";
    else if (product->glu_alpha != 0 && product->glu != PM_GLU_SWIGLU_OAI)
        problem = "glu_alpha is set, but glu is not PM_GLU_SWIGLU_OAI";
    return problem ? PM_FAIL(error, PM_ERROR_ARGUMENT, "%s", problem) : PM_OK;
}

static pm_status check_weights(const pm_context *context, pm_checked *checked, pm_error *error) {
    const pm_product *product = &checked->product;
    if (!product->weight) {
        checked->m = product->unpacked_m;
        checked->k = product->unpacked_k;
        PM_TRY(pm_size_check("unpacked_m", checked->m, 1, error));
        return pm_size_check("unpacked_k", checked->k, 1, error);
    }
    PM_TRY(check_weight(context, "weight", product->weight, next_input(checked), error));
    const pm_shape *shape = &product->weight->shape;
    checked->m = shape->m;
    checked->k = shape->k;
    if (!product->gate) return PM_OK;
    PM_TRY(check_weight(context, "gate", product->gate, next_input(checked), error));
    const pm_shape *gate = &product->gate->shape;
    if (gate->m == shape->m && gate->k == shape->k && gate->count == shape->count) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "gate has m %" PRIu64 ", k %" PRIu64 " and count %" PRIu64
                   "; it must have the weight's m %" PRIu64 ", k %" PRIu64 " and count %" PRIu64,
                   gate->m, gate->k, gate->count, shape->m, shape->k, shape->count);
}

static pm_status check_expert_batches(pm_product *product, pm_error *error) {
    uint64_t *matrices = product->weight_batch;
    if (product->batch[1] > 1 || matrices[0] || matrices[1])
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "batch[1] is %" PRIu64 " and weight_batch is {%" PRIu64 ", %" PRIu64
                       "}; with experts they must stay 0",
                       product->batch[1], matrices[0], matrices[1]);
    matrices[0] = product->weight->shape.count;
    matrices[1] = 1;
    return PM_OK;
}

static pm_status check_weight_batch(pm_product *product, size_t axis, pm_error *error) {
    uint64_t *matrices = &product->weight_batch[axis], batch = product->batch[axis];
    /* Using the first matrix for all would be a silent mistake. */
    if (!product->weight && !*matrices && batch > 1 && product->unpacked.batch_stride[axis])
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "unpacked.batch_stride[%zu] is set but weight_batch[%zu] is 0; it must be "
                       "the number of matrices along that axis, a divisor of %" PRIu64,
                       axis, axis, batch);
    *matrices = pm_max(*matrices, 1);
    if (batch % *matrices == 0) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "batch[%zu] is %" PRIu64 "; it must be a multiple of the %" PRIu64
                   " matrices along that axis (weight_batch[%zu])",
                   axis, batch, *matrices, axis);
}

static pm_status check_batches(pm_product *product, pm_error *error) {
    PM_TRY(pm_size_check("n", product->n, 0, error));
    PM_TRY(pm_size_check("batch[0]", product->batch[0], 0, error));
    PM_TRY(pm_size_check("batch[1]", product->batch[1], 0, error));
    for (size_t axis = 0; axis < 2; axis++) product->batch[axis] = pm_max(product->batch[axis], 1);
    if (product->experts.buffer) return check_expert_batches(product, error);

    uint64_t *matrices = product->weight_batch;
    if (product->weight && !matrices[0] && !matrices[1]) matrices[0] = product->weight->shape.count;
    for (size_t axis = 0; axis < 2; axis++) PM_TRY(check_weight_batch(product, axis, error));
    if (!product->weight || matrices[0] * matrices[1] == product->weight->shape.count) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "weight_batch is {%" PRIu64 ", %" PRIu64
                   "}; their product must be the weight's count, %" PRIu64,
                   matrices[0], matrices[1], product->weight->shape.count);
}

static pm_status check_arithmetic(pm_product *product, pm_error *error) {
    if ((unsigned)product->precision > PM_PRECISION_INT8)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "precision is %d; it must be PM_PRECISION_DEFAULT, _F32, _F16 or _INT8",
                       (int)product->precision);
    if (product->precision == PM_PRECISION_DEFAULT) product->precision = PM_PRECISION_INT8;
    if ((unsigned)product->input_rounding > PM_INPUT_INT8_STATIC)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "input_rounding is %d; it must be PM_INPUT_AS_IS, _INT8_PER_TOKEN or "
                       "_INT8_STATIC",
                       (int)product->input_rounding);
    if (product->input_rounding != PM_INPUT_INT8_STATIC) {
        product->input_scale = 0;
        product->input_zero_point = 0;
        return PM_OK;
    }
    if (!isnormal(product->input_scale) || product->input_scale < 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "input_scale is %g; it must be a positive, finite and normal float",
                       (double)product->input_scale);
    if (product->input_zero_point < INT8_MIN || product->input_zero_point > INT8_MAX)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "input_zero_point is %" PRId32 "; it must be from -128 to 127",
                       product->input_zero_point);
    return PM_OK;
}

static pm_status check_glu(const pm_product *product, pm_error *error) {
    if ((unsigned)product->glu > PM_GLU_SWIGLU_OAI)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "glu is %d; it must be a pm_glu",
                       (int)product->glu);
    if (!(product->glu_limit >= 0))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "glu_limit is %g; it must be positive, or 0 for no limit",
                       (double)product->glu_limit);
    if (!isfinite(product->glu_alpha) || product->glu_alpha < 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "glu_alpha is %g; it must be positive and finite, or 0 for the default",
                       (double)product->glu_alpha);
    return PM_OK;
}

static void default_to(uint64_t *stride, uint64_t length) {
    if (*stride == 0) *stride = length;
}

static pm_status check_optional(const pm_context *context, const char *name, const pm_view *view,
                                pm_extent extent, pm_checked *checked, pm_error *error) {
    if (!view->buffer) return PM_OK;
    return check_view(context, name, view, extent, next_input(checked), error);
}

/* The inputs that go with the matrices, or name them. */
static pm_status check_weight_views(const pm_context *context, pm_checked *checked,
                                    pm_error *error) {
    pm_product *product = &checked->product;
    const uint64_t *matrices = product->weight_batch;
    default_to(&product->unpacked.row_stride, checked->k);
    pm_extent stack = {checked->k, checked->m, {matrices[0], matrices[1]}};
    PM_TRY(check_optional(context, "unpacked", &product->unpacked, stack, checked, error));

    pm_extent biases = {checked->m, matrices[0] * matrices[1], {1, 1}};
    PM_TRY(check_optional(context, "bias", &product->bias, biases, checked, error));
    PM_TRY(check_optional(context, "gate_bias", &product->gate_bias, biases, checked, error));

    default_to(&product->experts.row_stride, product->batch[0]);
    pm_view ids = pm_view_of_ids(&product->experts);
    pm_extent slots = {product->batch[0], product->n, {1, 1}};
    return check_optional(context, "experts", &ids, slots, checked, error);
}

static pm_status check_token_views(const pm_context *context, pm_checked *checked,
                                   pm_error *error) {
    pm_product *product = &checked->product;
    default_to(&product->x.row_stride, checked->k);
    default_to(&product->y.row_stride, checked->m);
    default_to(&product->residual.row_stride, checked->m);
    pm_extent extent = {checked->k, product->n, {product->batch[0], product->batch[1]}};
    PM_TRY(check_view(context, "x", &product->x, extent, next_input(checked), error));
    extent.length = checked->m;
    PM_TRY(check_view(context, "y", &product->y, extent, &checked->accesses.output, error));
    PM_TRY(check_optional(context, "residual", &product->residual, extent, checked, error));
    if (!product->residual.buffer || product->residual.type != product->y.type) return PM_OK;
    pm_accesses *accesses = &checked->accesses;
    if (pm_footprints_equal(&accesses->inputs[accesses->input_count - 1], &accesses->output))
        accesses->input_count--;
    else
        accesses->in_place_input = accesses->input_count - 1;
    return PM_OK;
}

pm_status pm_product_check(const pm_context *context, const pm_product *theirs, pm_checked *checked,
                           pm_error *error) {
    pm_product *product = &checked->product;
    PM_TRY(PM_READ_STRUCT(pm_product, product, theirs, error));
    checked->route = NULL;
    checked->accesses.input_count = 0;
    checked->accesses.in_place_input = PM_MOST_INPUTS;
    PM_TRY(pm_flags_check(product->flags, PM_PRODUCT_BATCH_INVARIANT | PM_PRODUCT_UNTUNED,
                          "pm_product_flag", error));
    PM_TRY(check_combination(product, error));
    PM_TRY(check_weights(context, checked, error));
    PM_TRY(check_batches(product, error));
    PM_TRY(check_arithmetic(product, error));
    PM_TRY(check_glu(product, error));
    PM_TRY(check_token_views(context, checked, error));
    PM_TRY(check_weight_views(context, checked, error));
    pm_accesses *accesses = &checked->accesses;
    if (product->n == 0) accesses->input_count = 0;
    return check_output(&accesses->output, accesses->inputs, accesses->input_count, error);
}

/* The name of the view that `bytes` overlaps, or NULL. */
static const char *find_overlap(const pm_footprint *bytes, const pm_accesses *accesses) {
    if (pm_footprints_overlap(bytes, &accesses->output)) return accesses->output.name;
    for (size_t i = 0; i < accesses->input_count; i++) {
        if (pm_footprints_overlap(bytes, &accesses->inputs[i])) return accesses->inputs[i].name;
    }
    return NULL;
}

static pm_status check_independent(const pm_checked *products, size_t count, pm_error *error) {
    for (size_t writer = 0; writer < count; writer++) {
        for (size_t other = 0; other < count; other++) {
            const char *name = other == writer ? NULL
                                               : find_overlap(&products[writer].accesses.output,
                                                              &products[other].accesses);
            if (name)
                return PM_FAIL(error, PM_ERROR_ARGUMENT,
                               "y of products[%zu] overlaps %s of products[%zu]; products "
                               "that depend on each other need separate calls",
                               writer, name, other);
        }
    }
    return PM_OK;
}

pm_status pm_blame_product(size_t index, size_t count, pm_status status, pm_error *error) {
    if (status != PM_OK && error && count > 1)
        pm_set_error(error, status, "products[%zu]: %s", index, error->message);
    return status;
}

pm_status pm_products_check(const pm_context *context, const pm_product *const *products,
                            size_t count, pm_checked *checked, pm_error *error) {
    for (size_t i = 0; i < count; i++) {
        pm_status status = pm_product_check(context, products[i], &checked[i], error);
        if (status == PM_OK && checked[i].product.route)
            status =
                pm_find_route(context->device, checked[i].product.route, &checked[i].route, error);
        PM_TRY(pm_blame_product(i, count, status, error));
    }
    return check_independent(checked, count, error);
}

pm_status pm_gather_check(const pm_context *context, const pm_gather *theirs, pm_gather *gather,
                          pm_accesses *accesses, pm_error *error) {
    PM_TRY(PM_READ_STRUCT(pm_gather, gather, theirs, error));
    *accesses = (pm_accesses){.input_count = gather->n ? 2 : 0, .in_place_input = PM_MOST_INPUTS};
    pm_footprint *inputs = accesses->inputs;
    PM_TRY(check_weight(context, "weight", gather->weight, &inputs[0], error));
    PM_TRY(pm_size_check("n", gather->n, 0, error));
    if (gather->ids.row_stride > 1 && gather->ids.row_stride != gather->n)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "ids.row_stride is %" PRIu64 ", but a gather's %" PRIu64
                       " ids follow each other; leave it 0",
                       gather->ids.row_stride, gather->n);
    gather->ids.row_stride = 1;
    pm_view ids = pm_view_of_ids(&gather->ids);
    PM_TRY(check_view(context, "ids", &ids, (pm_extent){1, gather->n, {1, 1}}, &inputs[1], error));
    default_to(&gather->y.row_stride, gather->weight->shape.k);
    pm_extent rows = {gather->weight->shape.k, gather->n, {1, 1}};
    PM_TRY(check_view(context, "y", &gather->y, rows, &accesses->output, error));
    return check_output(&accesses->output, inputs, accesses->input_count, error);
}
