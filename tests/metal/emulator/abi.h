/* Between the emulator and the compiled kernels, in the subset of C and C++ for OpenCL that both
 * read. */
#ifndef PM_TESTS_METAL_EMULATOR_ABI_H
#define PM_TESTS_METAL_EMULATOR_ABI_H

enum { EMULATED_LANES = 32, EMULATED_INDICES = 31 };

/* Where a thread waits for others. */
typedef enum emulated_stop {
    STOP_END,
    STOP_GROUP_BARRIER,
    STOP_SIMD_BARRIER,
    STOP_SIMD_SUM,
    STOP_SHUFFLE_XOR
} emulated_stop;

typedef struct emulated_thread {
    unsigned long buffers[EMULATED_INDICES], locals[EMULATED_INDICES]; /* addresses */
    unsigned group[3], threads;
    unsigned number; /* in the threadgroup */
    /* A hash of its operations on matrices, on which a SIMD-group's threads must agree. */
    unsigned long history;
    float values[4]; /* what it hands to a SIMD-group function, and gets back */
    unsigned mask;
} emulated_thread;

#ifdef __cplusplus
extern "C" __global emulated_thread *__global emulated_current;
extern "C" void emulated_wait(emulated_stop stop, __constant const char *file, unsigned line);
#else
extern emulated_thread *emulated_current;
void emulated_wait(emulated_stop stop, const char *file, unsigned line);

/* What compile.py finds in the source. Each list ends with an entry that has no name. */
typedef struct emulated_parameter {
    const char *name;
    unsigned index;
    int is_local;                 /* threadgroup memory, and not a buffer */
    unsigned long (*bytes)(void); /* of what it points to */
} emulated_parameter;

typedef struct emulated_kernel {
    const char *name;
    void (*run)(void);
    const emulated_parameter *parameters;
} emulated_kernel;

typedef struct emulated_constant {
    const char *name;
    unsigned index;
    unsigned *value;
} emulated_constant;
#endif

#endif
