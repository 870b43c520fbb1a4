/* Preparing survives every failure, and enqueuing does nothing that could fail. */
#include "life.h"

#include <stdlib.h>
#include <string.h>

/* Rounding x and a gate with an f16 y both need the workspace. */
static pm_status prepare(life *self, pm_prepared **prepared) {
    pm_product product = {sizeof product,       .weight = self->weight,
                          .y.type = PM_F16,     .n = LIFE_N,
                          .gate = self->weight, .input_rounding = PM_INPUT_INT8_PER_TOKEN};
    pm_status status = pm_buffer_placeholder(self->context, 0, &product.x.buffer, &self->error);
    if (status == PM_OK)
        status = pm_buffer_placeholder(self->context, 1, &product.y.buffer, &self->error);
    if (status == PM_OK)
        status = pm_prepared_create(self->context, (const pm_product *[]){&product}, 1, prepared,
                                    &self->error);
    pm_buffer_release(product.x.buffer);
    pm_buffer_release(product.y.buffer);
    return status;
}

static pm_status prepare_and_release(life *self) {
    pm_prepared *prepared = NULL;
    pm_status status = prepare(self, &prepared);
    assert_int_equal(prepared != NULL, status == PM_OK);
    pm_prepared_release(prepared);
    return status;
}

static bool is_cpu(const life *self) { return strcmp(self->options.device, "cpu") == 0; }

/* A driver allocates as it pleases, also to record a command. */
static heap_scope scope_of(const life *self) {
    return is_cpu(self) ? HEAP_ALL_CODE : HEAP_OWN_CODE;
}

static void a_failure_in_preparing_leaks_nothing(void **state) {
    ((fixture *)*state)->options.threads = 1; /* A fault strikes only the calling thread. */
    life *self = life_make(fixture_open(state, NULL));
    self->lent = self->f->context;
    sweep plan = {(step[]){open_context, create_weight, prepare_and_release, NULL},
                  {.site = HEAP_FAULT},
                  scope_of(self),
                  {PM_ERROR_HOST_MEMORY, PM_ERROR_DEVICE_MEMORY},
                  "",
                  true};
    assert_true(life_sweep(self, plan) > 0);
}

typedef struct call {
    life *self;
    pm_prepared *prepared;
    pm_span workspace;
    fault_site site;
    pm_status status;
} call;

static void enqueue_with_fault(void *user, void *queue) {
    call *own = user;
    pm_span spans[] = {{.buffer = own->self->input}, {.buffer = own->self->output}};
    heap_watch(scope_of(own->self));
    fault_plan((fault){.site = own->site});
    own->status =
        pm_prepared_enqueue(own->prepared, spans, 2, &own->workspace, queue, &own->self->error);
    fault_end();
    heap_watch(HEAP_UNWATCHED);
}

/* A fault strikes the first allocation, the first write to a file, or the first Vulkan call with a
 * result, which all that allocate, compile or wait have. Each product's first run is the one tried.
 */
static void enqueuing_uses_no_heap_driver_or_disk(void **state) {
    ((fixture *)*state)->options.threads = 1; /* OpenMP allocates when it starts its threads. */
    fixture *f = fixture_open(state, NULL);
    life *self = life_make(f);
    self->lent = f->context;
    assert_int_equal(life_run(self, (step[]){open_context, OPERANDS, NULL}), PM_OK);
    const fault_site sites[] = {HEAP_FAULT, DRIVER_FAULT, DISK_FAULT};
    for (size_t i = 0; i < sizeof sites / sizeof *sites; i++) {
        call own = {.self = self, .site = sites[i], .status = PM_ERROR_CANCELLED};
        assert_int_equal(prepare(self, &own.prepared), PM_OK);
        assert_int_equal(clear_output(self), PM_OK);
        own.workspace.buffer = fixture_buffer(f, NULL, pm_prepared_workspace(own.prepared));
        if (is_cpu(self)) {
            enqueue_with_fault(&own, NULL);
        } else {
            pm_recording *recording = fixture_recording(f);
            pm_vulkan_dispatches lent = {sizeof lent, .write = enqueue_with_fault, .user = &own};
            ASSERT_OK(f, pm_vulkan_record_dispatches(recording, &lent, &f->error));
            fixture_run(f, recording);
        }
        if (fault_victim()) fail_msg("enqueuing called %s", fault_victim());
        assert_int_equal(own.status, PM_OK);
        static const uint16_t zeros[LIFE_M];
        assert_memory_not_equal(fixture_read(f, self->output), zeros, sizeof zeros);
        pm_prepared_release(own.prepared);
    }
    life_end(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(a_failure_in_preparing_leaks_nothing),
        ON_VULKAN(a_failure_in_preparing_leaks_nothing),
        ON_CPU(enqueuing_uses_no_heap_driver_or_disk),
        ON_VULKAN(enqueuing_uses_no_heap_driver_or_disk),
    };
    setenv("PACKMUL_DISABLE", "matrix", true);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
