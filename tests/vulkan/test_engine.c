/* Sharing a device, memory and command buffers with an engine, through the public API. */
#include "engine.h"
#include "layer.h"

#include <string.h>

enum { MARK = 0xa5, ARENA_BYTES = 65536 };

static const char *features_of(fixture *f, const pm_context *context) {
    pm_device_info info = PM_INIT(pm_device_info);
    ASSERT_OK(f, pm_context_device(context, &info, &f->error));
    return info.features;
}

static void check_families(void **state, engine_options options) {
    static const struct {
        const char *name, *feature;
    } families[] = {{"vector_f32", ""},
                    {"tiled_f32", ""},
                    {"vector_i8", "integer_dot"},
                    {"fragment", "matrix"}};
    engine_start(state, options);
    fixture *f = fixture_open(state, NULL);
    assert_string_equal(features_of(f, f->context), engine.features);
    layer one = layer_make(f, NULL);
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        bool offered = layer_use_family(f, &one, families[i].name);
        assert_int_equal(offered, strstr(engine.features, families[i].feature) != NULL);
        if (offered) assert_layer_multiplies(f, &one);
    }
}

static void a_device_with_all_features(void **state) { check_families(state, (engine_options){0}); }

static void a_vulkan_1_2_device_with_no_features(void **state) {
    check_families(state, (engine_options){.features = "", .api_version = VK_API_VERSION_1_2});
}

static void a_vulkan_1_2_device_with_extensions(void **state) {
    check_families(state, (engine_options){.features = "integer_dot,subgroup",
                                           .api_version = VK_API_VERSION_1_2});
}

static void a_wrong_description_is_refused(void **state) {
    engine_start(state, (engine_options){.features = ""});
    fixture *f = *state;
    const pm_vulkan_device right = engine.shared;
    pm_context *context;
    engine.shared.api_version = VK_API_VERSION_1_1;
    ASSERT_FAILS(f, pm_context_open(&f->options, &context, &f->error), PM_ERROR_UNSUPPORTED,
                 "needs Vulkan 1.2");
    engine.shared = right;
    engine.shared.features = "tensor";
    ASSERT_FAILS(f, pm_context_open(&f->options, &context, &f->error), PM_ERROR_ARGUMENT,
                 "unknown feature \"tensor\"");
    engine.shared = right;
    engine.shared.queue = NULL;
    ASSERT_FAILS(f, pm_context_open(&f->options, &context, &f->error), PM_ERROR_ARGUMENT, "queue");
}

static struct { int depth, submissions, unlocked_submissions; } queue_use;

static void lock_queue(void *depth) { assert_int_equal((*(int *)depth)++, 0); }

static void unlock_queue(void *depth) { assert_int_equal((*(int *)depth)--, 1); }

static VkResult watch_submission(VkQueue queue, uint32_t count, const VkSubmitInfo *submissions,
                                 VkFence fence) {
    queue_use.submissions++;
    queue_use.unlocked_submissions += queue_use.depth == 0;
    return VK(QueueSubmit)(queue, count, submissions, fence);
}

static PFN_vkVoidFunction watch_the_queue(const char *name) {
    return strcmp(name, "vkQueueSubmit") == 0 ? (PFN_vkVoidFunction)watch_submission : NULL;
}

static void every_submission_holds_the_engines_lock(void **state) {
    engine_start(state, (engine_options){.replace = watch_the_queue});
    fixture *f = *state;
    pm_context *context;
    engine.shared.queue_user = &queue_use.depth;
    engine.shared.lock_queue = lock_queue;
    ASSERT_FAILS(f, pm_context_open(&f->options, &context, &f->error), PM_ERROR_ARGUMENT,
                 "unlock_queue");
    engine.shared.unlock_queue = unlock_queue;

    layer one = layer_make(fixture_open(state, NULL), NULL);
    assert_layer_multiplies(f, &one);
    assert_true(queue_use.submissions > 0);
    assert_int_equal(queue_use.unlocked_submissions, 0);
    assert_int_equal(queue_use.depth, 0);

    pm_vulkan_device handed_back = PM_INIT(pm_vulkan_device);
    ASSERT_OK(f, pm_vulkan_get_device(f->context, &handed_back, &f->error));
    assert_ptr_equal(handed_back.device, engine.device);
    assert_ptr_equal(handed_back.queue, engine.queue);
    handed_back.lock_queue(handed_back.queue_user);
    assert_int_equal(queue_use.depth, 1);
    handed_back.unlock_queue(handed_back.queue_user);
}

static pm_buffer *wrap(fixture *f, const engine_buffer *arena, uint64_t offset, uint64_t size) {
    pm_buffer *buffer;
    ASSERT_OK(f,
              pm_vulkan_wrap_buffer(f->context, arena->number, offset, size, &buffer, &f->error));
    return buffer;
}

static void a_product_lives_in_the_engines_buffer(void **state) {
    enum { X_AT = 48, Y_AT = 4112, Y_SKEW = 20, STORAGE_AT = 8192 + 128, W_SKEW = 256 };
    engine_start(state, (engine_options){0});
    fixture *f = fixture_open(state, NULL);
    engine_buffer *arena = engine_allocate(ARENA_BYTES);
    memset(arena->bytes, MARK, ARENA_BYTES);
    pm_weight_options options = {sizeof options, wrap(f, arena, STORAGE_AT, 32768),
                                 .storage_offset = W_SKEW};
    layer one = layer_make(f, &options);
    memcpy(arena->bytes + X_AT, one.x, X_BYTES);
    one.product.x.buffer = wrap(f, arena, X_AT, X_BYTES);
    one.product.y = (pm_view){wrap(f, arena, Y_AT, Y_SKEW + Y_BYTES), .offset = Y_SKEW};
    assert_layer_multiplies(f, &one);
    assert_layer_output(&one, arena->bytes + Y_AT + Y_SKEW);

    uint64_t handle, offset, address, weight_bytes;
    ASSERT_OK(f, pm_vulkan_get_buffer(one.product.y.buffer, &handle, &offset, &address, &f->error));
    VkBufferDeviceAddressInfo whole = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = arena->handle};
    assert_int_equal(handle, arena->number);
    assert_int_equal(offset, Y_AT);
    assert_int_equal(address, VK(GetBufferDeviceAddress)(engine.device, &whole) + Y_AT);

    /* With the engine's copy of the weight zeroed, the product must be zero. */
    ASSERT_OK(f, pm_weight_size(f->context, &one.rows.desc, &weight_bytes, &f->error));
    memset(arena->bytes + STORAGE_AT + W_SKEW, 0, weight_bytes);
    ASSERT_OK(f, pm_multiply(f->context, &one.product, &f->error));
    const float *y = (const float *)(arena->bytes + Y_AT + Y_SKEW);
    for (size_t i = 0; i < Y_BYTES / sizeof *y; i++) assert_true(y[i] == 0);

    memset(arena->bytes + STORAGE_AT + W_SKEW, MARK, weight_bytes);
    memset(arena->bytes + X_AT, MARK, X_BYTES);
    memset(arena->bytes + Y_AT + Y_SKEW, MARK, Y_BYTES);
    assert_memory_equal(arena->bytes, memset(fixture_alloc(f, ARENA_BYTES), MARK, ARENA_BYTES),
                        ARENA_BYTES);
    pm_buffer_release(options.storage);
    pm_buffer_release(one.product.x.buffer);
    pm_buffer_release(one.product.y.buffer);
}

static void a_range_past_the_engines_buffer_is_refused(void **state) {
    engine_start(state, (engine_options){.features = ""});
    fixture *f = fixture_open(state, NULL);
    uint64_t arena = engine_allocate(ARENA_BYTES)->number;
    pm_buffer *buffer;
    ASSERT_FAILS(f, pm_vulkan_wrap_buffer(f->context, arena, 16, ARENA_BYTES, &buffer, &f->error),
                 PM_ERROR_ARGUMENT, "do not fit a VkBuffer");
}

static VkBufferCopy region_of(fixture *f, const pm_buffer *buffer, VkBuffer *handle) {
    uint64_t number, offset;
    ASSERT_OK(f, pm_vulkan_get_buffer(buffer, &number, &offset, NULL, &f->error));
    memcpy(handle, &number, sizeof number);
    return (VkBufferCopy){offset, offset, pm_buffer_size(buffer)};
}

/* The engine copies x in and y out with no barriers of its own, which the layer would report. */
static void the_engines_commands_replay_with_new_inputs(void **state) {
    engine_start(state, (engine_options){0});
    fixture *f = fixture_open(state, NULL);
    layer one = layer_make(f, NULL);
    layer_use_family(f, &one, "fragment"); /* if it can: that has two passes, and scratch memory */
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_product(recording, &one.product, &f->error));

    engine_buffer *input = engine_allocate(X_BYTES), *output = engine_allocate(Y_BYTES);
    VkBuffer x, y;
    VkBufferCopy in = region_of(f, one.product.x.buffer, &x);
    VkBufferCopy out = region_of(f, one.product.y.buffer, &y);
    in.srcOffset = out.dstOffset = 0;
    VkMemoryBarrier to_host = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_TRANSFER_WRITE_BIT,
                               VK_ACCESS_HOST_READ_BIT};
    VkCommandBuffer commands = engine_begin();
    VK(CmdCopyBuffer)(commands, input->handle, x, 1, &in);
    ASSERT_OK(f, pm_vulkan_encode(fixture_recording(f), commands, &f->error));
    ASSERT_OK(f, pm_vulkan_encode(recording, commands, &f->error));
    VK(CmdCopyBuffer)(commands, y, output->handle, 1, &out);
    PFN_vkCmdPipelineBarrier barrier = VK(CmdPipelineBarrier);
    barrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &to_host, 0,
            NULL, 0, NULL);
    ASSERT_VK(VK(EndCommandBuffer)(commands));

    for (uint64_t seed = 2; seed < 5; seed++) {
        layer_draw_x(&one, seed);
        memcpy(input->bytes, one.x, X_BYTES);
        engine_run(commands);
        assert_layer_output(&one, output->bytes);
        /* The library's own submission leaves the engine's commands valid. */
        fixture_run(f, recording);
    }
}

static void count_call(void *calls, void *command_buffer) {
    assert_non_null(command_buffer);
    ++*(int *)calls;
}

/* tests/plugin has real dispatches between products. */
static void an_engines_dispatches_are_written_once_for_many_submissions(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_recording *recording = fixture_recording(f);
    int calls = 0;
    pm_vulkan_dispatches own = {sizeof own, .user = &calls};
    ASSERT_FAILS(f, pm_vulkan_record_dispatches(recording, &own, &f->error), PM_ERROR_ARGUMENT,
                 "write is NULL");
    own.write = count_call;
    own.estimated_seconds = -1;
    ASSERT_FAILS(f, pm_vulkan_record_dispatches(recording, &own, &f->error), PM_ERROR_ARGUMENT,
                 "estimated_seconds is -1");
    own.estimated_seconds = 0;
    ASSERT_OK(f, pm_vulkan_record_dispatches(recording, &own, &f->error));
    fixture_run(f, recording);
    fixture_run(f, recording);
    assert_int_equal(calls, 1);
    ASSERT_OK(f, pm_vulkan_record_dispatches(recording, &own, &f->error));
    fixture_run(f, recording);
    assert_int_equal(calls, 3);
}

static int barriers;

static void count_barrier(VkCommandBuffer commands, VkPipelineStageFlags from,
                          VkPipelineStageFlags to, VkDependencyFlags flags, uint32_t count,
                          const VkMemoryBarrier *memory, uint32_t buffer_count,
                          const VkBufferMemoryBarrier *buffers, uint32_t image_count,
                          const VkImageMemoryBarrier *images) {
    barriers++;
    PFN_vkCmdPipelineBarrier real = VK(CmdPipelineBarrier);
    real(commands, from, to, flags, count, memory, buffer_count, buffers, image_count, images);
}

static PFN_vkVoidFunction with_counted_barriers(const char *name) {
    return strcmp(name, "vkCmdPipelineBarrier") == 0 ? (PFN_vkVoidFunction)count_barrier : NULL;
}

static void a_prepared_product_leaves_the_barriers_to_the_engine(void **state) {
    enum { Y_AT = 4096 };
    engine_start(state, (engine_options){.replace = with_counted_barriers});
    fixture *f = fixture_open(state, NULL);
    layer one = layer_make(f, NULL);
    assert_true(layer_use_family(f, &one, "vector_f32"));
    ASSERT_OK(f, pm_buffer_placeholder(f->context, 0, &one.product.x.buffer, &f->error));
    one.product.y = (pm_view){one.product.x.buffer, .offset = Y_AT};
    pm_prepared *prepared;
    ASSERT_OK(f, pm_prepared_create(f->context, (const pm_product *[]){&one.product}, 1, &prepared,
                                    &f->error));
    engine_buffer *arena = engine_allocate(ARENA_BYTES);
    memcpy(arena->bytes, one.x, X_BYTES);
    VkBufferDeviceAddressInfo whole = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = arena->handle};
    pm_span span = {NULL, VK(GetBufferDeviceAddress)(engine.device, &whole), ARENA_BYTES};

    VkCommandBuffer commands = engine_begin();
    barriers = 0;
    ASSERT_OK(f, pm_prepared_enqueue(prepared, &span, 1, NULL, commands, &f->error));
    assert_int_equal(barriers, 0);
    /* A recording brings one before and one after, and the latter shows y to the host. */
    layer other = layer_make(f, NULL);
    other.product.route = one.product.route;
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_product(recording, &other.product, &f->error));
    ASSERT_OK(f, pm_recording_prepare(recording, &f->error));
    barriers = 0;
    ASSERT_OK(f, pm_vulkan_encode(recording, commands, &f->error));
    assert_int_equal(barriers, 2);
    ASSERT_VK(VK(EndCommandBuffer)(commands));
    engine_run(commands);
    assert_layer_output(&one, arena->bytes + Y_AT);
    pm_prepared_release(prepared);
    pm_buffer_release(one.product.x.buffer);
}

static void note_barriers(void *seen, void *command_buffer) {
    (void)command_buffer;
    *(int *)seen = barriers;
}

static void independent_dispatches_share_a_barrier(void **state) {
    engine_start(state, (engine_options){.features = "", .replace = with_counted_barriers});
    fixture *f = fixture_open(state, NULL);
    layer one = layer_make(f, NULL);
    pm_recording *recording = fixture_recording(f);
    const uint64_t flags[] = {PM_DISPATCHES_INDEPENDENT, PM_DISPATCHES_INDEPENDENT, 0,
                              PM_DISPATCHES_INDEPENDENT, PM_DISPATCHES_INDEPENDENT};
    int seen[5];
    pm_vulkan_dispatches own = {sizeof own, .write = note_barriers, .flags = 2};
    ASSERT_FAILS(f, pm_vulkan_record_dispatches(recording, &own, &f->error), PM_ERROR_ARGUMENT,
                 "pm_dispatches_flag");
    for (size_t i = 0; i < 5; i++) {
        if (i == 4) ASSERT_OK(f, pm_record_product(recording, &one.product, &f->error));
        own.user = &seen[i];
        own.flags = flags[i];
        ASSERT_OK(f, pm_vulkan_record_dispatches(recording, &own, &f->error));
    }
    fixture_run(f, recording);
    assert_int_equal(seen[1], seen[0]);
    assert_int_equal(seen[2], seen[1] + 1);
    assert_int_equal(seen[3], seen[2]);
    /* The product has a barrier on each side, whatever the flag says. */
    assert_true(seen[4] >= seen[3] + 2);
}

/* Rounding x takes a temporary, and leaves these whole numbers as they are. */
static void recordings_share_a_lent_workspace(void **state) {
    fixture *f = fixture_open(state, NULL);
    layer one = layer_make(f, NULL);
    for (size_t i = 0; i < X_BYTES / sizeof(float); i++) one.x[i] = (float)(i % 251) - 125;
    ASSERT_OK(f, pm_buffer_write(one.product.x.buffer, 0, one.x, X_BYTES, &f->error));
    one.product.input_rounding = PM_INPUT_INT8_STATIC;
    one.product.input_scale = 1;
    pm_buffer *large = fixture_buffer(f, NULL, ARENA_BYTES), *small = fixture_buffer(f, NULL, 64);
    pm_buffer *lent[] = {large, large, small, NULL};
    void *poison = memset(fixture_alloc(f, ARENA_BYTES), 0xff, ARENA_BYTES);
    for (size_t i = 0; i < 4; i++) {
        pm_recording *recording = fixture_recording(f);
        ASSERT_OK(f, pm_recording_lend_workspace(recording, large, &f->error));
        ASSERT_OK(f, pm_record_product(recording, &one.product, &f->error));
        ASSERT_OK(f, pm_recording_prepare(recording, &f->error));
        ASSERT_OK(f, pm_recording_lend_workspace(recording, lent[i], &f->error));
        ASSERT_OK(f, pm_buffer_write(large, 0, poison, ARENA_BYTES, &f->error));
        ASSERT_OK(f, pm_buffer_write(one.product.y.buffer, 0, poison, Y_BYTES, &f->error));
        fixture_run(f, recording);
        assert_layer_output(&one, fixture_read(f, one.product.y.buffer));
        assert_int_equal(pm_recording_workspace(recording) == 0, lent[i] == large);
        assert_int_equal(memcmp(fixture_read(f, large), poison, ARENA_BYTES) != 0,
                         lent[i] == large);
    }
}

static void a_workspace_of_several_allocations_is_refused(void **state) {
    fixture *f = fixture_open(state, "allocation=65536");
    pm_buffer *buffer = fixture_buffer(f, NULL, 2 * (size_t)ARENA_BYTES);
    ASSERT_FAILS(f, pm_recording_lend_workspace(fixture_recording(f), buffer, &f->error),
                 PM_ERROR_ARGUMENT, "one allocation");
}

/* The second context reads the first one's x, and goes before it. */
static void two_contexts_share_the_librarys_device(void **state) {
    fixture *first = fixture_open(state, NULL);
    layer one = layer_make(first, NULL);
    pm_vulkan_device device = PM_INIT(pm_vulkan_device);
    ASSERT_OK(first, pm_vulkan_get_device(first->context, &device, &first->error));
    assert_true(device.lock_queue && device.unlock_queue);

    void *other_state = NULL;
    assert_int_equal(fixture_setup(&other_state), 0);
    fixture *second = other_state;
    second->options.vulkan = &device;
    layer two = layer_make(fixture_open(&other_state, NULL), NULL);
    assert_string_equal(features_of(second, second->context), features_of(first, first->context));

    uint64_t handle, offset;
    layer_draw_x(&one, 2);
    layer_draw_x(&two, 2);
    ASSERT_OK(first, pm_buffer_write(one.product.x.buffer, 0, one.x, X_BYTES, &first->error));
    ASSERT_OK(first,
              pm_vulkan_get_buffer(one.product.x.buffer, &handle, &offset, NULL, &first->error));
    ASSERT_OK(second, pm_vulkan_wrap_buffer(second->context, handle, offset, X_BYTES,
                                            &two.product.x.buffer, &second->error));
    assert_layer_multiplies(second, &two);
    ASSERT_FAILS(second, pm_multiply(second->context, &one.product, &second->error),
                 PM_ERROR_ARGUMENT, "another context");
    pm_buffer_release(two.product.x.buffer);
    assert_int_equal(fixture_teardown(&other_state), 0);
    assert_layer_multiplies(first, &one);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_ENGINE(a_device_with_all_features),
        WITH_ENGINE(a_vulkan_1_2_device_with_no_features),
        WITH_ENGINE(a_vulkan_1_2_device_with_extensions),
        WITH_ENGINE(a_wrong_description_is_refused),
        WITH_ENGINE(every_submission_holds_the_engines_lock),
        WITH_ENGINE(a_product_lives_in_the_engines_buffer),
        WITH_ENGINE(a_range_past_the_engines_buffer_is_refused),
        WITH_ENGINE(the_engines_commands_replay_with_new_inputs),
        WITH_ENGINE(a_prepared_product_leaves_the_barriers_to_the_engine),
        ON_VULKAN(an_engines_dispatches_are_written_once_for_many_submissions),
        WITH_ENGINE(independent_dispatches_share_a_barrier),
        ON_VULKAN(recordings_share_a_lent_workspace),
        ON_CPU(recordings_share_a_lent_workspace),
        ON_VULKAN(a_workspace_of_several_allocations_is_refused),
        ON_VULKAN(two_contexts_share_the_librarys_device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
