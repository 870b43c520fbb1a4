/* Reading a probe's output, for the fragment layouts of GPUs that the tests cannot run on. */
#include "backends/vulkan/fragment_order.h"
#include "support/fixture.h"

#include <string.h>

enum { WEIGHTS, TOKENS, MOST_LANES = 64 };

/* A row or a token, and a place along k. */
typedef struct place {
    uint32_t line, column;
} place;

typedef struct operand_layout {
    uint32_t length;
    place (*locate)(uint32_t lane, uint32_t element);
} operand_layout;

typedef struct gpu {
    pm_vk_fragment_shape shape;
    uint32_t lanes;
    operand_layout operands[2];
} gpu;

typedef struct probe {
    uint32_t words[2 * MOST_LANES * MOST_ELEMENTS + 2 + 16 * 16 + 1];
} probe;

static place contiguous(uint32_t lane, uint32_t e) {
    return (place){lane / 4 + e / 4 * 8, lane % 4 * 4 + e % 4};
}

/* The registers of PTX's mma.m16n8k16. */
static place ptx_a(uint32_t lane, uint32_t e) {
    return (place){lane / 4 + e / 2 % 2 * 8, lane % 4 * 2 + e % 2 + e / 4 * 8};
}

static place ptx_b(uint32_t lane, uint32_t e) {
    return (place){lane / 4, lane % 4 * 2 + e % 2 + e / 2 * 8};
}

/* Every 16 lanes hold the whole fragment. */
static place rdna3(uint32_t lane, uint32_t e) { return (place){lane % 16, e}; }

static place rdna4(uint32_t lane, uint32_t e) {
    return (place){lane % 16, lane / 16 * 4 + e % 4 + e / 4 * 8};
}

static place rdna4_wave64(uint32_t lane, uint32_t e) {
    return (place){lane % 16, lane / 16 * 4 + e};
}

static place lavapipe(uint32_t lane, uint32_t e) { return (place){e, lane}; }

static place transposed(uint32_t lane, uint32_t e) { return (place){lane, e}; }

/* The registers of Intel's DPAS hold pairs of columns: A's by rows of 8 pairs, and B's by pairs,
 * with all tokens side by side. Mesa deals their words out to the lanes in turn. */
#define DPAS(name, lanes, tokens)                                                                  \
    static place name##_a(uint32_t lane, uint32_t e) {                                             \
        uint32_t word = e / 2 * (lanes) + lane;                                                    \
        return (place){word / 8, word % 8 * 2 + e % 2};                                            \
    }                                                                                              \
    static place name##_b(uint32_t lane, uint32_t e) {                                             \
        uint32_t word = e / 2 * (lanes) + lane;                                                    \
        return (place){word % (tokens), word / (tokens)*2 + e % 2};                                \
    }                                                                                              \
    static const gpu name = {{8, tokens, 16},                                                      \
                             lanes,                                                                \
                             {{8 * 16 / (lanes), name##_a}, {(tokens)*16 / (lanes), name##_b}}};
DPAS(ALCHEMIST_8, 8, 8)
DPAS(ALCHEMIST_32, 32, 8)
DPAS(XE2_16, 16, 16)
DPAS(XE2_32, 32, 16)

static const gpu NVIDIA = {{16, 8, 16}, 32, {{8, ptx_a}, {4, ptx_b}}};

static uint32_t *indices_of(const gpu *device, probe *output, size_t operand, size_t lane) {
    return &output->words[(operand * device->lanes + lane) * MOST_ELEMENTS];
}

static uint32_t *lengths_of(const gpu *device, probe *output) {
    return indices_of(device, output, 2, 0);
}

/* What probe.comp would write. */
static probe run_probe(const gpu *device) {
    probe output = {0};
    pm_vk_fragment_shape shape = device->shape;
    uint32_t *lengths = lengths_of(device, &output), *product = lengths + 2;
    uint32_t lines = shape.rows > shape.tokens ? shape.rows : shape.tokens;
    for (size_t operand = WEIGHTS; operand <= TOKENS; operand++) {
        lengths[operand] = device->operands[operand].length;
        for (uint32_t i = 0; i < device->lanes * lengths[operand]; i++) {
            uint32_t lane = i % device->lanes, e = i / device->lanes;
            place held = device->operands[operand].locate(lane, e);
            indices_of(device, &output, operand, lane)[e] = held.line * shape.depth + held.column;
        }
    }
    for (uint32_t token = 0; token < shape.tokens; token++) {
        for (uint32_t row = 0; row < shape.rows; row++, product++) {
            for (uint32_t c = 0; c < shape.depth; c++)
                *product += probe_value(row * shape.depth + c) *
                            probe_value((lines + token) * shape.depth + c);
        }
    }
    product++; /* The last word stays 0, for an fma() that is fused. */
    assert_int_equal(product - output.words, pm_vk_probe_words(shape, device->lanes));
    return output;
}

/* A kernel that follows the order must give each element its true line, and must put the same one
 * of its own columns wherever the hardware has the same column, in both operands. */
static void assert_usable(gpu device, uint32_t columns) {
    probe output = run_probe(&device);
    pm_vk_fragment_order order;
    assert_null(pm_vk_fragment_order_read(device.shape, device.lanes, output.words, &order));
    assert_int_equal(order.columns, columns);
    assert_int_equal(order.weights.sets, 1);
    uint32_t true_columns[16], seen = 0;
    for (size_t operand = WEIGHTS; operand <= TOKENS; operand++) {
        const pm_vk_operand_order *own = operand == WEIGHTS ? &order.weights : &order.tokens;
        uint32_t classes =
            (operand == WEIGHTS ? device.shape.rows : device.shape.tokens) / own->lines;
        for (uint32_t i = 0; i < device.lanes * device.operands[operand].length; i++) {
            uint32_t lane = i % device.lanes, e = i / device.lanes;
            place held = device.operands[operand].locate(lane, e);
            assert_int_equal(held.line, lane / own->line_period % classes +
                                            own->places[e] / columns / own->sets * classes);
            uint32_t set_classes = device.shape.depth / columns / own->sets;
            uint32_t set = lane / own->column_period % set_classes +
                           own->places[e] / columns % own->sets * set_classes;
            uint32_t column = set * columns + own->places[e] % columns;
            if (!(seen >> column & 1)) true_columns[column] = held.column;
            seen |= 1U << column;
            assert_int_equal(true_columns[column], held.column);
        }
    }
    assert_int_equal(seen, (1U << device.shape.depth) - 1);
}

static void known_layouts_are_usable(void **state) {
    (void)state;
    assert_usable(NVIDIA, 4);
    assert_usable((gpu){{16, 8, 16}, 32, {{8, contiguous}, {4, contiguous}}}, 4);
    assert_usable((gpu){{16, 16, 16}, 32, {{8, contiguous}, {8, contiguous}}}, 4);
    assert_usable((gpu){{16, 16, 16}, 32, {{16, rdna3}, {16, rdna3}}}, 16);
    assert_usable((gpu){{16, 16, 16}, 64, {{16, rdna3}, {16, rdna3}}}, 16);
    assert_usable((gpu){{16, 16, 16}, 32, {{8, rdna4}, {8, rdna4}}}, 8);
    assert_usable((gpu){{16, 16, 16}, 64, {{4, rdna4_wave64}, {4, rdna4_wave64}}}, 4);
    assert_usable((gpu){{8, 8, 8}, 8, {{8, lavapipe}, {8, lavapipe}}}, 1);
    assert_usable(ALCHEMIST_8, 2);
    assert_usable(ALCHEMIST_32, 2);
    assert_usable(XE2_16, 2);
    assert_usable(XE2_32, 2);
    assert_usable((gpu){{8, 8, 8}, 8, {{8, lavapipe}, {8, transposed}}}, 1);
}

static void assert_refused(const gpu *device, const probe *output, const char *words) {
    pm_vk_fragment_order order;
    const char *reason =
        pm_vk_fragment_order_read(device->shape, device->lanes, output->words, &order);
    assert_non_null(reason);
    assert_non_null(strstr(reason, words));
}

static place diagonal(uint32_t lane, uint32_t e) { return (place){e, (lane + e) % 8}; }

static place half_missing(uint32_t lane, uint32_t e) { return (place){lane % 8, e}; }

static place adjacent_rows(uint32_t lane, uint32_t e) {
    return (place){lane / 4 * 2 + e / 4, lane % 4 * 4 + e % 4};
}

static void other_layouts_are_refused(void **state) {
    (void)state;
    const gpu devices[] = {
        {{16, 8, 16}, 32, {{8, ptx_a}, {4, contiguous}}},
        {{16, 8, 16}, 32, {{8, adjacent_rows}, {4, contiguous}}},
        {{8, 8, 8}, 8, {{8, transposed}, {8, lavapipe}}},
        {{8, 8, 8}, 8, {{8, diagonal}, {8, diagonal}}},
        {{16, 16, 16}, 32, {{16, half_missing}, {16, rdna3}}},
    };
    for (size_t i = 0; i < sizeof devices / sizeof *devices; i++) {
        probe output = run_probe(&devices[i]);
        assert_refused(&devices[i], &output, "orders a fragment's elements");
    }
}

static void assert_any_wrong_index_is_refused(const gpu *device) {
    const uint32_t flips[] = {1, 8, 16, 128, UINT32_MAX};
    for (size_t operand = WEIGHTS; operand <= TOKENS; operand++) {
        for (uint32_t i = 0; i < device->lanes * device->operands[operand].length; i++) {
            for (size_t j = 0; j < sizeof flips / sizeof *flips; j++) {
                probe output = run_probe(device);
                indices_of(device, &output, operand, i % 32)[i / 32] ^= flips[j];
                assert_refused(device, &output, "orders a fragment's elements");
            }
        }
    }
}

static void any_one_wrong_index_is_refused(void **state) {
    (void)state;
    assert_any_wrong_index_is_refused(&NVIDIA);
    assert_any_wrong_index_is_refused(&XE2_32);
}

static void a_wrong_product_is_refused(void **state) {
    (void)state;
    for (uint32_t i = 0; i < NVIDIA.shape.rows * NVIDIA.shape.tokens; i++) {
        probe output = run_probe(&NVIDIA);
        lengths_of(&NVIDIA, &output)[2 + i]++;
        assert_refused(&NVIDIA, &output, "product wrong");
    }
    /* As from a driver that flushes subnormal operands. */
    probe output = run_probe(&NVIDIA);
    memset(lengths_of(&NVIDIA, &output) + 2, 0, sizeof(uint32_t[16][8]));
    assert_refused(&NVIDIA, &output, "product wrong");
}

static void impossible_lengths_are_refused(void **state) {
    (void)state;
    const uint32_t lengths[] = {0, 3, MOST_ELEMENTS + 1, UINT32_MAX};
    for (size_t i = 0; i < 2 * (sizeof lengths / sizeof *lengths); i++) {
        probe output = run_probe(&NVIDIA);
        lengths_of(&NVIDIA, &output)[i % 2] = lengths[i / 2];
        assert_refused(&NVIDIA, &output, "matrix is off");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_layouts_are_usable),
        cmocka_unit_test(other_layouts_are_refused),
        cmocka_unit_test(any_one_wrong_index_is_refused),
        cmocka_unit_test(a_wrong_product_is_refused),
        cmocka_unit_test(impossible_lengths_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
