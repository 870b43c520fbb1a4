#include "results.h"

#include "base/report.h"
#include "base/text_file.h"

#include <json-c/json_object.h>
#include <json-c/json_tokener.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define COPY_TEXT(target, text) snprintf(target, sizeof(target), "%s", text)

/* A plot travels without the run's warnings, so the name says if the peer was at a disadvantage. */
static void name_peer(results *self, const char *name, const char *version, const char *lacks) {
    snprintf(self->peer, sizeof self->peer, "%s %s%s%.*s", name, version, *lacks ? ", no " : "",
             (int)strcspn(lacks, ","), lacks);
}

results results_begin(const session *on) {
    results self = {.batch_invariant = on->flags & PM_PRODUCT_BATCH_INVARIANT};
    COPY_TEXT(self.version, pm_version());
    COPY_TEXT(self.device, on->device.name);
    COPY_TEXT(self.driver, on->device.driver);
    COPY_TEXT(self.precision, precision_name(on->precision));
    if (on->ggml) name_peer(&self, "ggml", on->ggml->api.version(), on->ggml->lacks);
    return self;
}

int results_add(results *self, const result_row *row) {
    result_row *grown = realloc(self->rows, (self->count + 1) * sizeof *grown);
    if (!grown) return FAIL("out of memory");
    self->rows = grown;
    self->rows[self->count++] = *row;
    return STATUS_OK;
}

static bool same_case(const result_row *a, const result_row *b) {
    return a->item.n == b->item.n && a->item.tensor_index == b->item.tensor_index &&
           cases_share_shape(&a->item, &b->item);
}

bool results_is_main(const results *self, const result_row *row) {
    if (!(row->time > 0)) return false;
    if (row->chosen) return true;
    if (row > self->rows && same_case(row - 1, row)) return false;
    for (const result_row *other = row; other < self->rows + self->count && same_case(other, row);
         other++)
        if (other->chosen) return false;
    return true;
}

double floor_time(const device_floor *floor, const result_row *row) {
    if (!(floor->bytes_per_second > 0 && floor->operations_per_second > 0)) return NAN;
    return floor->launch + 1e6 * fmax(row->weight_bytes / floor->bytes_per_second,
                                      row->operations / floor->operations_per_second);
}

/* NULL unless it is there and of this type. */
static json_object *member(json_object *object, const char *key, json_type type) {
    json_object *value = NULL;
    json_object_object_get_ex(object, key, &value);
    return json_object_is_type(value, type) ? value : NULL;
}

static const char *text_of(json_object *object, const char *key) {
    json_object *value = member(object, key, json_type_string);
    return value ? json_object_get_string(value) : "";
}

static bool flag_of(json_object *object, const char *key) {
    return json_object_get_boolean(member(object, key, json_type_boolean));
}

/* NaN unless it is above 0 and of a size that a measurement can have. */
static double number_of(json_object *object, const char *key) {
    json_object *value = member(object, key, json_type_double);
    double number = json_object_get_double(value ? value : member(object, key, json_type_int));
    return number > 1e-15 && number < 1e15 ? number : NAN;
}

static uint64_t count_of(json_object *object, const char *key) {
    double number = number_of(object, key);
    return number <= INT32_MAX ? (uint64_t)number : 0;
}

static int read_row(const char *path, json_object *object, results *self) {
    result_row row = {.item = {.m = count_of(object, "m"),
                               .n = count_of(object, "n"),
                               .k = count_of(object, "k"),
                               .batch = count_of(object, "batch"),
                               .experts = count_of(object, "experts"),
                               .used = count_of(object, "used")},
                      .chosen = flag_of(object, "chosen"),
                      .cut = flag_of(object, "cut"),
                      .time = number_of(object, "microseconds"),
                      .low = number_of(object, "low_microseconds"),
                      .high = number_of(object, "high_microseconds"),
                      .peer_time =
                          number_of(member(object, "peer", json_type_object), "microseconds")};
    row.weight_bytes = number_of(object, "gigabytes_per_second") * row.time * 1e3;
    row.operations = number_of(object, "teraflops") * row.time * 1e6;
    if (strcmp(text_of(object, "activations"), ACTIVATIONS_NAMES[ACTIVATIONS_OUTLIERS]) == 0)
        row.item.x_kind = ACTIVATIONS_OUTLIERS;
    for (pm_dtype type = PM_F32; DTYPE_NAMES[type]; type++)
        if (strcmp(text_of(object, "dtype"), DTYPE_NAMES[type]) == 0) row.item.dtype = type;
    COPY_TEXT(row.item.class_name, text_of(object, "class"));
    COPY_TEXT(row.item.format.name, text_of(object, "format"));
    COPY_TEXT(row.route, text_of(object, "route"));
    if (row.item.m && row.item.n && row.item.k && row.item.format.name[0])
        return results_add(self, &row);
    return FAIL("%s: results[%zu] lacks its format, m, n or k", path, self->count);
}

static int read_document(const char *path, json_object *root, results *self) {
    json_object *rows = member(root, "results", json_type_array);
    json_object *device = member(root, "device", json_type_object);
    json_object *peer = member(root, "peer", json_type_object);
    json_object *floor = member(root, "floor", json_type_object);
    if (!rows || !device)
        return FAIL("'%s' is not the whole output of 'packmul bench --json'", path);
    COPY_TEXT(self->version, text_of(root, "version"));
    COPY_TEXT(self->device, text_of(device, "name"));
    COPY_TEXT(self->driver, text_of(device, "driver"));
    COPY_TEXT(self->precision, text_of(root, "precision"));
    self->batch_invariant = flag_of(root, "batch_invariant");
    json_object *lacks = member(peer, "lacks", json_type_array);
    const char *lack = lacks ? json_object_get_string(json_object_array_get_idx(lacks, 0)) : NULL;
    if (peer) name_peer(self, text_of(peer, "name"), text_of(peer, "version"), lack ? lack : "");
    self->floor = (device_floor){fmax(number_of(floor, "launch_microseconds"), 0),
                                 fmax(number_of(floor, "gigabytes_per_second") * 1e9, 0),
                                 fmax(number_of(floor, "teraflops") * 1e12, 0)};
    for (size_t i = 0; i < json_object_array_length(rows); i++)
        TRY(read_row(path, json_object_array_get_idx(rows, i), self));
    return STATUS_OK;
}

int results_read(const char *path, results *self) {
    *self = (results){0};
    char *text;
    TRY(text_file_read(path, "the output of 'packmul bench --json'", &text));
    json_object *root = json_tokener_parse(text);
    free(text);
    int status = read_document(path, root, self);
    json_object_put(root);
    return status;
}
