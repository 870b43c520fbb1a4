/* swapcontext() makes a system call, and a test has hundreds of millions of switches. */
#include "emulation.h"

enum { SAVED_REGISTERS = 6 };

__asm__(".pushsection .text\n"
        ".globl fiber_switch\n"
        ".hidden fiber_switch\n"
        "fiber_switch:\n"
        "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
        "ret\n"
        ".popsection");

/* The stack is as if `function` had been called, and fiber_switch() were about to return to it. */
void *fiber_start(char *stack_top, void (*function)(void)) {
    void (**top)(void) = (void (**)(void))stack_top;
    top[-2] = function;
    return top - 2 - SAVED_REGISTERS;
}
