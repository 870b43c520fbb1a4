/* Packs a format's blocks on the device, for weights that are sent to it over and over.
 *
 * For most of ggml's formats, each bit of a packed tile is one bit of the source, perhaps inverted.
 * So this traces the bits through the host's packer, once for each format, and pack.comp follows
 * the resulting table. The two packers therefore cannot disagree about a layout. */
#include "backends/vulkan/device.h"
#include "backends/vulkan/layout.h"

#include "core/handle.h"
#include "core/numbers.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    SOURCE_WORDS = BAND_ROWS * PACK_STRIP_WORDS,
    NUMBER_BITS = 16, /* of the number that each source bit gets, from 1 on */
    MOST_WORDS = BAND_ROWS * OUTER_COLUMNS / 4 + PACK_RECORD_WORDS,
    MOST_TERMS = 32
};
_Static_assert(32 * SOURCE_WORDS < 1 << NUMBER_BITS, "each source bit has a number");

struct pm_vk_pack_table {
    pm_vk_pack_table *next;
    char format[48];
    pm_vk_memory memory; /* of size 0 if the format's bits do not just move */
};

typedef struct term {
    uint32_t place, mask;
} term;

typedef struct tracing {
    const pm_device_packing *work;
    uint32_t words, terms; /* of a packed tile, and the most of any word */
    uint32_t source[SOURCE_WORDS];
    pm_tile tile;
    uint32_t packed[MOST_WORDS + 2 * PRESCALE_BYTES / 4];
    uint32_t numbers[NUMBER_BITS][MOST_WORDS]; /* bit i of the number of each packed bit's source */
    term table[(1 + MOST_TERMS) * MOST_WORDS];
} tracing;

static uint32_t record_words(const pm_scheme *scheme) {
    uint32_t groups = scheme->codebook ? 0 : OUTER_COLUMNS / scheme->group;
    return (groups * record_bytes(scheme->scale, scheme->has_offset) +
            outer_record_bytes(scheme->scale, scheme->has_offset)) *
           BAND_PAIRS / 4;
}

static void pack_on_host(tracing *self) {
    const pm_device_packing *work = self->work;
    for (size_t row = 0; row < BAND_ROWS; row++)
        work->import(work, self->source + row * PACK_STRIP_WORDS, &self->tile.rows[row]);
    memset(self->packed, 0, sizeof self->packed);
    pm_vk_layout.pack(&work->scheme, OUTER_COLUMNS, 0, &self->tile, self->packed);
}

/* Pass i sets the source bits whose number has bit i, so each packed bit spells its source's. */
static void find_numbers(tracing *self) {
    pack_on_host(self);
    for (size_t word = 0; word < self->words; word++) self->table[word].mask = self->packed[word];
    for (size_t i = 0; i < NUMBER_BITS; i++) {
        memset(self->source, 0, sizeof self->source);
        for (uint32_t bit = 0; bit < 32 * SOURCE_WORDS; bit++)
            self->source[bit / 32] |= ((bit + 1) >> i & 1) << bit % 32;
        pack_on_host(self);
        for (size_t word = 0; word < self->words; word++)
            self->numbers[i][word] = self->packed[word] ^ self->table[word].mask;
    }
}

/* Bits that come from one source word by the same rotation share a term. */
static bool list_terms(tracing *self, size_t word) {
    term *head = &self->table[word];
    for (uint32_t bit = 0; bit < 32; bit++) {
        uint32_t number = 0;
        for (size_t i = 0; i < NUMBER_BITS; i++) number |= (self->numbers[i][word] >> bit & 1) << i;
        if (number == 0) continue;
        if (number > 32 * SOURCE_WORDS) return false;
        uint32_t place = (number - 1) / 32 * 32 + (bit - (number - 1)) % 32;
        size_t i = 1;
        while (i <= head->place && head[i * self->words].place != place) i++;
        head->place = (uint32_t)pm_max(head->place, i);
        head[i * self->words].place = place;
        head[i * self->words].mask |= 1U << bit;
    }
    self->terms = (uint32_t)pm_max(self->terms, head->place);
    return true;
}

static uint32_t gather_word(const tracing *self, size_t word) {
    const term *head = &self->table[word];
    uint32_t value = head->mask;
    for (size_t i = 1; i <= head->place; i++) {
        term each = head[i * self->words];
        uint32_t source = self->source[each.place / 32], turn = each.place % 32;
        value ^= (source << turn | source >> (32 - turn) % 32) & each.mask;
    }
    return value;
}

/* A format that looks its codes up, or computes them, fails on almost every word. */
static bool table_is_right(tracing *self) {
    enum { TRIALS = 8 };
    uint64_t state = 1;
    for (size_t trial = 0; trial < TRIALS; trial++) {
        for (size_t i = 0; i < SOURCE_WORDS; i++) {
            state = state * 6364136223846793005U + 1442695040888963407U;
            self->source[i] = (uint32_t)(state >> 32);
        }
        pack_on_host(self);
        for (size_t word = 0; word < self->words; word++) {
            if (gather_word(self, word) != self->packed[word]) return false;
        }
    }
    return true;
}

static bool trace(tracing *self) {
    const pm_scheme *scheme = &self->work->scheme;
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    uint32_t step = form.vectors ? vector_step_bytes(form.packet_bits) : step_bytes(scheme->bits);
    self->words = OUTER_COLUMNS / STEP_COLUMNS * step / 4 + record_words(scheme);
    /* The kernel must find the sections where the host's packer has them. */
    if (pm_vk_layout.band_bytes(scheme, OUTER_COLUMNS) !=
        pm_round_up(sizeof(uint32_t) * self->words, PRESCALE_BYTES) + PRESCALE_BYTES)
        return false;
    find_numbers(self);
    for (size_t word = 0; word < self->words; word++) {
        if (!list_terms(self, word)) return false;
    }
    return table_is_right(self);
}

static pm_vk_dispatch dispatch_for(const pm_vk_device *device, const pm_device_packing *work,
                                   const pm_vk_pack_table *table) {
    const pm_scheme *scheme = &work->scheme;
    uint64_t band_bytes = pm_vk_layout.band_bytes(scheme, work->k);
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    /* A band's tiles come one after another, so many threads keep its latency down. */
    return (pm_vk_dispatch){
        .kernel = {.shader = PM_VK_PACK,
                   .constants = {[THREADS] = (uint32_t)pm_min(512, device->base.limits.threads),
                                 [SCALE] = scheme->scale,
                                 [BITS] = scheme->bits,
                                 [GROUP] = scheme->group,
                                 [HAS_OFFSET] = scheme->has_offset,
                                 [VECTORS] = form.vectors,
                                 [PACKET_BITS] = form.packet_bits}},
        .arguments = {.x = work->source,
                      .y = work->target,
                      .ids = table->memory.base.address,
                      .k = (uint32_t)work->k,
                      .x_stride = (uint32_t)work->row_bytes,
                      .x_batch_stride = (uint32_t)work->strip_bytes,
                      .y_stride = (uint32_t)(band_bytes / PRESCALE_BYTES)},
        .grid = {(uint32_t)work->bands, 1, 1}};
}

/* Has the device pack the last trial's tile. If it differs from the host's, the table is dropped.
 */
static pm_status check_kernel(pm_vk_device *device, const tracing *traced, pm_vk_pack_table *table,
                              pm_error *error) {
    pm_vk_stage *stage = &device->stages[0];
    pm_device_packing trial = *traced->work;
    trial.k = OUTER_COLUMNS;
    trial.row_bytes = sizeof(uint32_t) * PACK_STRIP_WORDS;
    trial.source = stage->memory.base.address;
    trial.target = trial.source + sizeof traced->source;
    pm_vk_dispatch one = dispatch_for(device, &trial, table);
    pthread_mutex_lock(&device->transfer_lock);
    memcpy(stage->mapped, traced->source, sizeof traced->source);
    pm_status status = pm_vk_run_workgroup(device, stage, &one.kernel, &one.arguments, error);
    bool is_right = memcmp((char *)stage->mapped + sizeof traced->source, traced->packed,
                           pm_vk_layout.band_bytes(&trial.scheme, trial.k)) == 0;
    pthread_mutex_unlock(&device->transfer_lock);
    if (status != PM_OK || is_right) return status;
    pm_log(&device->base.settings->log, PM_LOG_WARNING,
           "%s packs %s wrongly, so the host has to do that", device->base.description.name,
           trial.format);
    pm_vk_memory_destroy(device, &table->memory);
    return PM_OK;
}

static pm_status upload_table(pm_vk_device *device, const tracing *traced, pm_vk_pack_table *table,
                              pm_error *error) {
    uint64_t size = sizeof(term) * (1 + traced->terms) * traced->words;
    PM_TRY(pm_vk_memory_create(device, size, false, &table->memory, error));
    PM_TRY(pm_vk_write(&device->base, &table->memory.base, 0, traced->table, size, error));
    return check_kernel(device, traced, table, error);
}

static pm_status fill_table(pm_vk_device *device, const pm_device_packing *work,
                            pm_vk_pack_table *table, pm_error *error) {
    tracing *traced = calloc(1, sizeof *traced);
    if (!traced) return PM_NO_MEMORY(error, "tracing a format");
    traced->work = work;
    pm_status status = trace(traced) ? upload_table(device, traced, table, error) : PM_OK;
    free(traced);
    return status;
}

static void free_table(pm_vk_device *device, pm_vk_pack_table *table) {
    pm_vk_memory_destroy(device, &table->memory);
    free(table);
}

/* Two threads may both trace a format, which does no harm. */
static pm_status table_for(pm_vk_device *device, const pm_device_packing *work,
                           const pm_vk_pack_table **found, pm_error *error) {
    for (*found = device->pack_tables; *found; *found = (*found)->next) {
        if (strcmp((*found)->format, work->format) == 0) return PM_OK;
    }
    pm_vk_pack_table *made = calloc(1, sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "tracing a format");
    snprintf(made->format, sizeof made->format, "%s", work->format);
    pm_status status = fill_table(device, work, made, error);
    if (status != PM_OK) {
        free_table(device, made);
        return status;
    }
    while (!atomic_compare_exchange_weak(&device->pack_tables, &made->next, made)) continue;
    *found = made;
    return PM_OK;
}

void pm_vk_pack_tables_close(pm_vk_device *device) {
    for (pm_vk_pack_table *table = device->pack_tables, *next; table; table = next) {
        next = table->next;
        free_table(device, table);
    }
}

/* The kinds of scales whose prescales the kernel can find. */
static bool has_kernel(const pm_scheme *scheme) {
    bool is_known = scheme->scale == PM_SCALE_F16 || scheme->scale == PM_SCALE_E8M0 ||
                    scheme->scale == PM_SCALE_INT8 || scheme->scale == PM_SCALE_UINT8 ||
                    scheme->scale == PM_SCALE_UINT4;
    return (scheme->code == PM_CODE_INTEGER || scheme->code == PM_CODE_TABLE) && is_known &&
           !scheme->zero_bits && scheme->group && record_words(scheme) <= PACK_RECORD_WORDS;
}

pm_status pm_vk_enqueue_packing(pm_device *base, const pm_device_packing *work,
                                void *command_buffer, pm_error *error) {
    pm_vk_device *device = (pm_vk_device *)base;
    const pm_scheme *scheme = &work->scheme;
    const pm_vk_pack_table *table = NULL;
    if (work->k % STEP_COLUMNS || work->k > PM_GPU_LONGEST_K)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "the device packs only rows whose k is a multiple of %u, up to 2^25",
                       STEP_COLUMNS);
    if (has_kernel(scheme) && work->strip_bytes <= sizeof(uint32_t) * PACK_STRIP_WORDS &&
        base->limits.threads >= BAND_ROWS)
        PM_TRY(table_for(device, work, &table, error));
    if (!table || !table->memory.base.size)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "the device cannot pack %s", work->format);
    pm_vk_dispatch packing = dispatch_for(device, work, table);
    VkPipeline pipeline;
    PM_TRY(pm_vk_pipeline_for(device, &packing.kernel, "packing", &pipeline, error));
    if (work->bands)
        pm_vk_encode_dispatch(device, command_buffer, pipeline, &packing.arguments, packing.grid);
    return PM_OK;
}
