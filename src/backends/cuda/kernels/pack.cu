// Packs rows of ggml's blocks into bands. It follows a table of gpu/tracing.h, and so knows no
// format. A block takes one band, a few tiles at a time, which share each load from the table.
#include "weights.cuh"

constexpr uint32_t TILE_WORDS = OUTER_COLUMNS / BLOCK_COLUMNS * BLOCK_BYTES / 4;
constexpr uint32_t SOURCE_WORDS = BAND_ROWS * PACK_STRIP_WORDS;

// Rows may start at any byte. Whatever lies past the matrix's edges packs to zero bits.
DEVICE void load_strips(const pm_cuda_packing &args, uint64_t rows, uint32_t row_count,
                        uint32_t first_tile) {
    const uint8_t *blank = global<uint8_t>(args.table);
    uint32_t first = first_tile * K_STRIP_BYTES;
    for (uint32_t row = warp_index(); row < BAND_ROWS; row += blockDim.x / LANES) {
        const uint8_t *bytes = global<uint8_t>(rows + (uint64_t)row * args.row_bytes + first);
        uint32_t size = row < row_count ? args.row_bytes - first : 0;
        uint8_t loaded[PACK_TILES][divide_up(K_STRIP_BYTES, LANES)];
        UNROLLED_FOR (uint32_t tile = 0; tile < PACK_TILES; tile++) {
            UNROLLED_FOR (uint32_t i = 0; i < divide_up(K_STRIP_BYTES, LANES); i++) {
                uint32_t at = min(i * LANES + lane_index(), K_STRIP_BYTES - 1);
                uint32_t in_row = tile * K_STRIP_BYTES + at;
                loaded[tile][i] = *(in_row < size ? bytes + in_row : blank + at);
            }
        }
        UNROLLED_FOR (uint32_t tile = 0; tile < PACK_TILES; tile++) {
            char *strip = shared_memory() + 4 * (tile * SOURCE_WORDS + row * PACK_STRIP_WORDS);
            UNROLLED_FOR (uint32_t i = 0; i < divide_up(K_STRIP_BYTES, LANES); i++)
                if (i * LANES + lane_index() < K_STRIP_BYTES)
                    strip[i * LANES + lane_index()] = loaded[tile][i];
        }
    }
}

// ggml reads an E4M3 scale of 0x7f as zero.
DEVICE uint32_t without_nan_scales(uint32_t bytes) {
    UNROLLED_FOR (uint32_t shift = 0; shift < 32; shift += 8)
        if ((bytes >> shift & 0xff) == 0x7f) bytes ^= 0x7f << shift;
    return bytes;
}

DEVICE void gather_words(const uint2 *pairs, uint32_t word, uint32_t *values) {
    const uint32_t *strips = (const uint32_t *)shared_memory();
    bool is_scale = word % (BLOCK_BYTES / 4) >= records_at(FORMAT) / 4;
    uint2 head = pairs[word];
    UNROLLED_FOR (uint32_t tile = 0; tile < PACK_TILES; tile++) values[tile] = head.y;
    for (uint32_t i = 1; i <= head.x; i++) {
        uint2 term = pairs[i * TILE_WORDS + word];
        UNROLLED_FOR (uint32_t tile = 0; tile < PACK_TILES; tile++) {
            uint32_t source = strips[tile * SOURCE_WORDS + term.x / 32];
            if (K_SCALE == SCALE_E4M3 && is_scale) source = without_nan_scales(source);
            values[tile] ^= (source << term.x % 32 | source >> (32 - term.x) % 32) & term.y;
        }
    }
}

// The biased exponent of the bound that pack.c puts on a group's weights, which needs a double for
// its range. It is 0 if the bound is zero or not finite.
DEVICE uint32_t exponent_of_bound(float scale, float offset) {
    double bound = (double)fabsf(scale) * K_LARGEST_VALUE + (double)fabsf(offset);
    return (uint32_t)(double_bits(bound) >> 52 & 0x7ff) % 0x7ff;
}

// Each thread reads some of the packed scales of one pair of rows.
DEVICE void store_prescales(const char *band, uint32_t k, float *prescales) {
    const float ones[] = {1, 1};
    uint32_t pair = threadIdx.x % BAND_PAIRS, share = threadIdx.x / BAND_PAIRS;
    uint32_t shares = blockDim.x / BAND_PAIRS, largest[2] = {};
    ROLLED_FOR (uint32_t step = share; step < divide_up(k, STEP_COLUMNS); step += shares) {
        Records records(band, step, pair);
        UNROLLED_FOR (uint32_t group = 0; group < UNIT_GROUPS; group++) {
            Scales both = records.scales(group, ones);
            UNROLLED_FOR (uint32_t i = 0; i < 2; i++)
                largest[i] = max(largest[i], exponent_of_bound(both.scale[i], both.offset[i]));
        }
    }
    uint32_t *exponents = (uint32_t *)shared_memory(), exponent = 0;
    UNROLLED_FOR (uint32_t i = 0; i < 2; i++)
        exponents[share * BAND_ROWS + i * BAND_PAIRS + pair] = largest[i];
    block_sync();
    if (threadIdx.x >= BAND_ROWS) return;
    for (uint32_t i = 0; i < shares; i++)
        exponent = max(exponent, exponents[i * BAND_ROWS + threadIdx.x]);
    prescales[threadIdx.x] = exponent ? as_float(prescale_bits((int32_t)exponent - 1023)) : 0;
}

KERNEL(PACK_THREADS, 4)(CONSTANT_ARGUMENT pm_cuda_packing args) {
    wait_for_earlier_kernels();
    uint32_t matrix_bands = divide_up(args.m, BAND_ROWS), index = args.first_band + blockIdx.x;
    uint32_t first_row = index % matrix_bands * BAND_ROWS;
    uint64_t rows =
        args.source +
        ((uint64_t)(index / matrix_bands) * args.m + first_row - args.first_row) * args.row_bytes;
    uint32_t *band = global<uint32_t>(args.target + index * args.band_bytes);
    const uint2 *pairs = global<uint2>(args.table + 4 * PACK_HEAD_WORDS);
    uint32_t end = blocks_bytes(FORMAT, args.k) / 4;
    for (uint32_t first = 0; first * TILE_WORDS < end; first += PACK_TILES) {
        load_strips(args, rows, args.m - first_row, first);
        block_sync();
        for (uint32_t word = threadIdx.x; word < TILE_WORDS; word += blockDim.x) {
            uint32_t values[PACK_TILES];
            gather_words(pairs, word, values);
            UNROLLED_FOR (uint32_t tile = 0; tile < PACK_TILES; tile++) {
                uint32_t at = (first + tile) * TILE_WORDS + word;
                if (at < end) band[at] = values[tile];
            }
        }
        block_sync();
    }
    uint32_t prescales_at = (args.band_bytes - PRESCALE_BYTES) / 4;
    if (end + threadIdx.x < prescales_at) band[end + threadIdx.x] = 0;
    store_prescales((const char *)band, args.k, (float *)band + prescales_at);
}
