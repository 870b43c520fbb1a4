/* The cards, with the limits that NVIDIA's programming guide gives for each compute capability. */
#include "driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const card cards[] = {
    {75, 40, 1024, 64 << 10, 64 << 10, 1590000, 5001000, 256},
    {80, 108, 2048, 164 << 10, 163 << 10, 1410000, 1593000, 5120},
    {86, 82, 1536, 100 << 10, 99 << 10, 1695000, 9751000, 384},
    {89, 128, 1536, 100 << 10, 99 << 10, 2520000, 10501000, 384},
    {90, 132, 2048, 228 << 10, 227 << 10, 1980000, 3201000, 6144},
    {100, 148, 2048, 228 << 10, 227 << 10, 1965000, 3996000, 7680},
    {120, 170, 1536, 100 << 10, 99 << 10, 2407000, 14001000, 512},
};

const card *card_at(int device) {
    const char *text = emulator_text("CARDS", "9.0");
    for (; device > 0 && text; device--) text = strchr(text, ',') ? strchr(text, ',') + 1 : NULL;
    if (device < 0 || !text || !*text) return NULL;
    unsigned architecture = (unsigned)(strtod(text, NULL) * 10 + 0.5);
    for (size_t i = 0; i < sizeof cards / sizeof *cards; i++)
        if (cards[i].architecture == architecture) return &cards[i];
    emulator_fault("there is no card %s", text);
}

uint64_t card_memory(void) { return emulator_number("MEMORY", 8ULL << 30); }
unsigned longest_grid(void) { return (unsigned)emulator_number("GRID", INT_MAX); }

EXPORT(cuDeviceGetCount, int *count) {
    ENTER();
    for (*count = 0; card_at(*count);) ++*count;
    return 0;
}

EXPORT(cuDeviceGet, int *device, int ordinal) {
    ENTER();
    *device = ordinal;
    return card_at(ordinal) ? 0 : CUDA_ERROR_INVALID_DEVICE;
}

EXPORT(cuDeviceGetName, char *name, int size, int device) {
    ENTER();
    RULE(card_at(device), "there is no device %d", device);
    snprintf(name, (size_t)size, "Emulated sm_%u", card_at(device)->architecture);
    return 0;
}

EXPORT(cuDeviceTotalMem_v2, size_t *bytes, int device) {
    ENTER();
    RULE(card_at(device), "there is no device %d", device);
    *bytes = card_memory();
    return 0;
}

static unsigned attribute_of(const card *self, int attribute, int device) {
    switch (attribute) {
    case 1: return BLOCK_THREADS;
    case 5: return longest_grid();
    case 10: return WARP_LANES;
    case 13: return self->clock_kilohertz;
    case 16: return (unsigned)emulator_number("MULTIPROCESSORS", self->multiprocessors);
    case 17: return (unsigned)emulator_number("WATCHDOG", 0);
    case 18: return 0;                    /* INTEGRATED */
    case 33: return 1 + (unsigned)device; /* PCI_BUS_ID */
    case 34: return 0;                    /* PCI_DEVICE_ID */
    case 36: return self->memory_kilohertz;
    case 37: return self->bus_bits;
    case 39: return self->threads_per_multiprocessor;
    case 50: return 0; /* PCI_DOMAIN_ID */
    case 75: return self->architecture / 10;
    case 76: return self->architecture % 10;
    case 81: return self->shared_per_multiprocessor;
    case 97: return self->shared_per_block;
    case 102: return 1; /* VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED */
    default: emulator_fault("the device attribute %d is not emulated", attribute);
    }
}

EXPORT(cuDeviceGetAttribute, int *value, int attribute, int device) {
    ENTER();
    RULE(card_at(device), "there is no device %d", device);
    *value = (int)attribute_of(card_at(device), attribute, device);
    return 0;
}
