/* The emulated multiprocessors. They run one cluster at a time, and its threads are fibers. */
#ifndef PM_TESTS_CUDA_EMULATOR_MACHINE_H
#define PM_TESTS_CUDA_EMULATOR_MACHINE_H

#include "abi.h"
#include "emulation.h"

enum { WARP_LANES = 32, BLOCK_THREADS = 1024, CLUSTER_BLOCKS = 8, PARAMETER_BYTES = 1024 };
/* Memory that nobody has written is NaN in every type. */
enum { POISON = 0xff };

typedef struct span {
    uintptr_t start;
    size_t bytes;
} span;

static inline bool span_holds(span whole, uintptr_t start, size_t bytes) {
    return start - whole.start <= whole.bytes && bytes <= whole.bytes - (start - whole.start);
}

typedef struct launch {
    _Alignas(64) char parameters[EMULATED_PARAMETERS][PARAMETER_BYTES];
    const emulated_kernel *kernel;
    const char *name;
    const void *context;
    unsigned architecture; /* that it was compiled for, as in 90 */
    bool is_specific;      /* as sm_90a is */
    unsigned blocks, threads, cluster, shared_bytes;
} launch;

/* What the emulator keeps in a CUtensorMap. It has two dimensions. */
typedef struct tensor_map {
    uint64_t signature, address, columns, rows, row_bytes;
    uint32_t element_bytes, box_columns, box_rows, swizzle_bytes;
} tensor_map;
#define TENSOR_MAP_SIGNATURE 0x70616d726f736e65U

/* The context's last allocation that starts at or before this address, or an empty span. */
span memory_around(uintptr_t address, const void *owner);

void machine_run(const launch *work);

/* ---- The rest is for the instructions. ---- */

/* A growing array, whose oldest entries leave first. */
#define QUEUE(type)                                                                                \
    struct {                                                                                       \
        type *entries;                                                                             \
        size_t count, room;                                                                        \
    }
#define QUEUE_PUSH(queue)                                                                          \
    ((queue).entries =                                                                             \
         queue_grow((queue).entries, (queue).count, &(queue).room, sizeof *(queue).entries),       \
     &(queue).entries[(queue).count++])
#define QUEUE_REMOVE(queue, first, taken)                                                          \
    ((queue).count -= (taken),                                                                     \
     memmove((queue).entries + (first), (queue).entries + (first) + (taken),                       \
             ((queue).count - (first)) * sizeof *(queue).entries))
void *queue_grow(void *entries, size_t count, size_t *room, size_t entry_bytes);

typedef struct async_copy {
    void *target;
    const void *source; /* NULL for zeros */
    unsigned group;
} async_copy;

typedef struct async_product {
    float *sums[WARP_LANES];
    const unsigned *a[WARP_LANES];
    unsigned issued_a[WARP_LANES][4];
    uint64_t descriptor;
    unsigned columns, group;
    bool is_bf16;
} async_product;

typedef struct thread {
    void *stack_pointer;
    struct warp *warp;
    unsigned number; /* in the block */
    bool has_waited_for_earlier_kernels;
    /* Its latest instruction, and the address in the kernel that follows it. */
    const char *instruction;
    const void *site;
    const void *awaited; /* the barrier, of any kind, at which it waits */
    /* What it hands to an instruction of the whole warp. `uniform` is the same for all lanes. */
    void *result;
    const void *operands[2];
    unsigned value, lane;
    uint64_t uniform;
    QUEUE(async_copy) copies;
    unsigned copy_groups;
} thread;

typedef struct warp {
    thread lanes[WARP_LANES];
    struct block *block;
    uint32_t runnable, gathered; /* a bit for each lane */
    QUEUE(async_product) products;
    unsigned product_groups, registers;
    bool has_fenced;
    uint64_t history; /* a hash of its instructions for the whole warpgroup */
} warp;

typedef struct block {
    warp warps[BLOCK_THREADS / WARP_LANES];
    char *shared;
    unsigned index, rank, living;
    unsigned at_block_sync, at_threads_sync;
} block;

extern const launch *running;
extern thread *current;

/* threads.c */
_Noreturn void kernel_fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define EXPECT(condition, ...) ((condition) ? (void)0 : kernel_fault(__VA_ARGS__))

/* Each instruction that can fail or wait starts with this. */
#define BEGIN(name) (current->instruction = (name), current->site = __builtin_return_address(0))
#define BEGIN_SM_90(name)                                                                          \
    (BEGIN(name), EXPECT(running->architecture >= 90, "the instruction needs sm_90"))

/* Waits for the whole warp. Its last lane to come calls `action`, unless that is NULL. */
void warp_gather(void (*action)(warp *), uint64_t uniform);
void wait_at(const void *barrier);
bool is_awaited(const block *owner, const void *barrier);
void wake(block *owner, const void *barrier);
/* The cluster's block of that rank, which must still run. */
block *block_at(unsigned rank);

/* access.c */
void access_prepare(span stacks);
/* Returns the offset in the current block's shared memory. */
unsigned check_shared(const void *place, size_t bytes, unsigned alignment);
void check_global(const void *place, size_t bytes, unsigned alignment, bool writes);

/* copies.c. Finishes the oldest bulk copy that a thread waits for, if there is one. */
bool land_bulk_copy(void);
void check_copies_at_exit(const block *ended);

/* matrices.c */
unsigned registers_at_launch(void);
void check_warpgroups_at_exit(const block *ended);

#endif
