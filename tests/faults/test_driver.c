/* Each Vulkan call fails in turn, the allocations among them, and the device is lost at each call
 * that can say so. */
#include "driver.h"
#include "life.h"

#include <string.h>

/* Both staging buffers are then in use at once. */
enum { LONG_BYTES = 5 << 20 };
static char sent[LONG_BYTES], received[LONG_BYTES];

static pm_status create_long_buffer(life *self) {
    return pm_buffer_create(self->context, LONG_BYTES, &self->input, &self->error);
}

static pm_status write_long_buffer(life *self) {
    sent[0] = ++sent[LONG_BYTES - 1];
    return pm_buffer_write(self->input, 0, sent, LONG_BYTES, &self->error);
}

static pm_status read_long_buffer(life *self) {
    pm_status status = pm_buffer_read(self->input, 0, received, LONG_BYTES, &self->error);
    if (status == PM_OK) assert_int_equal(memcmp(sent, received, LONG_BYTES), 0);
    return status;
}

static const step TRANSFERS[] = {open_context, create_long_buffer, write_long_buffer,
                                 read_long_buffer, NULL};
static const step PRODUCTS[] = {open_context, OPERANDS, RECORDED_PRODUCTS, NULL};

/* One that splits k, which takes scratch memory. */
static const char *route_with_scratch(fixture *f) {
    pm_route_info route = PM_INIT(pm_route_info);
    for (size_t i = 0; !route.name || !strstr(route.name, ".k"); i++)
        ASSERT_OK(f, pm_route_describe(f->context, i, NULL, &route, &f->error));
    return route.name;
}

/* Each life probes the matrix units, checks a family of kernels, and submits each job alone. */
static life *life_of_products(void **state) {
    life *self = life_share_device(life_make(fixture_open(state, NULL)));
    self->options.limits = "submit=1";
    self->route = route_with_scratch(self->f);
    return self;
}

static life *life_without_probe(void **state) {
    ((fixture *)*state)->options.disable = "matrix";
    return life_make(fixture_open(state, NULL));
}

static void sweep_failures(life *self, const step *steps) {
    const pm_status status = PM_ERROR_DEVICE_MEMORY;
    driver.failure = VK_ERROR_OUT_OF_DEVICE_MEMORY;
    sweep plan = {steps,    {.site = DRIVER_FAULT}, HEAP_OWN_CODE,
                  {status}, "out of device memory", false};
    assert_true(life_sweep(self, plan) > 0);
}

static void sweep_losses(life *self, const step *steps) {
    sweep plan = {
        steps, {.site = DEVICE_LOSS}, HEAP_OWN_CODE, {PM_ERROR_DEVICE_LOST}, "open a new context",
        true};
    assert_true(life_sweep(self, plan) > 0);
}

static void failures_while_opening(void **state) {
    sweep_failures(life_without_probe(state), (step[]){open_context, NULL});
}

static void failures_and_losses_in_transfers(void **state) {
    life *self = life_share_device(life_without_probe(state));
    sweep_losses(self, TRANSFERS);
    self->lent = self->f->context;
    sweep_failures(self, TRANSFERS);
}

static void failures_and_losses_in_products(void **state) {
    life *self = life_of_products(state);
    sweep_failures(self, PRODUCTS);
    sweep_losses(self, PRODUCTS);
}

static void a_lost_device_harms_neither_another_nor_the_next(void **state) {
    life *victim = life_without_probe(state), *bystander = life_make(victim->f);
    bystander->lent = victim->f->context;
    assert_int_equal(life_run(bystander, (step[]){ONE_PRODUCT, NULL}), PM_OK);
    long handles = driver.handles;
    assert_int_equal(life_run(victim, (step[]){open_context, OPERANDS, NULL}), PM_OK);
    fault_plan((fault){.site = DEVICE_LOSS});
    assert_int_equal(write_input(victim), PM_ERROR_DEVICE_LOST);
    assert_int_equal(multiply(victim), PM_ERROR_DEVICE_LOST);
    assert_non_null(strstr(victim->error.message, "open a new one"));

    assert_int_equal(life_run(bystander, (step[]){clear_output, multiply, read_product, NULL}),
                     PM_OK);
    life_end(victim);
    life_live(victim, (step[]){ONE_PRODUCT, NULL});
    assert_int_equal(driver.handles, handles);
    life_end(bystander);
}

static VkResult finish_but_fail(VkQueue queue) {
    driver.real.QueueWaitIdle(queue);
    driver.is_busy = false;
    return VK_ERROR_OUT_OF_HOST_MEMORY;
}

static VkResult fail_to_wait(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all,
                             uint64_t timeout) {
    (void)device, (void)count, (void)fences, (void)all, (void)timeout;
    return VK_ERROR_OUT_OF_HOST_MEMORY;
}

static VkResult fail_to_poll(VkDevice device, VkFence fence) {
    return fail_to_wait(device, 1, &fence, VK_TRUE, 0);
}

static void a_device_that_cannot_be_waited_for_is_lost(void **state) {
    life *self = life_without_probe(state);
    driver.overrides = (driver_override[]){OVERRIDE(WaitForFences, fail_to_wait),
                                           OVERRIDE(GetFenceStatus, fail_to_poll),
                                           OVERRIDE(QueueWaitIdle, finish_but_fail),
                                           {0}};
    pm_status status = life_run(self, (step[]){open_context, create_input, write_input, NULL});
    driver.overrides = NULL;
    life_end(self);
    assert_int_equal(status, PM_ERROR_DEVICE_LOST);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_VULKAN(failures_while_opening),
        ON_VULKAN(failures_and_losses_in_transfers),
        ON_VULKAN(failures_and_losses_in_products),
        ON_VULKAN(a_lost_device_harms_neither_another_nor_the_next),
        ON_VULKAN(a_device_that_cannot_be_waited_for_is_lost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
