/* Runs a model as a user of llama.cpp's library does, and writes all logits as f32: those of a
 * prompt, and then of single tokens. llama.cpp's own programs need a tokenizer, which the models of
 * its test-llama-archs lack.
 *
 *     logits MODEL OUTPUT [NAME=VALUE...]
 *
 * device=NAME  rpc=HOST:PORT  split=tensor  layers=N  repack=0  flash=0|1  cache=TYPE
 * host_cache=1  sequences=N, which share one cache as in llama-server. With quantize=q8_0, OUTPUT
 * is that model instead. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Build 9222 has only the batches that newer ones deprecate. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

enum { PROMPT_TOKENS = 19, GENERATED_TOKENS = 3, MOST_DEVICES = 2 };

static char **options;

static const char *option(const char *name) {
    for (char **each = options; *each; each++) {
        if (strncmp(*each, name, strlen(name)) == 0 && (*each)[strlen(name)] == '=')
            return *each + strlen(name) + 1;
    }
    return NULL;
}

static int number(const char *name, int otherwise) {
    return option(name) ? (int)strtol(option(name), NULL, 10) : otherwise;
}

static void require(bool condition, const char *action) {
    if (condition) return;
    fprintf(stderr, "logits: cannot %s\n", action);
    exit(1);
}

static void add_remote_devices(const char *endpoint, ggml_backend_dev_t devices[MOST_DEVICES]) {
    ggml_backend_reg_t (*add_server)(const char *) = ggml_backend_reg_get_proc_address(
        ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server");
    ggml_backend_reg_t server = add_server(endpoint);
    require(server, "reach the server");
    for (size_t i = 0; i < ggml_backend_reg_dev_count(server) && i < MOST_DEVICES; i++)
        devices[i] = ggml_backend_reg_dev_get(server, i);
}

static struct llama_model *load(const char *path) {
    static ggml_backend_dev_t devices[MOST_DEVICES + 1];
    struct llama_model_params params = llama_model_default_params();
    if (option("rpc")) add_remote_devices(option("rpc"), devices);
    if (option("device")) devices[0] = ggml_backend_dev_by_name(option("device"));
    require(!option("device") || devices[0], "find the device");
    if (devices[0]) params.devices = devices;
    if (option("split")) params.split_mode = LLAMA_SPLIT_MODE_TENSOR;
    params.n_gpu_layers = number("layers", params.n_gpu_layers);
    params.use_extra_bufts = number("repack", 1);
    struct llama_model *model = llama_model_load_from_file(path, params);
    require(model, "load the model");
    return model;
}

static struct llama_context *start(struct llama_model *model, int sequences) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = 256;
    params.n_batch = params.n_ubatch = 64;
    params.n_threads = params.n_threads_batch = 1;
    params.n_seq_max = sequences;
    params.kv_unified = sequences > 1;
    params.offload_kqv = !number("host_cache", 0);
    params.flash_attn_type = number("flash", LLAMA_FLASH_ATTN_TYPE_AUTO);
    for (int type = 0; option("cache") && type < GGML_TYPE_COUNT; type++) {
        const char *name = ggml_type_name(type);
        if (name && strcmp(name, option("cache")) == 0) params.type_k = params.type_v = type;
    }
    struct llama_context *context = llama_init_from_model(model, params);
    require(context, "create a context");
    return context;
}

/* Gives each sequence its tokens from `first` up to `end`. */
static void step(struct llama_context *context, int first, int end, FILE *output) {
    const struct llama_model *model = llama_get_model(context);
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    int sequences = (int)llama_n_seq_max(context);
    struct llama_batch batch = llama_batch_init(sequences * (end - first), 0, 1);
    for (int sequence = 0; sequence < sequences; sequence++) {
        for (int position = first; position < end; position++) {
            int i = batch.n_tokens++;
            batch.token[i] = (37 * position + 53 * sequence + 5) % vocabulary;
            batch.pos[i] = position;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = sequence;
            batch.logits[i] = true;
        }
    }
    require(llama_decode(context, batch) == 0, "decode");
    for (int i = 0; i < batch.n_tokens; i++)
        fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, output);
    llama_batch_free(batch);
}

int main(int argc, char **argv) {
    require(argc >= 3, "run without a model and an output");
    options = argv + 3;
    llama_backend_init();
    if (option("quantize")) {
        llama_model_quantize_params params = llama_model_quantize_default_params();
        params.ftype = LLAMA_FTYPE_MOSTLY_Q8_0;
        params.nthread = 1;
        return (int)llama_model_quantize(argv[1], argv[2], &params);
    }
    struct llama_model *model = load(argv[1]);
    struct llama_context *context = start(model, number("sequences", 1));
    FILE *output = fopen(argv[2], "wb");
    require(output, "open the output");
    step(context, 0, PROMPT_TOKENS, output);
    for (int position = PROMPT_TOKENS; position < PROMPT_TOKENS + GENERATED_TOKENS; position++)
        step(context, position, position + 1, output);
    require(fclose(output) == 0, "write the output");
    llama_free(context);
    llama_model_free(model);
    return 0;
}
