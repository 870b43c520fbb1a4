/* The context that the shared options describe, and how reports show its device. */
#ifndef CLI_BASE_SHARED_H
#define CLI_BASE_SHARED_H

#include "json.h"
#include "options.h"
#include "packmul.h"

/* PM_PRECISION_INT8 unless --precision was given; never PM_PRECISION_DEFAULT. */
pm_precision shared_precision(const shared_options *shared);
/* For pm_product.flags. */
uint64_t shared_product_flags(const shared_options *shared);
/* "f32", "f16" or "int8". */
const char *precision_name(pm_precision precision);

/* Warnings and errors go to stderr, and with --verbose so does the rest. */
pm_context_options shared_context_options(const shared_options *shared);
/* Returns an exit status, having reported any failure. `device` may be NULL. */
int shared_open_context(const shared_options *shared, pm_context **context, pm_device_info *device);

/* "cpu", "discrete_gpu", "integrated_gpu" or "software_gpu". */
const char *device_kind_name(pm_device_kind kind);
/* A list with commas between its items, as an array. */
void json_put_list(json_writer *json, const char *key, const char *list);
/* The object that stands for a device in every command's JSON. */
void json_put_device(json_writer *json, const char *key, const pm_device_info *device);
/* Opens a report's outermost object or, if `json` is NULL, its first line. `precision` may be NULL.
 */
void print_heading(json_writer *json, const pm_device_info *device, const char *precision);

#endif
