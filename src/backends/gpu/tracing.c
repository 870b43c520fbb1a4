#include "backends/gpu/tracing.h"

#include "core/handle.h"
#include "core/numbers.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    SOURCE_WORDS = PM_TILE_ROWS * PM_TRACED_STRIP_WORDS,
    /* Each source bit gets a number. Counting from 8, no byte of a pass below is 0x7f. */
    FIRST_NUMBER = 8,
    NUMBER_BITS = 16,
    MOST_TERMS = 32
};
_Static_assert(FIRST_NUMBER + 32 * SOURCE_WORDS < 1 << NUMBER_BITS, "each source bit has a number");

struct pm_pack_table {
    pm_pack_table *next;
    char format[48];
    pm_memory *memory; /* NULL if the device cannot pack the format */
};

typedef struct term {
    uint32_t place, mask;
} term;

typedef struct tracing {
    const pm_layout *layout;
    const pm_device_packing *work;
    uint32_t words, most_terms;   /* of a packed tile, and of any word */
    pm_traced_tile sample, trial; /* for the host and for the device */
    pm_tile tile;
    /* Bit i of the number of each packed bit's source. */
    uint32_t numbers[NUMBER_BITS][PM_TRACED_MOST_WORDS];
    struct {
        uint32_t blank[PM_TRACED_HEAD_WORDS];
        term terms[(1 + MOST_TERMS) * PM_TRACED_MOST_WORDS];
    } table;
} tracing;

static uint32_t rotate_left(uint32_t word, uint32_t turn) {
    return word << turn % 32 | word >> (32 - turn % 32) % 32;
}

static void pack_on_host(tracing *self) {
    const pm_device_packing *work = self->work;
    for (size_t row = 0; row < PM_TILE_ROWS; row++)
        work->import(work, self->sample.source + row * PM_TRACED_STRIP_WORDS,
                     &self->tile.rows[row]);
    memset(self->sample.packed, 0, sizeof self->sample.packed);
    self->layout->pack(&work->scheme, PM_TILE_COLUMNS, 0, &self->tile, self->sample.packed);
}

/* Pass i sets the source bits whose number has bit i, so each packed bit spells its source's. */
static void find_numbers(tracing *self) {
    term *heads = self->table.terms;
    uint32_t *source = self->sample.source, *packed = self->sample.packed;
    pack_on_host(self);
    for (size_t word = 0; word < self->words; word++) heads[word].mask = packed[word];
    for (size_t i = 0; i < NUMBER_BITS; i++) {
        memset(source, 0, sizeof self->sample.source);
        for (uint32_t bit = 0; bit < 32 * SOURCE_WORDS; bit++)
            source[bit / 32] |= ((FIRST_NUMBER + bit) >> i & 1) << bit % 32;
        pack_on_host(self);
        for (size_t word = 0; word < self->words; word++)
            self->numbers[i][word] = packed[word] ^ heads[word].mask;
    }
}

/* Bits that come from one source word by the same rotation share a term. */
static bool list_terms(tracing *self, size_t word) {
    term *head = &self->table.terms[word];
    for (uint32_t bit = 0; bit < 32; bit++) {
        uint32_t number = 0;
        for (size_t i = 0; i < NUMBER_BITS; i++) number |= (self->numbers[i][word] >> bit & 1) << i;
        if (number == 0) continue;
        uint32_t from = number - FIRST_NUMBER, place = from / 32 * 32 + (bit - from) % 32;
        if (from >= 32 * SOURCE_WORDS) return false;
        self->table.blank[from / 32 % PM_TRACED_STRIP_WORDS] |= (head->mask >> bit & 1)
                                                                << from % 32;
        size_t i = 1;
        while (i <= head->place && head[i * self->words].place != place) i++;
        head->place = (uint32_t)pm_max(head->place, i);
        head[i * self->words].place = place;
        head[i * self->words].mask |= 1U << bit;
    }
    self->most_terms = (uint32_t)pm_max(self->most_terms, head->place);
    return true;
}

static uint32_t gather_word(const tracing *self, size_t word) {
    const term *head = &self->table.terms[word];
    uint32_t value = head->mask;
    for (size_t i = 1; i <= head->place; i++) {
        term each = head[i * self->words];
        value ^= rotate_left(self->sample.source[each.place / 32], each.place) & each.mask;
    }
    return value;
}

/* A format that looks its codes up, or computes them, fails on almost every word. */
static bool table_is_right(tracing *self) {
    enum { TRIALS = 8 };
    uint8_t *source = (uint8_t *)self->sample.source;
    uint64_t state = 1;
    for (size_t trial = 0; trial < TRIALS; trial++) {
        for (size_t i = 0; i < sizeof self->sample.source; i++) {
            state = state * 6364136223846793005U + 1442695040888963407U;
            source[i] = (uint8_t)(state >> 56);
            if (self->work->scheme.scale == PM_SCALE_E4M3 && source[i] == 0x7f) source[i] = 0;
        }
        pack_on_host(self);
        for (size_t word = 0; word < self->words; word++) {
            if (gather_word(self, word) != self->sample.packed[word]) return false;
        }
    }
    return true;
}

static bool trace(tracing *self) {
    const pm_device_packing *work = self->work;
    if (work->strip_bytes > sizeof(uint32_t) * PM_TRACED_STRIP_WORDS ||
        self->layout->band_bytes(&work->scheme, PM_TILE_COLUMNS) > sizeof self->sample.packed)
        return false;
    find_numbers(self);
    for (size_t word = 0; word < self->words; word++) {
        if (!list_terms(self, word)) return false;
    }
    return table_is_right(self);
}

static pm_status try_table(pm_device *device, tracing *traced, pm_tracing how, uint64_t table,
                           pm_error *error) {
    pm_device_packing work = *traced->work;
    work.m = PM_TILE_ROWS, work.k = PM_TILE_COLUMNS, work.first_row = 0, work.bands = 1;
    work.row_bytes = sizeof(uint32_t) * PM_TRACED_STRIP_WORDS;
    memcpy(traced->trial.source, traced->sample.source, sizeof traced->trial.source);
    PM_TRY(how.pack_tile(device, work, table, &traced->trial, error));
    if (memcmp(traced->trial.packed, traced->sample.packed,
               traced->layout->band_bytes(&work.scheme, work.k)) == 0)
        return PM_OK;
    return PM_FAIL(error, PM_ERROR_DRIVER, "its kernel gives wrong bytes");
}

/* A lack of memory may pass. A kernel that is wrong or does not compile stays so, and trying it for
 * each weight would take longer than packing on the host. */
static pm_status upload_and_try(pm_device *device, tracing *traced, pm_tracing how,
                                pm_pack_table *table, pm_error *error) {
    uint64_t size =
        sizeof traced->table.blank + sizeof(term) * (1 + traced->most_terms) * traced->words;
    PM_TRY(device->backend->allocate(device, size, &table->memory, error));
    PM_TRY(device->backend->write(device, table->memory, 0, &traced->table, size, error));
    pm_error fault;
    pm_status status = try_table(device, traced, how, table->memory->address, &fault);
    if (status == PM_OK) return PM_OK;
    if (status != PM_ERROR_DRIVER) return PM_FAIL(error, status, "%s", fault.message);
    pm_log(&device->settings->log, PM_LOG_WARNING, "the host packs %s, since %s cannot: %s",
           table->format, device->description.name, fault.message);
    device->backend->free(device, table->memory);
    table->memory = NULL;
    return PM_OK;
}

/* Two threads may both trace a format, which does no harm. */
static pm_status add_table(pm_device *device, const pm_device_packing *work, pm_tracing how,
                           const pm_pack_table **added, pm_error *error) {
    pm_pack_table *made = calloc(1, sizeof *made);
    tracing *traced = calloc(1, sizeof *traced);
    pm_status status = made && traced ? PM_OK : PM_NO_MEMORY(error, "tracing a format");
    if (made && traced) {
        snprintf(made->format, sizeof made->format, "%s", work->format);
        traced->layout = device->backend->layout;
        traced->work = work;
        traced->words = how.words;
        if (trace(traced)) status = upload_and_try(device, traced, how, made, error);
    }
    free(traced);
    if (status != PM_OK) {
        pm_pack_tables_free(device, made);
        return status;
    }
    while (!atomic_compare_exchange_weak(how.tables, &made->next, made)) continue;
    *added = made;
    return PM_OK;
}

pm_status pm_pack_table_for(pm_device *device, const pm_device_packing *work, pm_tracing how,
                            uint64_t *address, pm_error *error) {
    const pm_pack_table *found = *how.tables;
    while (found && strcmp(found->format, work->format) != 0) found = found->next;
    if (!found) PM_TRY(add_table(device, work, how, &found, error));
    if (!found->memory) return PM_CANNOT_PACK(error, work->format);
    *address = found->memory->address;
    return PM_OK;
}

void pm_pack_tables_free(pm_device *device, pm_pack_table *tables) {
    for (pm_pack_table *next; tables; tables = next) {
        next = tables->next;
        if (tables->memory) device->backend->free(device, tables->memory);
        free(tables);
    }
}
