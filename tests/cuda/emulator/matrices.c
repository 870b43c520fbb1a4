/* ldmatrix, mma and wgmma, with the fragments that the PTX ISA gives for m16n8k16 and m64nNk16.
 * There, lane 4 * g + t has the "groupID" g and the "threadID_in_group" t. */
#include "machine.h"

#include <immintrin.h>
#include <string.h>

enum { DEPTH = 16, WARPGROUP_WARPS = 4 };

/* For each of the 16 columns of A, its upper and lower eight rows. */
typedef struct operand_a {
    __m256 columns[DEPTH][2];
} operand_a;

/* For each of eight columns of B, its 16 rows. */
typedef struct operand_b {
    _Alignas(32) float columns[8][DEPTH];
} operand_b;

static __m256 to_floats(const void *eight, bool is_bf16) {
    __m128i bits = _mm_loadu_si128(eight);
    if (!is_bf16) return _mm256_cvtph_ps(bits);
    return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
}

/* Register i has row g + 8 * (i % 2), and the columns from 2 * t + 8 * (i / 2). */
static void read_a(operand_a *a, const unsigned *const *registers, bool is_bf16) {
    uint16_t halves[DEPTH][2][8];
    for (unsigned lane = 0; lane < WARP_LANES; lane++)
        for (unsigned i = 0; i < 4; i++) {
            unsigned column = 2 * (lane % 4) + 8 * (i / 2), word = registers[lane][i];
            halves[column][i % 2][lane / 4] = (uint16_t)word;
            halves[column + 1][i % 2][lane / 4] = (uint16_t)(word >> 16);
        }
    for (unsigned i = 0; i < 2 * DEPTH; i++)
        a->columns[i / 2][i % 2] = to_floats(halves[i / 2][i % 2], is_bf16);
}

/* Sum `first` + i has row g + 8 * (i / 2) and column 2 * t + i % 2. */
static void multiply(float *const *sums, unsigned first, const operand_a *a, const operand_b *b) {
    for (unsigned t = 0; t < 4; t++) {
        __m256 products[4] = {0};
        for (unsigned k = 0; k < DEPTH; k++)
            for (unsigned i = 0; i < 4; i++)
                products[i] =
                    _mm256_fmadd_ps(a->columns[k][i / 2],
                                    _mm256_set1_ps(b->columns[2 * t + i % 2][k]), products[i]);
        __m256 low[2] = {_mm256_unpacklo_ps(products[0], products[1]),
                         _mm256_unpacklo_ps(products[2], products[3])};
        __m256 high[2] = {_mm256_unpackhi_ps(products[0], products[1]),
                          _mm256_unpackhi_ps(products[2], products[3])};
        /* Entry g has the four sums of group g, and then those of group g + 4. */
        __m256 groups[4] = {
            _mm256_shuffle_ps(low[0], low[1], 0x44), _mm256_shuffle_ps(low[0], low[1], 0xee),
            _mm256_shuffle_ps(high[0], high[1], 0x44), _mm256_shuffle_ps(high[0], high[1], 0xee)};
        for (unsigned g = 0; g < 4; g++) {
            float *upper = sums[4 * g + t] + first, *lower = sums[4 * (g + 4) + t] + first;
            _mm256_storeu2_m128(lower, upper, _mm256_loadu2_m128(lower, upper) + groups[g]);
        }
    }
}

/* ---- One warp ---- */

static void load_matrices(warp *self) {
    for (unsigned lane = 0; lane < WARP_LANES; lane++)
        for (unsigned i = 0; i < 4; i++)
            memcpy((unsigned *)self->lanes[lane].result + i,
                   (const char *)self->lanes[8 * i + lane / 4].operands[0] + 4 * (lane % 4), 4);
}

void emulated_load_matrices(unsigned *words, const void *row) {
    BEGIN("ldmatrix");
    check_shared(row, 16, 16);
    current->result = words;
    current->operands[0] = row;
    warp_gather(load_matrices, 0);
}

/* Register i of B has column g, and the rows from 2 * t + 8 * i. */
static void mma(warp *self) {
    bool is_bf16 = current->uniform;
    float *sums[WARP_LANES];
    const unsigned *registers[WARP_LANES];
    unsigned words[8][2][4];
    for (unsigned lane = 0; lane < WARP_LANES; lane++) {
        sums[lane] = self->lanes[lane].result;
        registers[lane] = self->lanes[lane].operands[0];
        for (unsigned i = 0; i < 2; i++)
            words[lane / 4][i][lane % 4] = ((const unsigned *)self->lanes[lane].operands[1])[i];
    }
    operand_a a;
    operand_b b;
    read_a(&a, registers, is_bf16);
    for (unsigned i = 0; i < 16; i++)
        _mm256_store_ps(&b.columns[i / 2][8 * (i % 2)], to_floats(words[i / 2][i % 2], is_bf16));
    multiply(sums, 0, &a, &b);
}

void emulated_mma(float *sums, const unsigned *a, const unsigned *b, bool is_bf16) {
    BEGIN("mma.sync");
    current->result = sums;
    current->operands[0] = a;
    current->operands[1] = b;
    warp_gather(mma, is_bf16);
}

/* ---- Warpgroups. Their warps do not wait for each other, but must do the same. ---- */

#define BEGIN_SM_90A(name)                                                                         \
    (BEGIN(name),                                                                                  \
     EXPECT(running->architecture == 90 && running->is_specific, "the instruction needs sm_90a"))

static void remember(warp *self) {
    self->history = (self->history ^ (uintptr_t)current->instruction ^ current->uniform << 32 ^
                     current->uniform >> 32) *
                    0x100000001b3;
}

/* This is the most that the launch bounds allow, which ptxas gives a kernel with setmaxnreg. */
unsigned registers_at_launch(void) {
    unsigned most = 65536 / (running->kernel->most_threads * running->kernel->resident_blocks);
    return most > 256 ? 256 : most / 8 * 8;
}

static void set_registers(warp *self) {
    self->registers = (unsigned)current->uniform;
    remember(self);
}

void emulated_set_registers(unsigned count, bool takes) {
    BEGIN_SM_90A("setmaxnreg");
    unsigned had = current->warp->registers;
    EXPECT(count % 8 == 0 && count >= 24 && count <= 256 && (takes ? count >= had : count <= had),
           "a thread with %u registers cannot %s to %u", had, takes ? "grow" : "shrink", count);
    warp_gather(set_registers, count);
}

static void fence(warp *self) {
    self->has_fenced = true;
    remember(self);
}

void emulated_wgmma_fence(void) {
    BEGIN_SM_90A("wgmma.fence");
    warp_gather(fence, 0);
}

static void issue(warp *self) {
    EXPECT(self->has_fenced, "no wgmma.fence came before");
    async_product *product = QUEUE_PUSH(self->products);
    product->descriptor = current->uniform;
    product->columns = current->value;
    product->is_bf16 = current->lane;
    product->group = self->product_groups;
    for (unsigned lane = 0; lane < WARP_LANES; lane++) {
        product->sums[lane] = self->lanes[lane].result;
        product->a[lane] = self->lanes[lane].operands[0];
        memcpy(product->issued_a[lane], product->a[lane], sizeof product->issued_a[lane]);
    }
    remember(self);
}

void emulated_wgmma(float *sums, const unsigned *a, unsigned long long descriptor, unsigned columns,
                    bool is_bf16) {
    BEGIN_SM_90A("wgmma.mma_async");
    current->result = sums;
    current->operands[0] = a;
    current->value = columns;
    current->lane = is_bf16;
    warp_gather(issue, descriptor);
}

static void commit(warp *self) {
    self->product_groups++;
    remember(self);
}

void emulated_wgmma_commit(void) {
    BEGIN_SM_90A("wgmma.commit_group");
    warp_gather(commit, 0);
}

/* B is K-major, and a column of it is a row of the swizzle's width in shared memory. */
static void retire(const async_product *product, const char *shared) {
    unsigned start = (product->descriptor & 0x3fff) << 4, mode = product->descriptor >> 62;
    unsigned stride = (product->descriptor >> 32 & 0x3fff) << 4, width = 256 >> mode;
    EXPECT(mode != 0, "operands without a swizzle are not emulated");
    EXPECT(start % (8 * width) + 2 * DEPTH <= width, "B starts at %u, inside a swizzle's pattern",
           start);
    check_shared(shared + start - start % width, (product->columns / 8 - 1) * stride + 8 * width,
                 1);
    for (unsigned lane = 0; lane < WARP_LANES; lane++)
        EXPECT(memcmp(product->a[lane], product->issued_a[lane], sizeof product->issued_a[0]) == 0,
               "the registers of A changed before the wait that retires their wgmma");
    operand_a a;
    read_a(&a, product->a, product->is_bf16);
    for (unsigned eight = 0; eight < product->columns / 8; eight++) {
        operand_b b;
        for (unsigned i = 0; i < 16; i++) {
            unsigned offset = start + eight * stride + i / 2 * width + i % 2 * 16;
            const char *piece = shared + (offset ^ (offset >> 3 & (width - 16)));
            _mm256_store_ps(&b.columns[i / 2][8 * (i % 2)], to_floats(piece, product->is_bf16));
        }
        multiply(product->sums, 4 * eight, &a, &b);
    }
}

static void wait_for_products(warp *self) {
    size_t retired = 0;
    for (; retired < self->products.count; retired++) {
        const async_product *product = &self->products.entries[retired];
        if (self->product_groups - product->group <= current->uniform) break;
        retire(product, self->block->shared);
    }
    if (retired) QUEUE_REMOVE(self->products, 0, retired);
    remember(self);
}

void emulated_wgmma_wait(unsigned pending) {
    BEGIN_SM_90A("wgmma.wait_group");
    warp_gather(wait_for_products, pending);
}

void check_warpgroups_at_exit(const block *ended) {
    unsigned warps = running->threads / WARP_LANES, registers = 0;
    for (unsigned i = 0; i < warps; i++) {
        const warp *each = &ended->warps[i];
        unsigned first = i - i % WARPGROUP_WARPS;
        EXPECT(!each->products.count, "warp %u exits with a wgmma in flight", i);
        EXPECT(each->history ==
                   (first + WARPGROUP_WARPS <= warps ? ended->warps[first].history : 0),
               "warp %u has not issued the same instructions as a whole warpgroup", i);
        registers += each->registers;
    }
    EXPECT(registers <= warps * registers_at_launch(),
           "the warps take more registers than the block has, which would never return");
}
