#include "self_check.h"

#include "attention.h"
#include "samples.h"

#include <math.h>

/* A model needs about ten, so a list will do. */
struct verdict {
    verdict *next;
    sample_kind kind;
    bool is_right;
};

/* One run of a sample. It has no storage, since freeing one drops the recordings of graphs. */
typedef struct trial {
    sample sample;
    float bytes[MAX_SAMPLE_ELEMENTS]; /* the host's copy of the buffer */
    pm_buffer *buffer;
    pm_recording *recording;
    launch launches[2];
} trial;

static bool is_result(const sample *self, const ggml_tensor *tensor) {
    return tensor == self->fused.result || tensor == self->fused.second_result;
}

static void *host_copy(trial *self, const ggml_tensor *tensor) {
    return (char *)self->bytes + tensor->view_offs;
}

/* Results start as NaN or -1, so that a kernel which writes nothing fails. */
static pm_status upload(trial *self, device *own, pm_error *error) {
    sample *made = &self->sample;
    size_t size = made->used * sizeof(float);
    uint64_t base;
    TRY(pm_buffer_create(own->context, size, &self->buffer, error));
    TRY(pm_vulkan_get_buffer(self->buffer, NULL, NULL, &base, error));
    memset(self->bytes, 0xff, size);
    for (size_t t = 0; t < made->count; t++) {
        ggml_tensor *tensor = &made->tensors[t];
        uint64_t address = base + tensor->view_offs;
        memcpy((void *)&tensor->data, &address, sizeof tensor->data);
        char *place = host_copy(self, tensor);
        for (int64_t i = 0; i < nelements(tensor) && !is_result(made, tensor); i++) {
            float value = (float)made->values[t][i];
            if (tensor->type == GGML_TYPE_I32)
                memcpy(place, &(int32_t){(int32_t)value}, sizeof(int32_t));
            else
                TRY(pm_convert(PM_F32, &value, tensor->type == GGML_TYPE_F16 ? PM_F16 : PM_F32,
                               place, 1, error));
            place += tensor->nb[0];
        }
    }
    return pm_buffer_write(self->buffer, 0, self->bytes, size, error);
}

static size_t find_steps(const sample *self, capabilities caps, dispatch steps[2]) {
    const ggml_tensor *node = self->fused.main;
    if (op_of(node) != OP_FLASH_ATTN_EXT) {
        steps[0] = op_dispatch(&caps, &self->fused);
        return 1;
    }
    const char *partials = self->partials ? self->partials->data : NULL;
    caps.workspace_bytes = self->partials ? (uint32_t)ggml.nbytes(self->partials) : 0;
    steps[0] = attention_dispatch(&caps, node, partials);
    if (!attention_is_split(&caps, node)) return 1;
    steps[1] = attention_reduce_dispatch(&caps, node, partials);
    return 2;
}

static pm_status run(trial *self, device *own, const capabilities *caps, pm_error *error) {
    TRY(upload(self, own, error));
    TRY(pm_recording_create(own->context, &self->recording, error));
    dispatch steps[2];
    size_t count = find_steps(&self->sample, *caps, steps);
    for (size_t i = 0; i < count; i++) {
        pm_vulkan_dispatches call;
        TRY(launch_prepare(&self->launches[i], own->gpu, &steps[i], &call, error));
        TRY(pm_vulkan_record_dispatches(self->recording, &call, error));
    }
    TRY(pm_recording_submit(self->recording, error));
    TRY(pm_recording_wait(self->recording, NULL, error));
    return pm_buffer_read(self->buffer, 0, self->bytes, self->sample.used * sizeof(float), error);
}

static bool is_as_expected(trial *self, const ggml_tensor *result) {
    if (!result) return true;
    const double *expected = self->sample.values[result - self->sample.tensors];
    const float *actual = host_copy(self, result);
    bool is_integer = result->type == GGML_TYPE_I32;
    double bound = 0;
    for (int64_t i = 0; i < nelements(result) && !is_integer; i++)
        bound = fmax(bound, self->sample.tolerance * fabs(expected[i]));
    for (int64_t i = 0; i < nelements(result); i++) {
        int32_t integer;
        memcpy(&integer, &actual[i], sizeof integer);
        if (!(fabs((is_integer ? (double)integer : actual[i]) - expected[i]) <= bound))
            return false;
    }
    return true;
}

/* A kernel that the driver cannot compile counts as wrong. */
static pm_status judge(device *own, const capabilities *caps, verdict *found, pm_error *error) {
    trial *self = calloc(1, sizeof *self);
    if (!self) return NO_MEMORY(error, "the self-check");
    sample_make(&self->sample, &found->kind);
    pm_status status = run(self, own, caps, error);
    found->is_right = status == PM_OK && is_as_expected(self, self->sample.fused.result) &&
                      is_as_expected(self, self->sample.fused.second_result);
    pm_recording_release(self->recording);
    pm_buffer_release(self->buffer);
    free(self);
    return status == PM_ERROR_DRIVER ? PM_OK : status;
}

/* Once for each op. It goes to stderr, since llama-bench and llama-server hide most of ggml's log.
 */
static void report(const device *own, const ggml_tensor *node, const sample_kind *kind) {
    for (const verdict *earlier = own->gpu->verdicts; earlier; earlier = earlier->next) {
        if (!earlier->is_right && earlier->kind.op == kind->op &&
            earlier->kind.uses_matrix_units == kind->uses_matrix_units)
            return;
    }
    fprintf(stderr, "packmul: %s fails the self-check of %s%s\n", own->name, ggml.op_desc(node),
            kind->uses_matrix_units ? " on matrix units, and does without them"
                                    : ", and leaves it to the CPU");
}

static sample_kind kind_of(const capabilities *caps, const ggml_tensor *node) {
    enum { FEW_QUERIES = 16 };
    if (op_of(node) != OP_FLASH_ATTN_EXT) return (sample_kind){.op = node->op};
    const ggml_tensor *k = node->src[1], *v = node->src[2];
    return (sample_kind){.op = node->op,
                         .key_size = (uint32_t)k->ne[0],
                         .value_size = (uint32_t)v->ne[0],
                         .is_f16 = k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16,
                         .has_few_queries =
                             node->src[0]->ne[1] * node->ne[1] <= FEW_QUERIES * k->ne[2],
                         .uses_matrix_units = attention_uses_matrix_units(caps, node)};
}

/* A lack of memory or a lost device says nothing about the kernel, so no verdict is kept then. */
bool self_check_passes(device *own, const capabilities *caps, const ggml_tensor *node) {
    sample_kind kind = kind_of(caps, node);
    for (const verdict *known = own->gpu->verdicts; known; known = known->next) {
        if (memcmp(&known->kind, &kind, sizeof kind) == 0) return known->is_right;
    }
    verdict *found = malloc(sizeof *found);
    if (!found) return false;
    *found = (verdict){.next = own->gpu->verdicts, .kind = kind};
    pm_error error;
    if (judge(own, caps, found, &error) != PM_OK) {
        device_log_error(own, &error);
        free(found);
        return false;
    }
    if (!found->is_right) report(own, node, &kind);
    own->gpu->verdicts = found;
    return found->is_right;
}

bool self_check_attention(device *own, const ggml_tensor *node, capabilities *trusted) {
    *trusted = own->gpu->caps;
    if (!attention_supports(trusted, node)) return false;
    if (self_check_passes(own, trusted, node)) return true;
    if (!attention_uses_matrix_units(trusted, node)) return false;
    trusted->mma_m = trusted->mma_n = trusted->mma_k = 0;
    return attention_supports(trusted, node) && self_check_passes(own, trusted, node);
}

void self_check_close(gpu *self) {
    for (verdict *entry = self->verdicts, *next; entry; entry = next) {
        next = entry->next;
        free(entry);
    }
}
