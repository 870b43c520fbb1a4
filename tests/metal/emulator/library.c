/* Libraries, function constants and pipelines. */
#include "emulator.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef struct options {
    object head;
    bool is_exact;
    uint64_t version;
} options;

typedef struct constant_values {
    object head;
    unsigned values[MOST_CONSTANTS];
    bool is_set[MOST_CONSTANTS];
} constant_values;

typedef struct library {
    object head;
    const emulated_kernel *kernels;
    const emulated_constant *constants;
} library;

const object_class options_class = {"MTLCompileOptions", sizeof(options), NULL};
const object_class values_class = {"MTLFunctionConstantValues", sizeof(constant_values), NULL};
const object_class pipeline_class = {"MTLComputePipelineState", sizeof(pipeline), NULL};
static const object_class library_class = {"MTLLibrary", sizeof(library), NULL};
static const object_class function_class = {"MTLFunction", sizeof(pipeline), NULL};

static void set_fast_math(options *self, const method *selector, bool is_fast) {
    (void)selector;
    object_expect(self, &options_class);
    self->is_exact = !is_fast;
}

static void set_version(options *self, const method *selector, uint64_t version) {
    (void)selector;
    object_expect(self, &options_class);
    self->version = version;
}

/* Runs compile.py on the very text that the library hands to Metal. Returns the loaded shared
 * object, or else NULL and the compiler's report. */
static void *load(const char *source, char *report, size_t size) {
#define COMPILE "exec python3 -B '" EMULATOR_COMPILER "' \"$1\" \"$2\" "
    char *text = emulator_edit(source);
    REQUIRE(text, "the source has no \"%s\" to replace", emulator_text("REPLACE", ""));
    /* An edited text runs only briefly. */
    const char *command = emulator_text("REPLACE", NULL) ? COMPILE "-O0" : COMPILE "-O2";
    cached_path compiled;
    bool exists = cache_compile(text, command, &compiled, report, size);
    free(text);
    void *loaded = exists ? dlopen(compiled.text, RTLD_NOW) : NULL;
    REQUIRE(loaded || !exists, "%s", dlerror());
    return loaded;
}

static library *new_library(object *self, const method *selector, object *source, options *chosen,
                            object **error) {
    enum { COMPILE_FAILURE = 3, METAL_3_0 = 196608 };
    object_expect(self, &device_class);
    object_expect(chosen, &options_class);
    REQUIRE(chosen->is_exact && chosen->version == METAL_3_0,
            "%s is emulated only for Metal 3.0 without fast math", selector->name);
    char report[4096];
    void *loaded = load(string_text(source), report, sizeof report);
    if (!loaded) {
        *error = error_from(COMPILE_FAILURE, report);
        return NULL;
    }
    library *made = object_new(&library_class);
    made->kernels = dlsym(loaded, "kernels");
    made->constants = dlsym(loaded, "constants");
    return made;
}

static void set_constant(constant_values *self, const method *selector, const void *value,
                         uint64_t type, uint64_t index) {
    enum { TYPE_UINT = 33 };
    object_expect(self, &values_class);
    REQUIRE(type == TYPE_UINT && index < MOST_CONSTANTS, "%s got no uint", selector->name);
    memcpy(&self->values[index], value, sizeof self->values[index]);
    self->is_set[index] = true;
}

static void check_constants(const library *self, const constant_values *given) {
    size_t declared = 0, set = 0;
    for (const emulated_constant *each = self->constants; each->name; each++, declared++)
        REQUIRE(each->index < MOST_CONSTANTS && given->is_set[each->index],
                "function constant %s has no value", each->name);
    for (size_t i = 0; i < MOST_CONSTANTS; i++) set += given->is_set[i];
    REQUIRE(set == declared, "a value was set for a function constant that does not exist");
}

static pipeline *new_function(library *self, const method *selector, object *name,
                              constant_values *given, object **error) {
    enum { FUNCTION_NOT_FOUND = 5 };
    (void)selector;
    check_constants(object_expect(self, &library_class), object_expect(given, &values_class));
    const emulated_kernel *kernel = self->kernels;
    while (kernel->name && strcmp(kernel->name, string_text(name)) != 0) kernel++;
    if (!kernel->name) {
        *error = error_from(FUNCTION_NOT_FOUND, "the library has no such function");
        return NULL;
    }
    pipeline *made = object_new(&function_class);
    made->kernel = kernel;
    made->constants = self->constants;
    memcpy(made->values, given->values, sizeof made->values);
    return made;
}

static pipeline *new_pipeline(object *self, const method *selector, pipeline *function,
                              object **error) {
    (void)selector;
    object_expect(self, &device_class);
    object_expect(function, &function_class);
    if (strcmp(function->kernel->name, emulator_text("REFUSED_KERNEL", "")) == 0) {
        *error = error_from(2, "Compiler encountered an internal error");
        return NULL;
    }
    pipeline *made = object_new(&pipeline_class);
    made->kernel = function->kernel;
    made->constants = function->constants;
    memcpy(made->values, function->values, sizeof made->values);
    made->most_threads = emulator_number("THREADS", GPU_THREADS);
    made->own_local_bytes = emulator_number("STATIC_BYTES", 0);
    return made;
}

static uint64_t most_threads(object *self) {
    return ((pipeline *)object_expect(self, &pipeline_class))->most_threads;
}

static uint64_t simd_lanes(object *self) {
    object_expect(self, &pipeline_class);
    return emulator_number("CLAIMED_LANES", EMULATED_LANES);
}

static uint64_t own_local_bytes(object *self) {
    return ((pipeline *)object_expect(self, &pipeline_class))->own_local_bytes;
}

const method library_methods[] = {
    METHOD(set_constant, "setConstantValue:type:atIndex:"),
    METHOD(set_fast_math, "setFastMathEnabled:"),
    METHOD(set_version, "setLanguageVersion:"),
    METHOD(new_library, "newLibraryWithSource:options:error:"),
    METHOD(new_function, "newFunctionWithName:constantValues:error:"),
    METHOD(new_pipeline, "newComputePipelineStateWithFunction:error:"),
    METHOD(most_threads, "maxTotalThreadsPerThreadgroup"),
    METHOD(simd_lanes, "threadExecutionWidth"),
    METHOD(own_local_bytes, "staticThreadgroupMemoryLength"),
    {0},
};
