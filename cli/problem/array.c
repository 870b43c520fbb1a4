#include "array.h"

#include "base/report.h"

#include <stdlib.h>
#include <string.h>

/* Sets the strides, and returns the elements spanned, or 0 if they are too many. */
static uint64_t lay_out(array *self, const layout *shape) {
    uint64_t *strides[] = {&self->view.row_stride, &self->view.batch_stride[0],
                           &self->view.batch_stride[1]};
    const uint64_t lengths[] = {self->rows, self->batch[0], self->batch[1]};
    uint64_t span = self->columns;
    const char *order = shape->order ? shape->order : "r01";
    for (const char *name = order; *name; name++) {
        int axis = *name == 'r' ? 0 : *name - '0' + 1;
        *strides[axis] = span + (shape->snug && name > order ? 0 : shape->gap);
        if (*strides[axis] > (SIZE_MAX >> 4) / lengths[axis]) return 0;
        if (lengths[axis] > 1 || shape->snug) span = *strides[axis] * lengths[axis];
    }
    /* A stride that is never taken must still be within the library's limits. */
    for (size_t axis = 1; axis < 3 && !shape->snug; axis++)
        if (lengths[axis] == 1) *strides[axis] = 0;
    return span;
}

pm_status array_allocate(array *self, const layout *shape, uint16_t poison, pm_error *error) {
    uint64_t span = lay_out(self, shape);
    size_t guard = shape->snug ? 0 : GUARD_BYTES;
    self->view.type = shape->type;
    self->view.offset = guard + shape->skew * element_size(shape->type);
    self->size = self->view.offset + span * element_size(shape->type) + guard;
    uint16_t *halves = span ? malloc(self->size) : NULL;
    if (!halves) return OUT_OF_MEMORY(error);
    for (size_t i = 0, count = self->size / 2; i < count; i++) halves[i] = poison;
    self->bytes = (unsigned char *)halves;
    return PM_OK;
}

pm_status array_upload(array *self, pm_context *context, pm_error *error) {
    if (!self->bytes) return PM_OK;
    PASS_ON(pm_buffer_create(context, self->size, &self->view.buffer, error));
    return pm_buffer_write(self->view.buffer, 0, self->bytes, self->size, error);
}

void array_release(array *self) {
    pm_buffer_release(self->view.buffer);
    free(self->bytes);
    *self = (array){0};
}

uint64_t array_lines(const array *self) { return self->rows * self->batch[0] * self->batch[1]; }

size_t array_place(const array *self, uint64_t line) {
    const pm_view *view = &self->view;
    uint64_t batch = line / self->rows;
    uint64_t element = line % self->rows * view->row_stride +
                       batch % self->batch[0] * view->batch_stride[0] +
                       batch / self->batch[0] * view->batch_stride[1];
    return view->offset + element * element_size(view->type);
}

bool array_repeats(const array *self, uint64_t line) {
    uint64_t batch = line / self->rows;
    return (batch % self->batch[0] && !self->view.batch_stride[0]) ||
           (batch / self->batch[0] && !self->view.batch_stride[1]);
}

static void convert(pm_dtype from, const void *source, pm_dtype to, void *target, size_t count) {
    if (from == to)
        memcpy(target, source, count * element_size(to));
    else
        pm_convert(from, source, to, target, count, NULL);
}

void array_put(array *self, uint64_t line, const float *values) {
    convert(PM_F32, values, self->view.type, self->bytes + array_place(self, line), self->columns);
}

void array_get(const array *self, const unsigned char *bytes, uint64_t line, float *values) {
    convert(self->view.type, bytes + array_place(self, line), PM_F32, values, self->columns);
}
