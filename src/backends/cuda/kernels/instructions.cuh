// Every instruction that plain C++ cannot express, and nothing else. The emulator of the tests puts
// its own file in place of this one, so no other kernel source holds PTX or a warp intrinsic.
//
// A half2 is two f16s in a word, with the first in the low half.
#pragma once

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
using int32_t = int;

#define DEVICE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for
// RESIDENT blocks must fit in a multiprocessor's registers.
#define KERNEL(THREADS, RESIDENT)                                                                  \
    extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void run
#define CONSTANT_ARGUMENT const __grid_constant__

DEVICE char *shared_memory() {
    extern __shared__ __align__(1024) char bytes[];
    return bytes;
}

DEVICE uint32_t shared_address(const void *place) { return __cvta_generic_to_shared(place); }

// Marks an address as one in global memory, which spares the compiler a generic access. With
// __cvta_global_to_generic() instead, NVRTC 13.0 never finishes compiling some kernels.
template <class T> DEVICE T *global(uint64_t address) {
    T *place = (T *)address;
    __builtin_assume(__isGlobal(place));
    return place;
}

// ---- Bits and small floats ----

DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }
DEVICE uint64_t double_bits(double value) { return __double_as_longlong(value); }
DEVICE uint32_t count_bits(uint32_t word) { return __popc(word); }

// Nibble i of `selector` names the byte of (low, high) that becomes byte i. Each is under 8.
DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

// (word & mask) | other. With two constants the compiler would use two instructions.
DEVICE uint32_t and_or(uint32_t word, uint32_t mask, uint32_t other) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(other));
    return result;
}

DEVICE uint32_t half2_sub(uint32_t a, uint32_t b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE uint32_t half2_mul(uint32_t a, uint32_t b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE uint32_t half2_fma(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// One half of the word in both halves. It costs nothing as an operand of the three above.
DEVICE uint32_t half2_broadcast(uint32_t word, bool high) {
    if (high)
        asm("{ .reg .f16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h}; }" : "+r"(word));
    else
        asm("{ .reg .f16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l}; }" : "+r"(word));
    return word;
}

DEVICE float2 half2_to_floats(uint32_t word) {
    float2 values;
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(word));
    return values;
}

DEVICE uint32_t floats_to_half2(float low, float high) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

DEVICE uint32_t floats_to_bfloat2(float low, float high) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

// Within one last place. A subnormal counts as zero, in the argument and in the result.
DEVICE float quick_reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// A product that is never fused with a later addition.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// ---- Warps, blocks, clusters and grids. All 32 lanes call the warp's functions together. ----

DEVICE void warp_sync() { __syncwarp(); }
DEVICE uint32_t warp_ballot(bool vote) { return __ballot_sync(~0U, vote); }
DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0U, value); }
DEVICE uint32_t warp_read(uint32_t value, uint32_t lane) { return __shfl_sync(~0U, value, lane); }
DEVICE float warp_xor(float value, uint32_t mask) { return __shfl_xor_sync(~0U, value, mask); }

DEVICE uint32_t shared_add(uint32_t *counter, uint32_t value) { return atomicAdd(counter, value); }

DEVICE void block_sync() { __syncthreads(); }

// A barrier for the block's first THREADS threads.
template <uint32_t THREADS> DEVICE void threads_sync() {
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

// A barrier for all threads of the cluster that have not exited.
DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Reads the same place in the shared memory of the cluster's block `rank`.
DEVICE float4 cluster_load(const float4 *place, uint32_t rank) {
    float4 values;
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5;"
                 "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there]; }"
                 : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
                 : "r"(shared_address(place)), "r"(rank));
    return values;
}

// With programmatic dependent launch, the stream's next kernel may start once all blocks have
// called this.
DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Before this, a thread may read packed weights but no other global memory, and may write none.
DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Asynchronous copies of 16 bytes ----

// If the source does not exist, it is not read and the target becomes zeros.
DEVICE void copy_async(void *target, const void *source, bool exists) {
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
        "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(shared_address(target)),
        "l"(source), "r"((uint32_t)exists)
        : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the thread's PENDING latest groups of copies are unfinished.
template <uint32_t PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Matrix instructions of one warp ----

// Lane 8 * i + r names row r of the 8 x 8 matrix i. Lane 4 * r + t gets its columns 2t and 2t + 1.
DEVICE void load_matrices(uint32_t *words, const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

#define MMA(TYPE)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Adds the product of 16 x 16 and 16 x 8 to four sums in each lane.
template <bool BF16> DEVICE void mma(float *sums, const uint32_t *a, const uint32_t *b) {
    if constexpr (BF16)
        MMA("bf16");
    else
        MMA("f16");
}

// ---- Barriers in shared memory, and bulk copies (sm_90) ----

DEVICE void barrier_init(uint64_t *barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

// Shows new barriers to the copy engine and to the cluster.
DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::
                     : "memory");
}

DEVICE void barrier_arrive(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

// The same for the barrier at that place in the cluster's block `rank`.
DEVICE void barrier_arrive(uint64_t *barrier, uint32_t rank) {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(barrier)),
                 "r"(rank)
                 : "memory");
}

// Arrives, and keeps the phase open until bulk copies have brought this many bytes.
DEVICE void barrier_expect(uint64_t *barrier, uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

// Waits for the end of the phase with this parity. A new barrier is in a phase of parity 0, and
// counts as having ended one of parity 1.
DEVICE void barrier_wait(uint64_t *barrier, uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra AGAIN; }" ::"r"(shared_address(barrier)),
        "r"(parity)
        : "memory");
}

// A CUtensorMap.
struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

// Copies the map's box from (column, row), and counts its bytes on the barrier.
DEVICE void copy_box(void *target, const TensorMap *map, uint32_t column, uint32_t row,
                     uint64_t *barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(target)),
                 "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier))
                 : "memory");
}

// The same, to the target and the barrier of each block of the cluster whose bit is in `ranks`.
DEVICE void copy_box(void *target, const TensorMap *map, uint32_t column, uint32_t row,
                     uint64_t *barrier, uint16_t ranks) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
        "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)), "h"(ranks)
        : "memory");
}

// ---- Matrix instructions of a warpgroup, which is four warps (sm_90a) ----

template <uint32_t COUNT> DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <uint32_t COUNT> DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Keeps the compiler from moving a register's use across the asynchronous instructions around it.
DEVICE void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(uint32_t &value) { asm volatile("" : "+r"(value)::"memory"); }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the warp's PENDING latest groups still use their operands and sums.
template <uint32_t PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The operands come first, as if they were written too, so that each list of sums extends the last.
#define NAMES_8 "%5,%6,%7,%8"
#define NAMES_16 NAMES_8 ",%9,%10,%11,%12"
#define NAMES_32 NAMES_16 ",%13,%14,%15,%16,%17,%18,%19,%20"
#define NAMES_64 NAMES_32 ",%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36"
#define NAMES_128                                                                                  \
    NAMES_64 ",%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52"                    \
             ",%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68"
#define NAMES_256                                                                                  \
    NAMES_128 ",%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84"                   \
              ",%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100"                  \
              ",%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116"   \
              ",%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130,%131,%132"
#define SUMS_8(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 4)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 8)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 16)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 32)
#define SUMS_256(i) SUMS_128(i), SUMS_128(i + 64)
#define WGMMA_OF(N, TYPE)                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N    \
                 "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;"                                            \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(descriptor), SUMS_##N(0))
#define WGMMA(N)                                                                                   \
    if constexpr (TOKENS == N && BF16) WGMMA_OF(N, "bf16");                                        \
    if constexpr (TOKENS == N && !BF16) WGMMA_OF(N, "f16")

// Starts to add to the sums, for each of the four warps, the product of its own 16 x 16 operand and
// the columns from 16 * chunk of `tile`. That has TOKENS rows of 64 columns in the 128-byte
// swizzle: piece p of 16 bytes of row r lies at 128 * r + 16 * (p ^ r % 8), from a multiple of
// 1024. The registers are those of mma(), with four sums for every 8 tokens.
template <uint32_t TOKENS, bool BF16>
DEVICE void wgmma(float *sums, uint32_t *a, const void *tile, uint32_t chunk) {
    constexpr uint64_t SWIZZLE_128 = 1ULL << 62, EIGHT_ROWS_APART = 1024ULL / 16 << 32;
    uint64_t descriptor =
        SWIZZLE_128 | EIGHT_ROWS_APART | (shared_address(tile) % 0x40000 / 16 + 2 * chunk);
    WGMMA(8);
    WGMMA(16);
    WGMMA(32);
    WGMMA(64);
    WGMMA(128);
    WGMMA(256);
}
