#include "scenario.h"

#include <string.h>

static void check_transfers(fixture *f) {
    enum { SIZE = 5001 };
    uint8_t want[SIZE] = {0}, piece[SIZE];
    pm_buffer *buffer = fixture_buffer(f, want, SIZE);
    assert_int_equal(pm_buffer_size(buffer), SIZE);
    for (uint64_t seed = 1, round = 0; round < 20; round++) {
        size_t offset = fixture_random(&seed, SIZE),
               size = fixture_random(&seed, SIZE - offset + 1);
        ASSERT_OK(f, pm_buffer_read(buffer, offset, piece, size, &f->error));
        assert_memory_equal(piece, want + offset, size);
        for (size_t i = 0; i < size; i++) want[offset + i] = (uint8_t)fixture_random(&seed, 256);
        ASSERT_OK(f, pm_buffer_write(buffer, offset, want + offset, size, &f->error));
    }
    assert_memory_equal(fixture_read(f, buffer), want, SIZE);
}

static void any_range_is_written_and_read(void **state) {
    check_transfers(fixture_open(state, NULL));
    check_transfers(fixture_open(state, "allocation=1100"));
}

/* Threads share such a copy, in parts that do not divide it evenly. */
static void a_long_range_is_written_and_read(void **state) {
    enum { SIZE = (9 << 20) + 12345, MARGIN = 77 };
    fixture *f = fixture_open(state, NULL);
    uint8_t *want = fixture_alloc(f, MARGIN + SIZE + MARGIN), *got = fixture_alloc(f, SIZE + 1);
    pm_buffer *buffer = fixture_buffer(f, want, MARGIN + SIZE + MARGIN);
    for (uint64_t seed = 1, i = 0; i < SIZE; i++)
        want[MARGIN + i] = (uint8_t)(1 + fixture_random(&seed, 255));
    ASSERT_OK(f, pm_buffer_write(buffer, MARGIN, want + MARGIN, SIZE, &f->error));
    assert_int_equal(memcmp(fixture_read(f, buffer), want, MARGIN + SIZE + MARGIN), 0);
    ASSERT_OK(f, pm_buffer_read(buffer, MARGIN - 1, got, SIZE, &f->error));
    assert_int_equal(memcmp(got, want + MARGIN - 1, SIZE), 0);
    assert_int_equal(got[SIZE], 0);
}

static void ranges_and_sizes_are_checked(void **state) {
    fixture *f = fixture_open(state, NULL);
    char bytes[8] = {0};
    pm_buffer *buffer = fixture_buffer(f, bytes, sizeof bytes);
    ASSERT_FAILS(f, pm_buffer_write(buffer, 1, bytes, 8, &f->error), PM_ERROR_ARGUMENT,
                 "8 bytes from offset 1 do not fit in a buffer of 8 bytes");
    ASSERT_FAILS(f, pm_buffer_read(buffer, UINT64_MAX, bytes, 2, &f->error), PM_ERROR_ARGUMENT,
                 "do not fit");
    ASSERT_FAILS(f, pm_buffer_write(buffer, 0, NULL, 8, &f->error), PM_ERROR_ARGUMENT,
                 "data is NULL");
    ASSERT_OK(f, pm_buffer_read(fixture_buffer(f, NULL, 0), 0, NULL, 0, &f->error));
    ASSERT_FAILS(f, pm_buffer_create(f->context, UINT64_MAX, &buffer, &f->error),
                 PM_ERROR_DEVICE_MEMORY, "18446744073709551615 bytes are needed");
    assert_null(buffer);
}

static void the_cpu_works_in_wrapped_memory(void **state) {
    fixture *f = fixture_open(state, NULL);
    float numbers[] = {1, 2, 3, 4, 10, 100, 0, 0}; /* W, x and y */
    pm_buffer *all, *y;
    ASSERT_OK(f, pm_buffer_wrap(f->context, numbers, sizeof numbers, &all, &f->error));
    ASSERT_OK(f, pm_buffer_wrap(f->context, numbers + 6, 2 * sizeof(float), &y, &f->error));
    pm_product product = {sizeof product,         .x = {all, .offset = 4 * sizeof(float)},
                          .y.buffer = y,          .n = 1,
                          .unpacked.buffer = all, .unpacked_m = 2,
                          .unpacked_k = 2};
    ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
    assert_true(numbers[6] == 210 && numbers[7] == 430);
    product.x.offset += sizeof(float);
    ASSERT_FAILS(f, pm_multiply(f->context, &product, &f->error), PM_ERROR_ARGUMENT,
                 "y overlaps x");
    pm_buffer_release(all);
    pm_buffer_release(y);
    ASSERT_FAILS(f, pm_buffer_wrap(f->context, NULL, 4, &y, &f->error), PM_ERROR_ARGUMENT,
                 "memory is NULL");
    ASSERT_FAILS(f, pm_buffer_wrap(f->context, numbers, UINT64_MAX, &y, &f->error),
                 PM_ERROR_ARGUMENT, "more than memory");
}

static void a_gpu_wraps_no_host_memory(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_buffer *buffer;
    ASSERT_FAILS(f, pm_buffer_wrap(f->context, f, 4, &buffer, &f->error), PM_ERROR_UNSUPPORTED,
                 "cannot use host memory in place");
}

static void the_cpu_has_no_vulkan_handles(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_vulkan_device device = PM_INIT(pm_vulkan_device);
    pm_buffer *buffer = fixture_buffer(f, NULL, 4);
    const char *words = "is cpu, not a Vulkan device";
    const pm_status refused = PM_ERROR_UNSUPPORTED;
    ASSERT_FAILS(f, pm_vulkan_get_device(f->context, &device, &f->error), refused, words);
    ASSERT_FAILS(f, pm_vulkan_get_buffer(buffer, NULL, NULL, NULL, &f->error), refused, words);
    ASSERT_FAILS(f, pm_vulkan_wrap_buffer(f->context, 1, 0, 4, &buffer, &f->error), refused, words);
    ASSERT_FAILS(f, pm_vulkan_encode(fixture_recording(f), f, &f->error), refused, words);
}

static void a_vulkan_buffer_can_be_wrapped_again(void **state) {
    fixture *f = fixture_open(state, "allocation=4096");
    const char text[32] = "the first halfXXthe second half";
    uint64_t handle, offset, address, inner_address;
    pm_buffer *whole = fixture_buffer(f, text, sizeof text), *half;
    ASSERT_OK(f, pm_vulkan_get_buffer(whole, &handle, &offset, &address, &f->error));
    ASSERT_OK(f, pm_vulkan_wrap_buffer(f->context, handle, offset + 16, 16, &half, &f->error));
    assert_string_equal(fixture_read(f, half), "the second half");
    ASSERT_OK(f, pm_vulkan_get_buffer(half, NULL, NULL, &inner_address, &f->error));
    assert_int_equal(inner_address, address + 16);
    pm_buffer_release(half);

    ASSERT_FAILS(f, pm_vulkan_wrap_buffer(f->context, handle, 8, 16, &half, &f->error),
                 PM_ERROR_ARGUMENT, "multiple of 16");
    ASSERT_FAILS(f, pm_vulkan_wrap_buffer(f->context, handle, 0, UINT64_MAX, &half, &f->error),
                 PM_ERROR_ARGUMENT, "VK_WHOLE_SIZE");
    ASSERT_FAILS(
        f, pm_vulkan_get_buffer(fixture_buffer(f, NULL, 4097), &handle, NULL, NULL, &f->error),
        PM_ERROR_UNSUPPORTED, "lie in 2 allocations");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(any_range_is_written_and_read),
        ON_GPU(a_long_range_is_written_and_read),
        ON_EVERY_DEVICE(ranges_and_sizes_are_checked),
        ON_CPU(the_cpu_works_in_wrapped_memory),
        ON_SPY(a_gpu_wraps_no_host_memory),
        ON_CPU(the_cpu_has_no_vulkan_handles),
        ON_VULKAN(a_vulkan_buffer_can_be_wrapped_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
