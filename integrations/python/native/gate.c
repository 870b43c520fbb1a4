/* Keeps a fork from copying a lock that another thread holds inside the library. */
#include "native.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <time.h>

static atomic_uint threads_inside, forks_under_way;
static _Thread_local bool is_forking;
static unsigned generation;

static void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL); }

PyThreadState *gate_leave_python(void) {
    /* Counted while the GIL is held, so whoever holds it next knows of this thread. */
    threads_inside++;
    PyThreadState *thread = PyEval_SaveThread();
    while (forks_under_way && !is_forking) {
        threads_inside--;
        while (forks_under_way) nap();
        threads_inside++;
    }
    return thread;
}

void gate_enter_python(PyThreadState *thread) {
    threads_inside--;
    PyEval_RestoreThread(thread);
}

unsigned gate_generation(void) { return generation; }

void gate_wait_until_empty(void) {
    while (threads_inside) nap();
}

/* GNU's OpenMP would wait forever, in the child, for threads that only the parent has. It starts
 * new ones when they are next needed. */
static void end_openmp_threads(void) {
    enum { OMP_PAUSE_SOFT = 1 };
    int (*pause_all)(int);
    /* The search covers this module's dependencies, so it finds the library's own runtime. */
    *(void **)&pause_all = dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
    if (pause_all) pause_all(OMP_PAUSE_SOFT);
}

PLAIN_FUNCTION(before_fork) {
    is_forking = true;
    forks_under_way++;
    gate_wait_until_empty();
    end_openmp_threads();
    Py_RETURN_NONE;
}

PLAIN_FUNCTION(after_fork_in_parent) {
    if (is_forking) forks_under_way--;
    is_forking = false;
    Py_RETURN_NONE;
}

PLAIN_FUNCTION(after_fork_in_child) {
    is_forking = false;
    forks_under_way = 0;
    threads_inside = 0;
    generation++;
    Py_RETURN_NONE;
}

PyMethodDef gate_functions[] = {
    ENTRY(before_fork), ENTRY(after_fork_in_parent), ENTRY(after_fork_in_child), {0}};
