/* What the emulator's driver and its NVRTC, which are two libraries, agree on. */
#ifndef PM_TESTS_CUDA_EMULATOR_INTERFACE_H
#define PM_TESTS_CUDA_EMULATOR_INTERFACE_H

#define EXPORT(name, ...)                                                                          \
    __attribute__((visibility("default"))) int name(__VA_ARGS__);                                  \
    int name(__VA_ARGS__)

/* In place of a cubin or PTX there is one line of text, with the emulator's signature, the target
 * and the path of the shared object. */
#define IMAGE_FORMAT "emulated %llx %s %s\n"
#define IMAGE_SCAN_FORMAT "emulated %llx %23s %4095[^\n]"

#endif
