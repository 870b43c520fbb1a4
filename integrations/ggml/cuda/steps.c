#include "steps.h"

#include "common/fusion.h"
#include "order.h"
#include "packer.h"
#include "weights.h"

/* ---- Calls of the library, with placeholders for all of their memory ---- */

/* It is compared as bytes. It has products or, if their count is 0, a gather. */
typedef struct call {
    size_t count;
    pm_gather gather;
    pm_product products[MAX_CONCURRENT];
} call;

static bool is_same_call(const call *a, const call *b) {
    return memcmp(a, b, offsetof(call, products) + a->count * sizeof(pm_product)) == 0;
}

typedef struct stand_in {
    struct stand_in *next;
    pm_weight *weight;
    pm_weight_desc desc;
    size_t index;
    uint64_t bytes;
} stand_in;

typedef struct entry {
    struct entry *next;
    pm_prepared *prepared;
    call call;
} entry;

void catalog_forget_products(catalog *self) {
    for (entry *each = self->entries, *next; each; each = next) {
        next = each->next;
        pm_prepared_release(each->prepared);
        free(each);
    }
    self->entries = NULL;
    self->entry_count = 0;
}

void catalog_clear(catalog *self) {
    catalog_forget_products(self);
    for (stand_in *each = self->stand_ins, *next; each; each = next) {
        next = each->next;
        pm_weight_release(each->weight);
        free(each);
    }
    for (size_t i = 0; i < PM_MAX_PLACEHOLDERS; i++) pm_buffer_release(self->placeholders[i]);
    free(self->compiled);
    *self = (catalog){0};
}

/* Gives each tensor of a call the next placeholder. */
typedef struct binder {
    operands base;
    catalog *catalog;
    const ggml_tensor *tensors[PM_MAX_PLACEHOLDERS];
    pm_span spans[PM_MAX_PLACEHOLDERS];
    size_t count;
} binder;

_Static_assert(MAX_CONCURRENT *MAX_OPERANDS <= PM_MAX_PLACEHOLDERS, "each operand has its own");

static pm_status bind(binder *self, const ggml_tensor *tensor, size_t *index, pm_error *error) {
    for (*index = 0; *index < self->count; ++*index) {
        if (self->tensors[*index] == tensor) return PM_OK;
    }
    uint64_t skew = (uintptr_t)tensor->data % PM_SPAN_ALIGNMENT;
    self->tensors[self->count] = tensor;
    self->spans[self->count++] =
        (pm_span){NULL, (uintptr_t)tensor->data - skew, skew + ggml.nbytes(tensor)};
    pm_buffer **placeholder = &self->catalog->placeholders[*index];
    if (*placeholder) return PM_OK;
    return pm_buffer_placeholder(self->base.device->context, *index, placeholder, error);
}

static pm_status locate(operands *base, const ggml_tensor *tensor, pm_view *view, pm_error *error) {
    binder *self = (binder *)base;
    size_t index;
    TRY(bind(self, tensor, &index, error));
    view->buffer = self->catalog->placeholders[index];
    view->offset = (uintptr_t)tensor->data % PM_SPAN_ALIGNMENT;
    return PM_OK;
}

static pm_status find_stand_in(binder *self, pm_weight_desc desc, size_t index, stand_in **found,
                               pm_error *error) {
    for (*found = self->catalog->stand_ins; *found; *found = (*found)->next) {
        const pm_weight_desc *known = &(*found)->desc;
        if ((*found)->index == index && known->format == desc.format && known->m == desc.m &&
            known->k == desc.k && known->count == desc.count &&
            !known->matrix_scales == !desc.matrix_scales)
            return PM_OK;
    }
    stand_in *made = *found = malloc(sizeof *made);
    if (!made) return NO_MEMORY(error, "a weight");
    *made = (stand_in){.next = self->catalog->stand_ins, .desc = desc, .index = index};
    pm_context *context = self->base.device->context;
    pm_weight_options options = {sizeof options, .storage = self->catalog->placeholders[index]};
    pm_status status = pm_weight_size(context, &desc, &made->bytes, error);
    if (status == PM_OK)
        status = pm_weight_create(context, &desc, NULL, &options, &made->weight, error);
    if (status == PM_OK) self->catalog->stand_ins = made;
    if (status != PM_OK) free(made);
    return status;
}

/* A weight that is not packed yet can only be compiled for. */
static pm_status find_weight(operands *base, const ggml_tensor *tensor, size_t part,
                             const pm_weight **weight, pm_error *error) {
    binder *self = (binder *)base;
    const storage *home = storage_of(base->device, tensor);
    const packed_parts *packed = home ? storage_find(home, tensor) : NULL;
    pm_weight_desc desc = weight_desc_of(tensor);
    if (packed) {
        *weight = packed->parts[part].weight;
        if (!packed->parts[part].is_in_place) return PM_OK;
        pm_weight_desc own = PM_INIT(pm_weight_desc);
        TRY(pm_weight_describe(*weight, &own, error));
        desc.m = own.m;
        desc.matrix_scales = own.matrix_scales;
    }
    size_t index;
    stand_in *found;
    TRY(bind(self, tensor, &index, error));
    TRY(find_stand_in(self, desc, index, &found, error));
    self->spans[index].size = found->bytes;
    *weight = found->weight;
    return PM_OK;
}

/* ---- Groups of nodes that are one call ---- */

/* This also chooses what is reordered, so it leaves out the thin products, which are ours for only
 * some numbers of tokens. */
static bool can_fuse(device *own, const ggml_tensor *node) {
    if (is_product(node)) return is_quantized(node->src[0]) && takes_node((card *)own, node);
    return node->type == GGML_TYPE_F32 &&
           ((op_of(node) == OP_ADD && has_at_most(node, 2, 0) && is_float(node->src[0]) &&
             is_float(node->src[1])) ||
            (op_of(node) == OP_MUL && has_at_most(node, 2, 0)) ||
            (op_of(node) == OP_REPEAT && has_at_most(node, 1, 0)) ||
            (op_of(node) == OP_GET_ROWS && has_at_most(node, 2, 0)) ||
            (op_of(node) == OP_ADD_ID && has_at_most(node, 3, 0)) ||
            (op_of(node) == OP_GLU && has_at_most(node, 2, 4)));
}

static const fusion_rules rules = {.has_kernel = can_fuse};

typedef struct group {
    int end;
    const ggml_tensor *lookup;
    product products[MAX_CONCURRENT];
    size_t count;
} group;

/* Only consecutive products of one format can share a launch. */
static void add_by_format(group *self, const product *added) {
    size_t at = self->count++;
    for (; at > 0 && self->products[at - 1].node->src[0]->type > added->node->src[0]->type; at--)
        self->products[at] = self->products[at - 1];
    self->products[at] = *added;
}

/* A lookup, or the independent products of one x. The node at `index` is ours. A thin product stays
 * alone, since it is ours for only some numbers of tokens. */
static group find_group(card *own, const ggml_cgraph *graph, int index) {
    const ggml_tensor *first = graph->nodes[index];
    if (!is_product(first)) return (group){.end = index + 1, .lookup = first};
    group found = {0};
    accesses earlier, touched;
    earlier.count = 0;
    for (int i = index; i < graph->n_nodes && found.count < MAX_CONCURRENT; i++) {
        const ggml_tensor *node = graph->nodes[i];
        if (!has_work(node)) continue;
        bool joins = is_product(node) && node->src[1] == first->src[1] &&
                     is_quantized(first->src[0]) && can_fuse(&own->base, node);
        if (i > index && !joins) break;
        fusion fused = fuse(&own->base, &rules, graph, i);
        find_accesses(&fused, &touched);
        if (!is_independent(&earlier, &touched) && found.count > 0 && node->data) break;
        add_by_format(&found, &fused.product);
        found.end = fused.end;
        i = fused.end - 1;
    }
    return found;
}

/* The call is empty if none of the group's weights has this part. */
static pm_status describe_call(binder *bound, const group *nodes, size_t part, call *described,
                               pm_error *error) {
    memset(described, 0, sizeof *described);
    if (nodes->lookup && part == 0)
        return describe_gather(&bound->base, nodes->lookup, &described->gather, error);
    for (const product *each = nodes->products; each < nodes->products + nodes->count; each++) {
        if (part == 0 || second_part_row(bound->base.device, each->node) > 0)
            TRY(describe_product(&bound->base, each, part, &described->products[described->count++],
                                 error));
    }
    return PM_OK;
}

static void binder_init(binder *self, card *own, catalog *known) {
    self->base = (operands){&own->base, locate, find_weight};
    self->catalog = known;
    self->count = 0;
}

/* ---- Steps ---- */

/* The last used comes first, since a graph has only a few, over and over. */
static pm_status find_prepared(card *own, catalog *known, const call *wanted,
                               const pm_prepared **prepared, pm_error *error) {
    entry **link = &known->entries;
    while (*link && !is_same_call(wanted, &(*link)->call)) link = &(*link)->next;
    entry *found = *link;
    if (found) {
        *link = found->next;
    } else {
        const pm_product *list[MAX_CONCURRENT];
        for (size_t i = 0; i < wanted->count; i++) list[i] = &wanted->products[i];
        pm_context *context = own->base.context;
        pm_prepared *made;
        TRY(wanted->count ? pm_prepared_create(context, list, wanted->count, &made, error)
                          : pm_prepared_create_gather(context, &wanted->gather, &made, error));
        found = malloc(sizeof *found);
        if (!found) {
            pm_prepared_release(made);
            return NO_MEMORY(error, "a prepared product");
        }
        found->prepared = made;
        memcpy(&found->call, wanted, sizeof *wanted);
        known->entry_count++;
    }
    found->next = known->entries;
    known->entries = found;
    *prepared = found->prepared;
    return PM_OK;
}

static pm_status add_our_steps(card *own, catalog *known, const group *nodes, int first,
                               steps *made, pm_error *error) {
    for (size_t part = 0; part < MAX_PARTS; part++) {
        binder bound;
        call described;
        binder_init(&bound, own, known);
        TRY(describe_call(&bound, nodes, part, &described, error));
        if (bound.count == 0) continue;
        step *added = &made->list[made->count++];
        *added = (step){first, nodes->end, .spans = malloc(bound.count * sizeof(pm_span)),
                        .span_count = bound.count};
        if (!added->spans) return NO_MEMORY(error, "a graph's steps");
        memcpy(added->spans, bound.spans, bound.count * sizeof(pm_span));
        TRY(find_prepared(own, known, &described, &added->prepared, error));
        made->our_count++;
        made->workspace_bytes =
            max_u64(made->workspace_bytes, pm_prepared_workspace(added->prepared));
    }
    return PM_OK;
}

/* For experts that none of its kernels takes, stock reads the ids on the host. On every card that
 * we serve, it has a kernel for a few tokens of any quantized format. */
static bool may_wait(const ggml_tensor *node) {
    enum { FEW_TOKENS = 4 };
    return op_of(node) == OP_MUL_MAT_ID &&
           !(is_quantized(node->src[0]) && node->src[1]->type == GGML_TYPE_F32 &&
             node->ne[2] <= FEW_TOKENS);
}

pm_status steps_create(card *own, catalog *known, const ggml_cgraph *graph, steps *made,
                       pm_error *error) {
    made->list = malloc(((size_t)graph->n_nodes * MAX_PARTS + 1) * sizeof *made->list);
    if (!made->list) return NO_MEMORY(error, "a graph's steps");
    /* Stock's patterns include views, so a piece has all nodes from one of our steps to the next.
     */
    step piece = {0};
    bool piece_has_work = false;
    for (int i = 0; i <= graph->n_nodes; i++) {
        const ggml_tensor *node = i < graph->n_nodes ? graph->nodes[i] : NULL;
        if (node && !has_work(node)) continue;
        if (node && !takes_node(own, node)) {
            piece_has_work = true;
            piece.may_wait |= may_wait(node);
            continue;
        }
        piece.end = i;
        if (piece_has_work) made->list[made->count++] = piece;
        if (!node) break;
        group nodes = find_group(own, graph, i);
        TRY(add_our_steps(own, known, &nodes, i, made, error));
        piece = (step){.first = nodes.end};
        piece_has_work = false;
        i = nodes.end - 1;
    }
    step *shortened = realloc(made->list, (made->count + 1) * sizeof *made->list);
    if (shortened) made->list = shortened;
    return PM_OK;
}

void steps_free(steps *self) {
    for (size_t i = 0; i < self->count; i++) free(self->list[i].spans);
    free(self->list);
    *self = (steps){0};
}

void optimize_for_steps(card *own, ggml_cgraph *graph) {
    for (int i = 0; i < graph->n_nodes && own->base.fuses;) {
        const ggml_tensor *node = graph->nodes[i];
        i = is_product(node) && can_fuse(&own->base, node) ? gather_siblings(graph, i) : i + 1;
    }
    protect_fusions(&own->base, &rules, graph);
}

/* ---- Compiling ahead ---- */

/* The planner changes routes where a tile of tokens is full, so this visits both sides of each such
 * edge, with longer tiles for more tokens. */
static uint64_t next_token_count(uint64_t n) {
    uint64_t tile = n < 16 ? 1 : n < 64 ? 8 : n < 256 ? 16 : n < 512 ? 32 : n < 2048 ? 256 : 2048;
    return n % tile == 0 ? n + 1 : divide_up(n, tile) * tile;
}

typedef struct variants {
    pm_product *products;
    size_t count;
} variants;

static void move_views(pm_product *moved, uint64_t offset) {
    pm_view *views[] = {&moved->x, &moved->y, &moved->residual, &moved->bias, &moved->gate_bias};
    for (size_t i = 0; i < COUNT(views); i++) views[i]->offset += views[i]->buffer ? offset : 0;
    moved->experts.offset += moved->experts.buffer ? offset : 0;
}

/* Each lies elsewhere in its placeholders, which makes them all independent. */
static pm_status add_variants(variants *self, catalog *known, const call *original, uint64_t least,
                              uint64_t most, pm_error *error) {
    enum { APART = 40 };
    if (original->count == 0) return PM_OK;
    for (size_t i = 0; i < known->compiled_count; i++) {
        if (is_same_call(original, &known->compiled[i])) return PM_OK;
    }
    call *calls = realloc(known->compiled, (known->compiled_count + 1) * sizeof *calls);
    if (!calls) return NO_MEMORY(error, "a model's products");
    memcpy(&(known->compiled = calls)[known->compiled_count++], original, sizeof *original);
    for (uint64_t n = least; n <= most; n = next_token_count(n)) {
        pm_product *list = realloc(self->products, (self->count + original->count) * sizeof *list);
        if (!list) return NO_MEMORY(error, "a model's products");
        self->products = list;
        uint64_t offset = (uint64_t)(self->count + 1) << APART;
        for (size_t i = 0; i < original->count; i++) {
            list[self->count] = original->products[i];
            list[self->count].n = next_token_count(n) > most ? most : n;
            move_views(&list[self->count++], offset);
        }
    }
    return PM_OK;
}

/* More tokens would run into the next batch, unless their stride already spans all batches. */
static uint64_t most_tokens(const pm_product *seen, uint64_t wanted) {
    bool can_grow = seen->experts.buffer ? seen->n > 1 : seen->batch[0] * seen->batch[1] == 1;
    return can_grow ? max_u64(seen->n, wanted) : seen->n;
}

static pm_status list_variants(card *own, catalog *known, const ggml_cgraph *graph, uint64_t tokens,
                               variants *all, pm_error *error) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor *node = graph->nodes[i];
        if (!is_product(node) || !has_work(node)) continue;
        bool is_thin = is_thin_product(own, node);
        if (!is_thin && !takes_node(own, node)) continue;
        group nodes = find_group(own, graph, i);
        binder bound;
        call described;
        binder_init(&bound, own, known);
        TRY(describe_call(&bound, &nodes, 0, &described, error));
        TRY(add_variants(all, known, &described, is_thin ? LEAST_THIN_TOKENS : 1,
                         is_thin ? MOST_THIN_TOKENS : most_tokens(described.products, tokens),
                         error));
        i = nodes.end - 1;
    }
    return PM_OK;
}

/* The library compiles the kernels of one call side by side, and keeps them while it is open. */
static pm_status compile_variants(card *own, const variants *all, pm_error *error) {
    if (all->count == 0) return PM_OK;
    const pm_product **list = malloc(all->count * sizeof(pm_product *));
    if (!list) return NO_MEMORY(error, "a model's products");
    for (size_t i = 0; i < all->count; i++) list[i] = &all->products[i];
    pm_prepared *prepared;
    pm_status status = pm_prepared_create(own->base.context, list, all->count, &prepared, error);
    pm_prepared_release(prepared);
    free((void *)list);
    return status;
}

static void compile_packers(card *own, const ggml_cgraph *graph) {
    bool is_compiled[MAX_GGML_TYPES] = {0};
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor *node = graph->nodes[i], *weight = node->src[0];
        if (!is_product(node) || !is_quantized(weight) || !takes_node(own, node)) continue;
        if (!is_compiled[weight->type]) packer_compile(own, weight);
        is_compiled[weight->type] = true;
    }
}

pm_status compile_ahead(card *own, catalog *known, const ggml_cgraph *graph, uint64_t tokens,
                        pm_error *error) {
    variants all = {0};
    pm_status status = list_variants(own, known, graph, tokens, &all, error);
    if (status == PM_OK) status = compile_variants(own, &all, error);
    if (status == PM_OK && all.count > 0) compile_packers(own, graph);
    free(all.products);
    return status;
}
