#include "backends/vulkan/fragment_order.h"

#include "core/numbers.h"

/* One operand's indices, as [lane][MOST_ELEMENTS]. */
typedef struct probed_operand {
    const uint32_t *indices;
    uint32_t lanes, length, lines, depth;
} probed_operand;

/* The place along k of each set's columns: [set * columns + column]. */
typedef struct column_sets {
    uint32_t columns;
    uint32_t places[CHUNK_COLUMNS];
} column_sets;

static uint32_t line_of(const probed_operand *operand, uint32_t lane, uint32_t element) {
    return operand->indices[lane * MOST_ELEMENTS + element] / operand->depth;
}

static uint32_t column_of(const probed_operand *operand, uint32_t lane, uint32_t element) {
    return operand->indices[lane * MOST_ELEMENTS + element] % operand->depth;
}

/* Returns the first lane whose first element differs from lane 0's in the given coordinate, which
 * is its line or its column. */
static uint32_t period_of(const probed_operand *operand,
                          uint32_t (*coordinate)(const probed_operand *, uint32_t, uint32_t)) {
    uint32_t lane = 1;
    while (lane < operand->lanes && coordinate(operand, lane, 0) == coordinate(operand, 0, 0))
        lane++;
    return lane;
}

/* The weights' order defines the sets: each lane's columns in its first line, as they come. */
static bool find_column_sets(const probed_operand *operand, column_sets *sets) {
    uint32_t elements[MOST_ELEMENTS];
    sets->columns = 0;
    for (uint32_t e = 0; e < operand->length; e++) {
        if (line_of(operand, 0, e) == line_of(operand, 0, 0)) elements[sets->columns++] = e;
    }
    if (!sets->columns || operand->depth % sets->columns || CHUNK_COLUMNS % sets->columns)
        return false;
    uint32_t period = period_of(operand, column_of), seen = 0;
    for (uint32_t i = 0; i < operand->depth; i++) {
        uint32_t lane = i / sets->columns * period;
        if (lane >= operand->lanes) return false;
        sets->places[i] = column_of(operand, lane, elements[i % sets->columns]);
        seen |= 1U << sets->places[i];
    }
    return seen == (1U << operand->depth) - 1;
}

static uint32_t columns_in_first_line(const probed_operand *operand) {
    uint32_t count = 0;
    for (uint32_t e = 0; e < operand->length; e++)
        count += line_of(operand, 0, e) == line_of(operand, 0, 0);
    return count;
}

/* Takes the order from lane 0, and then checks every element of every lane against it. */
static bool read_operand(const probed_operand *operand, const column_sets *sets,
                         pm_vk_operand_order *order) {
    uint32_t columns = sets->columns, held = columns_in_first_line(operand);
    if (!held || held % columns || operand->depth % held || operand->length % held) return false;
    *order = (pm_vk_operand_order){.lines = operand->length / held,
                                   .sets = held / columns,
                                   .line_period = period_of(operand, line_of),
                                   .column_period = period_of(operand, column_of)};
    if (operand->lines % order->lines) return false;
    uint32_t classes = operand->lines / order->lines, set_classes = operand->depth / held;
    bool seen[BAND_ROWS * CHUNK_COLUMNS] = {0};
    for (uint32_t e = 0; e < operand->length; e++) {
        uint32_t line = line_of(operand, 0, e) / classes, place = 0;
        while (place < operand->depth && sets->places[place] != column_of(operand, 0, e)) place++;
        if (place == operand->depth || line >= order->lines) return false;
        uint32_t own_set = place / columns / set_classes, column = place % columns;
        order->places[e] = (uint8_t)((line * order->sets + own_set) * columns + column);
        for (uint32_t lane = 0; lane < operand->lanes; lane++) {
            uint32_t set = lane / order->column_period % set_classes + own_set * set_classes;
            uint32_t index =
                (lane / order->line_period % classes + line * classes) * operand->depth +
                sets->places[set * columns + column];
            if (operand->indices[lane * MOST_ELEMENTS + e] != index) return false;
            seen[index] = true;
        }
    }
    return !memchr(seen, false, (size_t)operand->lines * operand->depth);
}

static bool product_is_right(pm_vk_fragment_shape shape, const uint32_t *product) {
    uint32_t second = (uint32_t)pm_max(shape.rows, shape.tokens) * shape.depth;
    for (uint32_t i = 0; i < shape.rows * shape.tokens; i++) {
        uint32_t row = i % shape.rows, token = i / shape.rows, sum = 0;
        for (uint32_t c = 0; c < shape.depth; c++)
            sum +=
                probe_value(row * shape.depth + c) * probe_value(second + token * shape.depth + c);
        if (product[i] != sum) return false;
    }
    return true;
}

size_t pm_vk_probe_words(pm_vk_fragment_shape shape, uint32_t lanes) {
    return 2 * (size_t)lanes * MOST_ELEMENTS + 2 + (size_t)shape.rows * shape.tokens + 1;
}

const char *pm_vk_fragment_order_read(pm_vk_fragment_shape shape, uint32_t lanes,
                                      const uint32_t *probed, pm_vk_fragment_order *order) {
    size_t operand_words = (size_t)lanes * MOST_ELEMENTS;
    const uint32_t *lengths = probed + 2 * operand_words;
    probed_operand weights = {probed, lanes, lengths[0], shape.rows, shape.depth};
    probed_operand tokens = {probed + operand_words, lanes, lengths[1], shape.tokens, shape.depth};
    if (weights.length - 1 >= MOST_ELEMENTS || tokens.length - 1 >= MOST_ELEMENTS)
        return "matrix is off: a lane holds too many of a fragment's elements";
    if (!product_is_right(shape, lengths + 2))
        return "matrix is off: the driver got a known product wrong";
    column_sets sets = {0};
    if (!find_column_sets(&weights, &sets) || !read_operand(&weights, &sets, &order->weights) ||
        !read_operand(&tokens, &sets, &order->tokens))
        return "matrix is off: the driver orders a fragment's elements in a way that we cannot use";
    order->columns = sets.columns;
    order->unfused_f16 = probed[pm_vk_probe_words(shape, lanes) - 1];
    return NULL;
}
