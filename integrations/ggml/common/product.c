#include "product.h"

#include "sent.h"

bool fits_a_view(const ggml_tensor *tensor) {
    size_t element = ggml.type_size(tensor->type);
    for (int axis = 1; axis < GGML_MAX_DIMS; axis++) {
        if (tensor->ne[axis] == 1) continue;
        size_t stride = tensor->nb[axis];
        if (stride % element != 0 || stride / element > UINT32_MAX || stride == 0) return false;
    }
    return has_contiguous_rows(tensor) && tensor->ne[0] <= INT32_MAX && nrows(tensor) <= INT32_MAX;
}

/* A node's first source. llama.cpp's cache of experts shows its products all but the last matrix
 * of a stack, and since ids choose among them, the whole stack serves as well. */
static const ggml_tensor *weight_of(const ggml_tensor *node) {
    const ggml_tensor *view = node->src[0], *stack = owner_of(view);
    bool is_start = op_of(node) == OP_MUL_MAT_ID && is_empty_op(view) && view->view_offs == 0 &&
                    is_contiguous(view) && view->ne[0] == stack->ne[0] &&
                    view->ne[1] == stack->ne[1] && view->ne[3] * stack->ne[3] == 1;
    return is_start ? stack : view;
}

/* A weight on another GPU would be sent through the host for every graph. One on the host is sent
 * only for the nodes that offload_op() asks for. */
static bool can_be_packed(device *own, const ggml_tensor *weight) {
    const ggml_backend_buffer *buffer = owner_of(weight)->buffer;
    return is_whole_weight(weight) &&
           (!buffer || is_on(own, weight) || own->kind->reads_host_memory ||
            ggml.buft_is_host(fields_of(buffer)->buft));
}

bool product_fits_the_library(const ggml_tensor *node) {
    const ggml_tensor *x = node->src[1], *ids = node->src[2];
    if (node->type != GGML_TYPE_F32 || !is_float(x) || node->src[0]->ne[0] == 0) return false;
    if (nelements(node) > 0 && !(fits_a_view(node) && fits_a_view(x))) return false;
    if (op_of(node) == OP_MUL_MAT) return has_at_most(node, 2, 4);
    return has_at_most(node, 3, 4) && has_contiguous_rows(ids) &&
           (x->ne[1] == 1 || x->ne[1] == ids->ne[0]);
}

bool product_is_supported(device *own, const ggml_tensor *node) {
    const ggml_tensor *weight = node->src[0];
    return product_fits_the_library(node) &&
           (can_be_packed(own, weight_of(node)) ||
            (op_of(node) == OP_MUL_MAT && is_float(weight) && fits_a_view(weight)));
}

bool gather_is_supported(const ggml_tensor *node) {
    const ggml_tensor *weight = node->src[0], *ids = node->src[1];
    return is_whole_weight(weight) && weight->ne[2] * weight->ne[3] == 1 && is_float(node) &&
           is_contiguous(node) && ids->type == GGML_TYPE_I32 && has_contiguous_rows(ids) &&
           has_at_most(node, 2, 0);
}

/* ---- The form of each tensor ---- */

static bool must_be_packed(const ggml_tensor *node) {
    if (op_of(node) == OP_GET_ROWS) return is_quantized(node->src[0]) && gather_is_supported(node);
    return op_of(node) == OP_MUL_MAT_ID ||
           (op_of(node) == OP_MUL_MAT && is_quantized(node->src[0]));
}

static bool may_be_packed(const ggml_tensor *node) {
    return is_product(node) || (op_of(node) == OP_GET_ROWS && gather_is_supported(node));
}

static const packed_parts *parts_of(device *own, const ggml_tensor *tensor) {
    const storage *home = storage_of(own, tensor);
    return home && is_contiguous(tensor) ? storage_find(home, tensor) : NULL;
}

bool reads_packed(device *own, const ggml_tensor *node) {
    return may_be_packed(node) && (must_be_packed(node) || parts_of(own, node->src[0]));
}

uint64_t second_part_row(device *own, const ggml_tensor *node) {
    const packed_parts *packed = parts_of(own, weight_of(node));
    return packed && packed->count > 1 ? packed->parts[1].first_row : 0;
}

/* The i-th tensor that a node uses as ggml lays it out, or NULL. It is the node itself at -1. */
static const ggml_tensor *plain_operand(device *own, const ggml_tensor *node, int i) {
    if (i < 0) return node;
    return i == 0 && reads_packed(own, node) ? NULL : node->src[i];
}

static bool is_used_plain(device *own, const ggml_cgraph *graph, const ggml_tensor *weight) {
    for (int n = 0; n < graph->n_nodes; n++) {
        for (int i = -1; i < MAX_OP_SRC && has_work(graph->nodes[n]); i++) {
            const ggml_tensor *tensor = plain_operand(own, graph->nodes[n], i);
            if (tensor && owner_of(tensor)->buffer == owner_of(weight)->buffer &&
                ranges_overlap(range_of(tensor), range_of(weight)))
                return true;
        }
    }
    return false;
}

static pm_status unpack_operands(device *own, const ggml_tensor *node, pm_error *error) {
    for (int i = -1; i < MAX_OP_SRC; i++) {
        const ggml_tensor *tensor = plain_operand(own, node, i);
        storage *home = tensor ? storage_of(own, tensor) : NULL;
        if (home && home->packed_count) TRY(storage_unpack(home, range_of(tensor), error));
    }
    return PM_OK;
}

/* In a buffer for results, a graph's later nodes may take over the weight's memory. */
static pm_status pack_weight(device *own, const ggml_cgraph *graph, const ggml_tensor *weight,
                             pm_error *error) {
    storage *home = storage_of(own, weight);
    if (!home || storage_find(home, weight) || !can_pack_in_place(own, weight) ||
        fields_of(owner_of(weight)->buffer)->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE ||
        is_used_plain(own, graph, weight))
        return PM_OK;
    return storage_pack(home, weight, error);
}

pm_status prepare_tensors(device *own, const ggml_cgraph *graph, pm_error *error) {
    for (int n = 0; n < graph->n_nodes; n++) {
        if (has_work(graph->nodes[n])) TRY(unpack_operands(own, graph->nodes[n], error));
    }
    for (int n = 0; n < graph->n_nodes; n++) {
        const ggml_tensor *node = graph->nodes[n];
        if (has_work(node) && must_be_packed(node))
            TRY(pack_weight(own, graph, weight_of(node), error));
    }
    return PM_OK;
}

/* ---- Describing ---- */

static void set_strides(pm_view *view, const ggml_tensor *tensor) {
    uint64_t *strides[] = {&view->row_stride, &view->batch_stride[0], &view->batch_stride[1]};
    for (int axis = 1; axis < GGML_MAX_DIMS; axis++)
        *strides[axis - 1] =
            tensor->ne[axis] > 1 ? tensor->nb[axis] / ggml.type_size(tensor->type) : 0;
}

/* An absent tensor leaves the view absent. */
static pm_status view_of(operands *self, const ggml_tensor *tensor, pm_view *view,
                         pm_error *error) {
    if (!tensor) return PM_OK;
    set_strides(view, tensor);
    view->type = tensor->type == GGML_TYPE_F16    ? PM_F16
                 : tensor->type == GGML_TYPE_BF16 ? PM_BF16
                                                  : PM_F32;
    return self->locate(self, tensor, view, error);
}

static pm_status ids_of(operands *self, const ggml_tensor *tensor, pm_indices *ids,
                        pm_error *error) {
    pm_view view = {0};
    TRY(view_of(self, tensor, &view, error));
    *ids = (pm_indices){view.buffer, view.offset, view.row_stride};
    return PM_OK;
}

/* Since ggml 1.0 a node may say how far x can be rounded. Sums are f32 whatever it says. */
static pm_precision precision_of(const ggml_tensor *node) {
    enum { ROUNDING_OF_X = 3, GGML_PREC_F32 = 10, GGML_PREC_F16 = 20 };
    int32_t least = node->op_params[ROUNDING_OF_X];
    if (least == 0 || least > GGML_PREC_F16) return PM_PRECISION_DEFAULT;
    return least == GGML_PREC_F32 ? PM_PRECISION_F32 : PM_PRECISION_F16;
}

/* With experts, ggml's axis 1 is the slots and its axis 2 the tokens. */
static void put_tokens_in_rows(pm_view *view) {
    uint64_t slot_stride = view->row_stride;
    view->row_stride = view->batch_stride[0];
    view->batch_stride[0] = slot_stride;
    view->batch_stride[1] = 0;
}

static void skip_columns(pm_view *view, uint64_t columns) {
    if (view->buffer) view->offset += columns * (view->type == PM_F32 ? 4 : 2);
}

pm_status describe_product(operands *self, const product *from, size_t part, pm_product *to,
                           pm_error *error) {
    const ggml_tensor *node = from->node, *weight = node->src[0];
    memset(to, 0, sizeof *to);
    to->struct_size = sizeof *to;
    to->precision = precision_of(node);
    to->glu = from->glu;
    to->glu_limit = from->glu_limit;
    to->glu_alpha = from->glu_alpha;
    if (reads_packed(self->device, node)) {
        TRY(self->find_weight(self, weight_of(node), from->is_scaled ? SCALED_PART : part,
                              &to->weight, error));
    } else {
        TRY(view_of(self, weight, &to->unpacked, error));
        to->unpacked_k = (uint64_t)weight->ne[0];
        to->unpacked_m = (uint64_t)weight->ne[1];
    }
    if (from->gate)
        TRY(self->find_weight(self, weight_of(from->gate),
                              from->gate_is_scaled ? SCALED_PART : part, &to->gate, error));
    TRY(view_of(self, node->src[1], &to->x, error));
    TRY(view_of(self, from->result, &to->y, error));
    /* A result that is only reshaped has other axes than the product's node. */
    if (op_of(from->result) == OP_CONT || !same_shape(from->result, node))
        set_strides(&to->y, node);
    TRY(view_of(self, from->bias, &to->bias, error));
    TRY(view_of(self, from->gate_bias, &to->gate_bias, error));
    TRY(view_of(self, from->residual, &to->residual, error));
    uint64_t first_row = part > 0 ? second_part_row(self->device, node) : 0;
    skip_columns(&to->y, first_row);
    skip_columns(&to->bias, first_row);
    skip_columns(&to->gate_bias, first_row);
    skip_columns(&to->residual, first_row);
    if (op_of(node) == OP_MUL_MAT_ID) {
        to->batch[0] = (uint64_t)node->ne[1];
        to->n = (uint64_t)node->ne[2];
        put_tokens_in_rows(&to->x);
        put_tokens_in_rows(&to->y);
        return ids_of(self, node->src[2], &to->experts, error);
    }
    to->n = (uint64_t)node->ne[1];
    for (int axis = 0; axis < 2; axis++) {
        to->batch[axis] = (uint64_t)node->ne[2 + axis];
        to->weight_batch[axis] = (uint64_t)weight->ne[2 + axis];
    }
    return PM_OK;
}

pm_status describe_gather(operands *self, const ggml_tensor *node, pm_gather *to, pm_error *error) {
    memset(to, 0, sizeof *to);
    to->struct_size = sizeof *to;
    to->n = (uint64_t)node->ne[1];
    TRY(self->find_weight(self, node->src[0], 0, &to->weight, error));
    TRY(ids_of(self, node->src[1], &to->ids, error));
    return view_of(self, node, &to->y, error);
}

/* ---- Recording ---- */

/* The handles that one call makes, and releases once the recording holds them. */
typedef struct handles {
    operands base;
    recorder *recorder;
    pm_buffer *wrapped[MAX_CONCURRENT * MAX_OPERANDS];
    pm_weight *copies[MAX_CONCURRENT * 2];
    size_t wrapped_count, copy_count;
} handles;

static void release_handles(handles *self) {
    for (size_t i = 0; i < self->wrapped_count; i++) pm_buffer_release(self->wrapped[i]);
    for (size_t i = 0; i < self->copy_count; i++) pm_weight_release(self->copies[i]);
}

/* All of the tensor's rows as one weight, which is a copy unless it is packed in one part. */
static pm_status find_whole_weight(operands *base, const ggml_tensor *tensor, size_t part,
                                   const pm_weight **weight, pm_error *error) {
    (void)part;
    handles *self = (handles *)base;
    device *own = base->device;
    const packed_parts *packed = parts_of(own, tensor);
    if (packed && packed->count == 1) {
        *weight = packed->parts->weight;
        return PM_OK;
    }
    pm_weight **made = &self->copies[self->copy_count];
    TRY(is_sent(tensor) ? sent_weight(own, tensor, made, error)
                        : storage_pack_copy(own, tensor, made, error));
    *weight = self->copies[self->copy_count++];
    self->recorder->holds_copies |= !is_sent(tensor);
    return PM_OK;
}

static pm_status find_weight(operands *self, const ggml_tensor *tensor, size_t part,
                             const pm_weight **weight, pm_error *error) {
    const packed_parts *packed = parts_of(self->device, tensor);
    if (!packed) return find_whole_weight(self, tensor, part, weight, error);
    *weight = packed->parts[part].weight;
    return PM_OK;
}

static pm_status locate(operands *base, const ggml_tensor *tensor, pm_view *view, pm_error *error) {
    handles *self = (handles *)base;
    const storage *home = storage_of(base->device, tensor);
    if (home) {
        view->buffer = home->buffer;
        view->offset = (uint64_t)(tensor->data - home->base);
        return PM_OK;
    }
    TRY(pm_buffer_wrap(base->device->context, tensor->data, ggml.nbytes(tensor), &view->buffer,
                       error));
    self->wrapped[self->wrapped_count++] = view->buffer;
    return PM_OK;
}

static pm_status record_part(recorder *self, const product *products, size_t count, size_t part,
                             pm_error *error) {
    handles made = {{self->device, locate, find_weight}, .recorder = self};
    pm_product described[MAX_CONCURRENT];
    const pm_product *list[MAX_CONCURRENT];
    const ggml_tensor *last_x = NULL;
    size_t listed = 0;
    pm_status status = PM_OK;
    for (const product *each = products; each < products + count && status == PM_OK; each++) {
        if (part > 0 && second_part_row(self->device, each->node) == 0) continue;
        pm_product *to = &described[listed];
        status = describe_product(&made.base, each, part, to, error);
        /* The library prepares x once only if it is in the same buffer. */
        if (listed > 0 && each->node->src[1] == last_x) to->x.buffer = to[-1].x.buffer;
        last_x = each->node->src[1];
        list[listed++] = to;
    }
    if (status == PM_OK && listed > 0)
        status = pm_record_products(self->recording, list, listed, error);
    release_handles(&made);
    return status;
}

pm_status record_products(recorder *self, const product *products, size_t count, pm_error *error) {
    for (size_t part = 0; part < MAX_PARTS; part++)
        TRY(record_part(self, products, count, part, error));
    return PM_OK;
}

pm_status record_gather(recorder *self, const ggml_tensor *node, pm_error *error) {
    handles made = {{self->device, locate, find_whole_weight}, .recorder = self};
    pm_gather gather;
    pm_status status = describe_gather(&made.base, node, &gather, error);
    if (status == PM_OK) status = pm_record_gather(self->recording, &gather, error);
    release_handles(&made);
    return status;
}
