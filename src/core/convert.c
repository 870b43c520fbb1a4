#include "core/convert.h"

#include "core/handle.h"
#include "core/numbers.h"

pm_status pm_dtype_check(pm_dtype type, const char *field, const char *member, pm_error *error) {
    if (type == PM_F32 || type == PM_F16 || type == PM_BF16) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s%s is %d; it must be PM_F32, PM_F16 or PM_BF16",
                   field, member, (int)type);
}

void pm_convert_floats(pm_dtype from, const void *source, pm_dtype to, void *target, size_t count) {
    if (from == to) {
        memmove(target, source, count * pm_dtype_size(to));
        return;
    }
    for (size_t i = 0; i < count; i++)
        pm_store_float(to, target, i, pm_load_float(from, source, i));
}

pm_status pm_convert(pm_dtype from, const void *source, pm_dtype to, void *target, size_t count,
                     pm_error *error) {
    PM_TRY(pm_dtype_check(from, "from", "", error));
    PM_TRY(pm_dtype_check(to, "to", "", error));
    if (count == 0) return PM_OK;
    PM_REQUIRE(source, error);
    PM_REQUIRE(target, error);
    if (count > SIZE_MAX / sizeof(float))
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "count is %zu, more than memory can hold", count);
    pm_convert_floats(from, source, to, target, count);
    return PM_OK;
}
