#include "files/conversion.h"

#include "formats/arrays.h"

#include <stdlib.h>

enum { CODES, SCALES, ZEROS, ARRAYS };
enum { WORD_BITS = 32, WORD_BYTES = 4 };

#define NO_MEMORY(error)                                                                           \
    PM_FAIL(error, PM_ERROR_HOST_MEMORY, "out of host memory while reading a weight")

/* The nibble of an AWQ word that holds each of its eight rows. */
static const uint8_t AWQ_NIBBLES[8] = {0, 4, 1, 5, 2, 6, 3, 7};

static uint64_t matrix_rows(const pm_tensor *tensor) { return tensor->shape[tensor->rank - 2]; }
static uint64_t row_length(const pm_tensor *tensor) { return tensor->shape[tensor->rank - 1]; }

/* In the file's array. Rows are numbered through the stack. */
static size_t scale_index(const pm_tensor *tensor, uint64_t row, uint64_t group) {
    const pm_conversion *how = &tensor->conversion;
    uint64_t m = matrix_rows(tensor);
    return row / m * how->matrix_stride + row % m / how->block_rows * how->row_stride +
           group * how->group_stride;
}

static uint32_t load_word(const uint8_t *words, size_t index) {
    return pm_load_scale(words, WORD_BYTES, index);
}

static int read_zero(const pm_tensor *tensor, const uint8_t *zeros, uint64_t row, uint64_t group) {
    const pm_conversion *how = &tensor->conversion;
    uint32_t bits = how->bits, mask = (1u << bits) - 1;
    if (how->zeros == PM_PACKING_SIGNED_BYTES)
        return (int8_t)zeros[scale_index(tensor, row, group)] + (1 << (bits - 1));
    uint64_t m = matrix_rows(tensor), words = pm_divide_up(m * bits, WORD_BITS);
    uint64_t word = row % m * bits / WORD_BITS, shift = row % m * bits % WORD_BITS;
    uint32_t fields = how->zeros == PM_PACKING_COMPRESSED_TENSORS
                          ? load_word(zeros, (row / m * words + word) * how->groups + group)
                          : load_word(zeros, group * words + word);
    /* GPTQModel subtracts these ones from the whole word, so a zero point of 0 has borrowed from
     * its neighbour. */
    if (how->zeros == PM_PACKING_GPTQ_V1) fields += UINT32_MAX / mask;
    if (how->zeros == PM_PACKING_AWQ) shift = (uint64_t)bits * AWQ_NIBBLES[row % 8];
    return (int)(fields >> shift & mask);
}

int pm_zero_point(const pm_tensor *tensor, uint64_t row, uint64_t group) {
    return read_zero(tensor, tensor->offsets.start, row, group);
}

/* ---- The three arrays ----------------------------------------------------------------------- */

/* A cache line of words. Transposing that many rows at a time reads each line once. */
enum { BLOCK_WORDS = 16 };

static void transpose_gptq(const uint8_t *from, uint64_t m, uint64_t words, uint8_t *to) {
    for (uint64_t first = 0; first < m; first += BLOCK_WORDS) {
        for (uint64_t word = 0; word < words; word++) {
            for (uint64_t row = first; row < pm_min(first + BLOCK_WORDS, m); row++)
                pm_store_scale(to, WORD_BYTES, row * words + word, load_word(from, word * m + row));
        }
    }
}

/* Transposes eight words of eight nibbles, by swapping ever smaller blocks across the diagonal. */
static void transpose_nibbles(uint32_t words[8]) {
    static const uint32_t masks[] = {0x0000ffff, 0x00ff00ff, 0x0f0f0f0f};
    for (uint32_t round = 0, apart = 4; apart; round++, apart /= 2) {
        for (uint32_t i = 0; i < 8; i++) {
            if (i & apart) continue;
            uint32_t differing = (words[i] >> 4 * apart ^ words[i + apart]) & masks[round];
            words[i] ^= differing << 4 * apart;
            words[i + apart] ^= differing;
        }
    }
}

static void transpose_awq(const uint8_t *from, uint64_t m, uint64_t words, uint8_t *to) {
    for (uint64_t first = 0; first < m / 8; first += BLOCK_WORDS) {
        for (uint64_t word = 0; word < words; word++) {
            for (uint64_t octet = first; octet < pm_min(first + BLOCK_WORDS, m / 8); octet++) {
                uint32_t square[8];
                for (size_t i = 0; i < 8; i++)
                    square[i] = load_word(from, (8 * word + i) * (m / 8) + octet);
                transpose_nibbles(square);
                for (size_t i = 0; i < 8; i++)
                    pm_store_scale(to, WORD_BYTES, (8 * octet + i) * words + word,
                                   square[AWQ_NIBBLES[i]]);
            }
        }
    }
}

static void convert_codes(const pm_tensor *tensor, const uint8_t *from, size_t size, uint8_t *to) {
    uint64_t words = row_length(tensor) * tensor->conversion.bits / WORD_BITS;
    if (tensor->conversion.codes == PM_PACKING_NONE)
        memcpy(to, from, size);
    else if (tensor->conversion.codes == PM_PACKING_SIGNED_BYTES)
        pm_flip_signs(from, size, to);
    else if (tensor->conversion.codes == PM_PACKING_AWQ)
        transpose_awq(from, matrix_rows(tensor), words, to);
    else
        transpose_gptq(from, matrix_rows(tensor), words, to);
}

/* One word of each of several rows. All rows have the same order, so they move together. */
typedef uint32_t word_of_rows __attribute__((vector_size(BLOCK_WORDS * WORD_BYTES), aligned(1)));

/* Puts the codes of up to BLOCK_WORDS rows in the tensor's column_order. */
static void permute_rows(const pm_tensor *tensor, uint64_t rows, word_of_rows *held,
                         uint8_t *codes) {
    uint32_t bits = tensor->conversion.bits, mask = (1u << bits) - 1;
    uint64_t words = row_length(tensor) * bits / WORD_BITS;
    for (uint64_t word = 0; word < words; word++) {
        for (uint64_t row = 0; row < rows; row++)
            held[word][row] = load_word(codes, row * words + word);
    }
    const uint32_t *column = tensor->column_order;
    for (uint64_t word = 0; word < words; word++) {
        word_of_rows made = {0};
        for (uint32_t shift = 0; shift < WORD_BITS; shift += bits) {
            uint64_t bit = (uint64_t)*column++ * bits;
            made |= (held[bit / WORD_BITS] >> (uint32_t)(bit % WORD_BITS) & mask) << shift;
        }
        for (uint64_t row = 0; row < rows; row++)
            pm_store_scale(codes, WORD_BYTES, row * words + word, made[row]);
    }
}

/* Rows in act-order are whole groups, and so whole words. */
static pm_status permute_codes(const pm_tensor *tensor, uint8_t *codes, pm_error *error) {
    uint64_t m = matrix_rows(tensor), bytes = row_length(tensor) * tensor->conversion.bits / 8;
    word_of_rows *held = calloc(bytes / WORD_BYTES, sizeof *held);
    if (!held) return NO_MEMORY(error);
    for (uint64_t first = 0; first < m; first += BLOCK_WORDS)
        permute_rows(tensor, pm_min(m - first, BLOCK_WORDS), held, codes + first * bytes);
    free(held);
    return PM_OK;
}

static void convert_scales(const pm_tensor *tensor, const uint8_t *from, size_t size, uint8_t *to) {
    const pm_conversion *how = &tensor->conversion;
    pm_weight_desc desc = pm_tensor_desc(tensor);
    size_t rows = desc.count * desc.m, each = size / rows / how->groups;
    for (uint64_t row = 0; row < rows; row++) {
        size_t index = scale_index(tensor, row, 0);
        for (uint64_t group = 0; group < how->groups; group++, index += how->group_stride) {
            /* GGUF's bare FP8 has no scales. */
            uint32_t scale =
                tensor->scales.size ? pm_load_scale(from, each, index) : pm_f32_bits(1);
            pm_store_scale(to, each, row * how->groups + group, scale);
        }
    }
}

static void convert_zeros(const pm_tensor *tensor, const uint8_t *from, size_t size, uint8_t *to) {
    uint64_t groups = tensor->conversion.groups;
    for (uint64_t row = 0; row < size / groups; row++) {
        for (uint64_t group = 0; group < groups; group++)
            to[row * groups + group] = (uint8_t)read_zero(tensor, from, row, group);
    }
}

/* ---- A tensor's block ----------------------------------------------------------------------- */

/* For each array, its bytes in the file, and in the block: 0 if it needs no converting. */
typedef struct plan {
    pm_bytes stored[ARRAYS];
    size_t converted[ARRAYS];
} plan;

static plan make_plan(const pm_tensor *tensor) {
    const pm_conversion *how = &tensor->conversion;
    plan made = {.stored = {tensor->data, tensor->scales, tensor->offsets}};
    pm_weight_desc desc = pm_tensor_desc(tensor);
    pm_target sizes = PM_INIT(pm_target);
    if (!how->groups || pm_source_sizes(&desc, &sizes, NULL) != PM_OK) return made;
    if (how->codes != PM_PACKING_NONE || tensor->column_order)
        made.converted[CODES] = sizes.data_size;
    if (how->group_stride > 1 || sizes.scales_size != tensor->scales.size)
        made.converted[SCALES] = sizes.scales_size;
    made.converted[ZEROS] = sizes.offsets_size;
    return made;
}

/* It reads the file, and not the mapping, in case the file has shrunk. */
static pm_status copy_from_file(const pm_file *file, pm_bytes stored, void *copy, pm_error *error) {
    if (!stored.size) return PM_OK;
    const pm_mapping *mapping = pm_file_mapping(file, stored.start);
    pm_reader reader = pm_reader_open(mapping);
    pm_status status = pm_reader_copy(&reader, stored.start, stored.size, copy, error);
    pm_reader_close(&reader);
    return status == PM_OK ? pm_mapping_check(mapping, error) : status;
}

pm_status pm_convert_tensor(const pm_file *file, const pm_tensor *tensor, void **block,
                            pm_error *error) {
    static void (*const converters[ARRAYS])(const pm_tensor *, const uint8_t *, size_t,
                                            uint8_t *) = {convert_codes, convert_scales,
                                                          convert_zeros};
    *block = NULL;
    plan arrays = make_plan(tensor);
    size_t total = 0, largest = 1;
    for (size_t i = 0; i < ARRAYS; i++) {
        total += arrays.converted[i];
        if (arrays.converted[i]) largest = pm_max(largest, arrays.stored[i].size);
    }
    if (!total) return PM_OK;
    uint8_t *result = malloc(total), *copy = calloc(largest, 1);
    pm_status status = result && copy ? PM_OK : NO_MEMORY(error);
    for (size_t i = 0, used = 0; i < ARRAYS && status == PM_OK; used += arrays.converted[i++]) {
        if (!arrays.converted[i]) continue;
        status = copy_from_file(file, arrays.stored[i], copy, error);
        if (status == PM_OK) converters[i](tensor, copy, arrays.converted[i], result + used);
    }
    free(copy);
    if (status == PM_OK && tensor->column_order) status = permute_codes(tensor, result, error);
    if (status == PM_OK)
        *block = result;
    else
        free(result);
    return status;
}

pm_source pm_tensor_source(const pm_tensor *tensor, const void *block) {
    plan arrays = make_plan(tensor);
    pm_bytes *each = arrays.stored;
    for (size_t i = 0, used = 0; i < ARRAYS; used += arrays.converted[i++]) {
        if (arrays.converted[i])
            each[i] = (pm_bytes){(const unsigned char *)block + used, arrays.converted[i]};
    }
    return (pm_source){sizeof(pm_source), each[CODES].start, each[SCALES].start, each[ZEROS].start,
                       each[CODES].size,  each[SCALES].size, each[ZEROS].size};
}
