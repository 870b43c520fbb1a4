/* Deliberate errors that the validation layer must report. Without them, a layer that fails to load
 * or has a check turned off would pass every other test. */
#include "engine.h"
#include "layer.h"

#include <stdlib.h>
#include <string.h>

static void require_layer(void) {
    if (getenv("PACKMUL_TEST_REQUIRE_VULKAN")) assert_non_null(getenv("PACKMUL_VULKAN_VALIDATE"));
    if (!getenv("PACKMUL_VULKAN_VALIDATE")) skip();
}

static void expect_finding(const char *identifier) {
    assert_true(engine.findings > 0);
    assert_non_null(strstr(engine.last_finding, identifier));
    engine.findings = 0;
}

static void an_error_reaches_the_librarys_log(void **state) {
    require_layer();
    fixture *f = fixture_open(state, NULL);
    pm_vulkan_device device = PM_INIT(pm_vulkan_device);
    ASSERT_OK(f, pm_vulkan_get_device(f->context, &device, &f->error));
    PFN_vkGetInstanceProcAddr look_up = (PFN_vkGetInstanceProcAddr)device.get_instance_proc_addr;
    VkBufferCreateInfo no_usage = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = 16};
    VkBuffer buffer = VK_NULL_HANDLE;
    assert_int_equal(f->logged_errors, 0);
    ((PFN_vkCreateBuffer)look_up(device.instance, "vkCreateBuffer"))(device.device, &no_usage, NULL,
                                                                     &buffer);
    ((PFN_vkDestroyBuffer)look_up(device.instance, "vkDestroyBuffer"))(device.device, buffer, NULL);
    assert_true(f->logged_errors > 0);
    f->logged_errors = 0;
}

static void a_missing_barrier_is_reported(void **state) {
    require_layer();
    engine_start(state, (engine_options){.features = ""});
    VkBuffer from = engine_allocate(64)->handle, to = engine_allocate(64)->handle;
    VkCommandBuffer commands = engine_begin();
    VK(CmdFillBuffer)(commands, from, 0, 64, 0);
    VK(CmdCopyBuffer)(commands, from, to, 1, &(VkBufferCopy){.size = 64});
    expect_finding("SYNC-HAZARD-READ-AFTER-WRITE");
}

/* Kernels reach memory by address, which only the layer's instrumented shaders can follow. */
static void kernels_stay_inside_their_buffers(void **state) {
    require_layer();
    /* Alone, as the layer recommends. No other test runs in this process. */
    setenv("VK_LAYER_GPUAV_ENABLE", "1", 1);
    setenv("VK_LAYER_VALIDATE_CORE", "0", 1);
    setenv("VK_LAYER_VALIDATE_SYNC", "0", 1);
    engine_start(state, (engine_options){.features = "integer_dot,subgroup"});
    fixture *f = fixture_open(state, NULL);
    layer one = layer_make(f, NULL);
    const char *families[] = {"tiled_i8", "vector_f32"};
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        assert_true(layer_use_family(f, &one, families[i]));
        assert_layer_multiplies(f, &one);
    }
    assert_int_equal(engine.findings, 0);

    /* The memory stays, so the kernel's reads are harmless, but they are in no buffer. */
    engine_buffer *gone = engine_allocate(X_BYTES);
    ASSERT_OK(f, pm_vulkan_wrap_buffer(f->context, gone->number, 0, X_BYTES, &one.product.x.buffer,
                                       &f->error));
    VK(DestroyBuffer)(engine.device, gone->handle, NULL);
    gone->handle = VK_NULL_HANDLE;
    ASSERT_OK(f, pm_multiply(f->context, &one.product, &f->error));
    pm_buffer_release(one.product.x.buffer);
    expect_finding("PhysicalStorageBuffer");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_VULKAN(an_error_reaches_the_librarys_log),
        WITH_ENGINE(a_missing_barrier_is_reported),
    };
    /* On request only: layer 1.4.341 often aborts in this mode, with "Resource deadlock avoided".
     */
    const struct CMUnitTest assisted[] = {WITH_ENGINE(kernels_stay_inside_their_buffers)};
    if (getenv("PACKMUL_TEST_GPU_ASSISTED")) return cmocka_run_group_tests(assisted, NULL, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
