// What all kernels for products share: which tile a block has, how its warps stream W, and how its
// sums become y.
//
//   K_ROWS, K_TOKENS   the tile's rows of W, and its tokens
//   K_ROW_WARPS        warps among which the rows are divided, in whole bands
//   K_PARTITIONS       warps among which k is divided, stage by stage
//   K_W_STAGES         stages of W that each warp has in shared memory
//   K_ITEMS            how the tile finds its items
//   K_MULTICAST        blocks of a cluster that share their x
//   K_CLUSTER_SPLITS   blocks of a cluster that divide k, and add their sums in shared memory
//   K_PARTIALS         whether the blocks that divide k leave their sums to reduce.cu instead
#pragma once

#include "epilogue.cuh"
#include "weights.cuh"

constexpr uint32_t WARPS = K_ROW_WARPS * K_PARTITIONS, THREADS = WARPS * LANES;
constexpr uint32_t WARP_BANDS = K_ROWS / BAND_ROWS / K_ROW_WARPS;
constexpr uint32_t Y_ROWS = K_ROWS / HALVES;
// A tile of one token shares its expert with no other item.
constexpr bool IS_ALONE = K_ITEMS == ITEMS_SCANNED && K_TOKENS == 1;
constexpr uint32_t HEADER_BYTES = header_bytes(K_TOKENS);

// The rows and tokens of a block.
struct Output : pm_cuda_tile_entry {
    uint32_t part, row_tile, first_row, split;

    DEVICE uint32_t item(uint32_t token) const;
};

struct Header {
    uint64_t full[MOST_X_STAGES], empty[MOST_X_STAGES];
    pm_cuda_tile_entry entry;
    Output output; // It waits here for the epilogue, since the main loop needs all registers.
    uint32_t items[K_TOKENS];
    float unscales[K_TOKENS];
};
static_assert(sizeof(Header) <= HEADER_BYTES);

DEVICE Header &header() { return *(Header *)shared_memory(); }

DEVICE uint32_t Output::item(uint32_t token) const {
    return K_ITEMS == ITEMS_IN_ORDER || IS_ALONE ? first + token : header().items[token];
}

// ---- The block's tile ----

// One warp finds the items after `own` that have the same expert. Of every K_TOKENS such items, the
// first takes them all, and the others take none.
DEVICE void scan_ids(const pm_cuda_arguments &args, uint32_t own) {
    uint32_t items = args.n * args.batch, lane = lane_index(), matrix = expert_of(args, own);
    uint32_t experts[MOST_SCANNED_ITEMS / LANES], before = 0, count = 0;
    if (items > MOST_SCANNED_ITEMS) items = 0, count = 1, header().items[0] = own;
    UNROLLED_FOR (uint32_t i = 0; i < MOST_SCANNED_ITEMS / LANES; i++)
        experts[i] = i * LANES + lane < items ? expert_of(args, i * LANES + lane) : ~0U;
    UNROLLED_FOR (uint32_t i = 0; i < MOST_SCANNED_ITEMS / LANES; i++) {
        if (i * LANES >= items) break;
        uint32_t item = i * LANES + lane;
        bool joins = experts[i] == matrix && item >= own;
        uint32_t joiners = warp_ballot(joins),
                 at = count + count_bits(joiners & ((1U << lane) - 1));
        if (joins && at < K_TOKENS) header().items[at] = item;
        count += count_bits(joiners);
        before += count_bits(warp_ballot(experts[i] == matrix && item < own));
    }
    if (lane == 0)
        header().entry = {matrix, own, before % K_TOKENS ? 0 : min(count, (uint32_t)K_TOKENS)};
}

struct Tile : Output {
    uint32_t first_column, end_column;

    // All threads of the block make it together. If its count is 0, the block has nothing to do.
    DEVICE explicit Tile(const pm_cuda_arguments &args) {
        uint32_t block = args.first_block + blockIdx.x;
        uint32_t group = divide(block / K_MULTICAST, args.by_splits);
        uint32_t row_groups = args.row_tiles / K_MULTICAST;
        uint32_t index = divide(group, args.by_row_groups);
        split = block / K_MULTICAST - group * args.splits;
        row_tile = (group - index * row_groups) * K_MULTICAST + block % K_MULTICAST;
        part = part_of(args, row_tile);
        first_row = (row_tile - args.parts[part].first_tile) * Y_ROWS;
        if constexpr (K_ITEMS == ITEMS_IN_ORDER) {
            matrix = divide(index, args.by_token_tiles);
            uint32_t start = matrix * args.matrix_items;
            uint32_t end = min(start + args.matrix_items, args.n * args.batch);
            first = min(start + (index - matrix * args.token_tiles) * K_TOKENS, end);
            count = min(end - first, (uint32_t)K_TOKENS);
        } else if constexpr (IS_ALONE) {
            wait_for_earlier_kernels();
            matrix = expert_of(args, index), first = index, count = 1;
        } else {
            wait_for_earlier_kernels();
            if constexpr (K_ITEMS == ITEMS_LISTED) {
                (pm_cuda_tile_entry &)*this = global<pm_cuda_tile_entry>(args.tiles)[index];
                for (uint32_t i = threadIdx.x; i < count; i += blockDim.x)
                    header().items[i] = global<uint32_t>(args.list)[first + i];
            } else if (threadIdx.x < LANES) {
                scan_ids(args, index);
            }
            block_sync();
            if constexpr (K_ITEMS == ITEMS_SCANNED) (pm_cuda_tile_entry &)*this = header().entry;
        }
        first_column = min(split * args.split_columns, args.k);
        end_column =
            matrix == args.matrices ? first_column : min(first_column + args.split_columns, args.k);
        if (threadIdx.x == 0) header().output = *this;
        if (!K_PACKED) wait_for_earlier_kernels();
    }
};

// ---- Streaming W ----

// The stages that a warp asks for before x. All other loads on the GPU wait behind them, also those
// of the kernel that is still running, so they are few. A single token arrives so soon that one
// bridges the time, and a tile that has waited for its ids or its W has no time to bridge.
constexpr bool STARTS_EARLY = K_ITEMS == ITEMS_IN_ORDER && K_PACKED;
constexpr uint32_t EARLY_STAGES = STARTS_EARLY && K_W_STAGES > 2 && K_TOKENS > 1 ? 2 : 1;

// A warp copies its own bands, so it needs no barrier with other warps to use them. Stages past
// the end of the tile's columns, and a dense matrix's rows past m, become zeros.
struct WeightRing {
    static constexpr uint32_t SLOT_BYTES = WARP_BANDS * STAGE_BYTES;
    static constexpr uint32_t BYTES = WARPS * K_W_STAGES * SLOT_BYTES;
    // The bytes from a stage to the next in global memory.
    static constexpr uint32_t STRIDE =
        K_PACKED ? STAGE_COLUMNS / BLOCK_COLUMNS * BLOCK_BYTES : STAGE_COLUMNS * K_BITS / 8;
    const char *bands[WARP_BANDS];
    const char *sources[WARP_BANDS]; // each band's next stage
    char *slots;
    int32_t columns_left; // from the next stage to the tile's end
    uint32_t rows_left, filled = 0, used = 0;

    DEVICE WeightRing(const pm_cuda_arguments &args, const Tile &tile, char *memory,
                      uint32_t warp) {
        slots = memory + warp * K_W_STAGES * SLOT_BYTES;
        uint32_t own_row = warp % K_ROW_WARPS * WARP_BANDS * BAND_ROWS, m = args.parts[tile.part].m;
        rows_left = m - min(tile.first_row + own_row % Y_ROWS, m);
        uint32_t column = tile.first_column + warp / K_ROW_WARPS * STAGE_COLUMNS;
        columns_left = rows_left ? tile.end_column - column : 0;
        UNROLLED_FOR (uint32_t i = 0; i < WARP_BANDS; i++) {
            uint32_t row = own_row + i * BAND_ROWS;
            const pm_cuda_part &part = args.parts[K_GATED ? row / Y_ROWS : tile.part];
            uint32_t band = min(tile.first_row + row % Y_ROWS, m - 1) / BAND_ROWS;
            bands[i] =
                global<char>(part.w + min(tile.matrix, args.matrices - 1) * part.matrix_bytes +
                             band * args.band_bytes);
            sources[i] = bands[i] + (uint64_t)(column / STAGE_COLUMNS) * STRIDE +
                         (DENSE ? 0 : 16 * lane_index());
        }
    }

    DEVICE void copy_blocks(char *stage, const char *source) const {
        uint32_t columns = columns_left > 0 ? min((uint32_t)columns_left, STAGE_COLUMNS) : 0;
        uint32_t bytes = divide_up(columns, BLOCK_COLUMNS) * BLOCK_BYTES, own = 16 * lane_index();
        UNROLLED_FOR (uint32_t at = 0; at < STAGE_BYTES; at += 16 * LANES) {
            if (at + 16 * LANES <= STAGE_BYTES || at + own < STAGE_BYTES)
                copy_async(stage + own + at, source + at,
                           BLOCK_BYTES == STAGE_BYTES ? columns_left > 0 : at + own < bytes);
        }
    }

    DEVICE void copy_rows(const pm_cuda_arguments &args, char *stage, const char *first,
                          uint32_t row) const {
        constexpr uint32_t SIZE = size_of(DENSE_TYPE), PITCH = dense_pitch(FORMAT);
        constexpr uint32_t WIDTH = K_W_ALIGNED ? 16 / SIZE : 1, ACROSS = STEP_COLUMNS / WIDTH;
#pragma unroll 8
        for (uint32_t at = 0; at < BAND_ROWS * ACROSS; at += LANES) {
            uint32_t own_row = at / ACROSS + lane_index() / ACROSS;
            uint32_t own_column = (at % ACROSS + lane_index() % ACROSS) * WIDTH;
            bool exists = row + own_row < rows_left && (int32_t)own_column < columns_left;
            const char *source = first +
                                 own_row * (K_PACKED ? STEP_COLUMNS * SIZE : args.row_bytes) +
                                 own_column * SIZE;
            char *target = stage + own_row * PITCH + own_column * SIZE;
            if (K_W_ALIGNED)
                copy_async(target, source, exists);
            else if (SIZE == 4)
                *(uint32_t *)target = exists ? *(const uint32_t *)source : 0;
            else
                *(uint16_t *)target = exists ? *(const uint16_t *)source : 0;
        }
    }

    // Starts to copy the warp's next stage, over the oldest. The caller commits the copies.
    DEVICE void fill(const pm_cuda_arguments &args) {
        UNROLLED_FOR (uint32_t i = 0; i < WARP_BANDS; i++) {
            char *stage = slots + filled + i * STAGE_BYTES;
            if constexpr (DENSE)
                copy_rows(args, stage, sources[i], i * BAND_ROWS % Y_ROWS);
            else
                copy_blocks(stage, sources[i]);
            sources[i] += K_PARTITIONS * STRIDE;
        }
        columns_left -= K_PARTITIONS * STAGE_COLUMNS;
        filled = after(filled);
    }

    // The next stage of the first band. Those of the others follow it.
    DEVICE const char *take() {
        const char *stage = slots + used;
        used = after(used);
        return stage;
    }

    // These four are for a kernel whose only groups of copies are the ring's.
    DEVICE void start(const pm_cuda_arguments &args, uint32_t stages = K_W_STAGES) {
        ROLLED_FOR (uint32_t i = 0; i < stages; i++) fill(args), commit_copies();
    }

    // One stage at a time keeps the queues short.
    DEVICE void start_early(const pm_cuda_arguments &args) {
        ROLLED_FOR (uint32_t i = 0; i < EARLY_STAGES; i++) {
            if (i > 0) wait_for_copies<0>();
            fill(args), commit_copies();
        }
    }

    DEVICE const char *acquire() {
        wait_for_copies<K_W_STAGES - 1>();
        warp_sync();
        return take();
    }

    DEVICE void release(const pm_cuda_arguments &args) {
        warp_sync();
        fill(args);
        commit_copies();
    }

    static DEVICE uint32_t after(uint32_t slot) {
        return slot == (K_W_STAGES - 1) * SLOT_BYTES ? 0 : slot + SLOT_BYTES;
    }
};

// ---- From sums to y ----

// The sums go through shared memory, over the pipeline's stages, as [partition][token][row]. That
// adds up the partitions, and turns the fragments into whole rows of y.
constexpr uint32_t SUMS_PITCH = K_ROWS + SUMS_PADDING;

// All THREADS call this once they have finished with the stages. It returns the place of the lane's
// first sum: for its pair's first row, and the token 2 * (lane % 4).
DEVICE float *claim_sums(uint32_t warp) {
    wait_for_copies<0>();
    threads_sync<THREADS>();
    uint32_t token = warp / K_ROW_WARPS * K_TOKENS + lane_index() % 4 * 2;
    uint32_t row = warp % K_ROW_WARPS * WARP_BANDS * BAND_ROWS + lane_index() / 4;
    return (float *)(shared_memory() + HEADER_BYTES) + token * SUMS_PITCH + row;
}

// Writes a band's sums, which are in the registers of mma(), times its rows' unscales.
DEVICE void put_sums(float *place, uint32_t band, const float *sums, float top, float bottom) {
    UNROLLED_FOR (uint32_t i = 0; 2 * i + 1 < K_TOKENS; i++)
        place[(i / 4 * 8 + i % 2) * SUMS_PITCH + band * BAND_ROWS + i / 2 % 2 * BAND_PAIRS] =
            sums[i] * (i / 2 % 2 ? bottom : top);
}

DEVICE float4 add_up_sums(uint32_t token, uint32_t row) {
    const float *first = (const float *)(shared_memory() + HEADER_BYTES) + token * SUMS_PITCH + row;
    float4 total = {};
    UNROLLED_FOR (uint32_t i = 0; i < K_CLUSTER_SPLITS * K_PARTITIONS; i++) {
        const float4 *place = (const float4 *)(first + i % K_PARTITIONS * K_TOKENS * SUMS_PITCH);
        float4 part;
        if constexpr (K_CLUSTER_SPLITS > 1)
            part = cluster_load(place, i / K_PARTITIONS * K_MULTICAST + blockIdx.x % K_MULTICAST);
        else
            part = *place;
        total = i ? total + part : part;
    }
    return total;
}

// All THREADS call this after writing their sums. With UNSCALES, the header has the tokens'.
template <bool UNSCALES> DEVICE void finish_tile(const pm_cuda_arguments &args) {
    const Output tile = header().output;
    // A thread keeps its four rows, and the cluster's threads take turns at the tokens. Several
    // tokens at a time keep several loads in flight.
    constexpr uint32_t ACROSS = Y_ROWS / 4, STRIDE = K_CLUSTER_SPLITS * THREADS / ACROSS;
    constexpr uint32_t TOGETHER = K_TOKENS >= 4 * STRIDE ? 4 / HALVES : 1;
    static_assert(THREADS % ACROSS == 0);
    uint32_t own_row = threadIdx.x % ACROSS * 4, row = tile.first_row + own_row;
    uint32_t token = (threadIdx.x + (K_CLUSTER_SPLITS > 1 ? tile.split * THREADS : 0)) / ACROSS;
    uint32_t count = row < args.parts[tile.part].m ? tile.count : 0;
    Epilogue epilogue(args, args.parts[tile.part],
                      K_PARTIALS || token >= count ? args.matrices : tile.matrix, row);
    if constexpr (K_CLUSTER_SPLITS > 1)
        cluster_sync();
    else
        threads_sync<THREADS>();
    ROLLED_FOR (; token < count; token += TOGETHER * STRIDE) {
        Item items[TOGETHER];
        Epilogue::Extra extras[TOGETHER];
        float4 sums[TOGETHER][HALVES];
        UNROLLED_FOR (uint32_t i = 0; i < TOGETHER; i++) {
            uint32_t own = min(token + i * STRIDE, count - 1);
            items[i] = split_item(args, tile.item(own));
            if (!K_PARTIALS && token + i * STRIDE < count)
                extras[i] = epilogue.load_extra(items[i]);
            float unscale = UNSCALES ? header().unscales[own] : 1;
            UNROLLED_FOR (uint32_t half = 0; half < HALVES; half++) {
                float4 sum = add_up_sums(own, own_row + half * Y_ROWS);
                sums[i][half] = {sum.x * unscale, sum.y * unscale, sum.z * unscale,
                                 sum.w * unscale};
            }
        }
        UNROLLED_FOR (uint32_t i = 0; i < TOGETHER; i++) {
            if (token + i * STRIDE >= count) break;
            if (!K_PARTIALS) epilogue.store(items[i], sums[i], extras[i]);
            UNROLLED_FOR (uint32_t half = 0; K_PARTIALS && half < HALVES; half++)
                *partials_of(args, tile.split, tile.item(token + i * STRIDE),
                             tile.row_tile * K_ROWS + half * Y_ROWS + own_row) = sums[i][half];
        }
    }
    // A block's shared memory must stay while the others of its cluster may still address it.
    if constexpr (K_CLUSTER_SPLITS * K_MULTICAST > 1) cluster_sync();
}

// For a prepared x, all THREADS call this before claim_sums().
DEVICE void load_token_unscales(const pm_cuda_arguments &args, const Tile &tile) {
    UNROLLED_FOR (uint32_t first = 0; first < K_TOKENS; first += THREADS) {
        uint32_t token = first + threadIdx.x;
        if (token < tile.count)
            header().unscales[token] = global<float>(args.token_unscales)[tile.first + token];
    }
}
