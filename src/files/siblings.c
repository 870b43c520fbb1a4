#include "files/siblings.h"

#include "core/numbers.h"
#include "files/paths.h"
#include "files/shown.h"
#include "formats/format.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Names ---------------------------------------------------------------------------------- */

/* A tensor's name is its layer's, a dot, and a leaf. In these tables of leaves, a * at either end
 * stands for any text. docs/files.md lists them. */

/* These leaves have dots of their own. */
static const char *const DOTTED_LEAVES[] = {
    "weight.*", "weight_quantizer.*", "weight_fake_quant.*", "input_quantizer.*", "lora_A.*",
};

/* clang-format off */
static const char *const HARMLESS_LEAVES[] = {
    /* A bias is added after the product, or it steers a router's choice. */
    "bias", "*_bias", "bias_*",
    /* An engine that rounds x or its attention cache uses these steps. They are no factors. */
    "*input_scale", "*input_global_scale", "*activation_scale", "input_quantizer._amax",
    "input_scale_ub", "input_zero_point",
    "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale",
    /* Gemma 4's encoders clamp x before the product, and y after it. */
    "input_min", "input_max", "output_min", "output_max",
    /* These are separate tables, or the bookkeeping of a framework. */
    "tid2eid", "eoi_embedding", "_extra_state", "_float_tensor",
};
/* clang-format on */

/* A leaf that holds one of these is about quantization, whatever its layer is. */
static const char *const QUANTIZATION_WORDS[] = {"scale", "scaling", "zero",   "absmax",
                                                 "amax",  "quant",   "biases", "codebook"};

/* Leaves that give a method away if no config.json names it. The first match in a layer counts. */
static const struct {
    const char *leaf, *method;
    bool holds_codes; /* so a tensor of floats with this name is something else */
} MARKERS[] = {
    {"weight.quant_state.bitsandbytes__nf4", "bitsandbytes (nf4)", false},
    {"weight.quant_state.bitsandbytes__fp4", "bitsandbytes (fp4)", false},
    {"weight.absmax", "bitsandbytes", false},
    {"SCB", "bitsandbytes (LLM.int8)", false},
    {"W_q", "HQQ", true},
    {"codes", "AQLM", true},
    {"q_invperm", "EXL2", true},
    {"trellis", "EXL3", true},
    {"weight._data", "Quanto", true},
    {"_weight_qdata", "torchao", true},
};

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool matches(const char *pattern, const char *leaf) {
    size_t last = strlen(pattern) - 1;
    if (pattern[0] == '*') return pm_has_suffix(leaf, pattern + 1);
    return pattern[last] == '*' ? strncmp(leaf, pattern, last) == 0 : strcmp(leaf, pattern) == 0;
}

static bool matches_any(const char *const *patterns, size_t count, const char *leaf) {
    for (size_t i = 0; i < count; i++)
        if (matches(patterns[i], leaf)) return true;
    return false;
}

static const char *leaf_of(const char *name) {
    while (strchr(name, '.') && !matches_any(DOTTED_LEAVES, PM_COUNT(DOTTED_LEAVES), name))
        name = strchr(name, '.') + 1;
    return name;
}

static bool extends_weight(const char *leaf) {
    return starts_with(leaf, "weight.") || starts_with(leaf, "weight_");
}

static bool is_harmless_leaf(const char *leaf) {
    /* llama.cpp stores the second half of a convolution in time under this name. */
    if (extends_weight(leaf)) return strcmp(leaf, "weight.1") == 0;
    return matches_any(HARMLESS_LEAVES, PM_COUNT(HARMLESS_LEAVES), leaf);
}

/* The earliest one, or NULL. */
static const char *find_quantization_word(const char *leaf) {
    const char *first = NULL;
    for (size_t i = 0; i < PM_COUNT(QUANTIZATION_WORDS); i++) {
        const char *found = strstr(leaf, QUANTIZATION_WORDS[i]);
        if (found && (!first || found < first)) first = found;
    }
    return first;
}

pm_tensor *pm_sibling(const pm_file *file, const pm_tensor *weight, const char *leaf) {
    if (strcmp(weight->name, "weight") != 0 && !pm_has_suffix(weight->name, ".weight")) return NULL;
    return pm_model_lookup_joined(file, weight->name, strlen(weight->name) - strlen("weight"),
                                  leaf);
}

/* ---- Side scales ---------------------------------------------------------------------------- */

static bool find_float_type(const pm_tensor *tensor, pm_dtype *type) {
    static const char *const names[] = {[PM_F32] = "f32", [PM_F16] = "f16", [PM_BF16] = "bf16"};
    for (size_t i = 0; i < PM_COUNT(names); i++) {
        *type = (pm_dtype)i;
        if (strcmp(tensor->format, names[i]) == 0) return true;
    }
    return false;
}

pm_status pm_fold_side_scale(pm_file *file, pm_tensor *weight, pm_tensor *side,
                             pm_side_scale_fn meaning, pm_error *error) {
    side->folded = true;
    weight->side_scale_bytes += side->data.size;
    uint64_t count = pm_tensor_desc(weight).count;
    if (weight->problem || !weight->data.size) return PM_OK;
    pm_shown name = pm_show(side->name);
    pm_dtype type;
    if (!find_float_type(side, &type))
        return pm_tensor_refuse(weight, error, "its side scale '%s' is %s, not f32, f16 or bf16",
                                name.text, side->format);
    size_t given = side->data.size / pm_dtype_size(type);
    if (given != 1 && given != count)
        return pm_tensor_refuse(weight, error,
                                "its side scale '%s' has %zu numbers, where packmul knows only one "
                                "for the whole tensor or one for each matrix, of which it has "
                                "%" PRIu64,
                                name.text, given, count);
    if (count > PM_MOST_SIDE_SCALES - file->side_scale_count)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "'%s' takes the model past the limit of %d matrices with side scales",
                       name.text, PM_MOST_SIDE_SCALES);
    file->side_scale_count += count;
    weight->matrix_scales = malloc(count * sizeof(float));
    if (!weight->matrix_scales) return PM_FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        float value = pm_load_float(type, side->data.start, given == 1 ? 0 : i);
        weight->matrix_scales[i] = meaning ? meaning(value) : value;
        if (!isfinite(value) || !isfinite(weight->matrix_scales[i]))
            return pm_tensor_refuse(weight, error, "its side scale '%s' holds %g", name.text,
                                    value);
    }
    return PM_OK;
}

/* ---- The other tensors of a layer ----------------------------------------------------------- */

typedef struct member {
    pm_tensor *tensor;
    const char *leaf;
} member;

typedef struct layer {
    const member *members, *end;
    pm_tensor *weight; /* see find_weight() */
    /* Names without a dot may be those of a lone layer, or may have nothing to do with each other.
     */
    bool is_named;
} layer;

static size_t prefix_length(const member *of) { return (size_t)(of->leaf - of->tensor->name); }

static int compare_layers(const member *a, const member *b) {
    size_t length = prefix_length(a);
    if (length != prefix_length(b)) return length < prefix_length(b) ? -1 : 1;
    return memcmp(a->tensor->name, b->tensor->name, length);
}

static int compare_members(const void *a, const void *b) {
    int order = compare_layers(a, b);
    return order ? order : strcmp(((const member *)a)->leaf, ((const member *)b)->leaf);
}

static bool is_harmless(const member *sibling) {
    /* Granite Switch picks one of a stack of adapters for each token, or none. A single adapter, on
     * the other hand, is always a part of its weight. */
    if (strcmp(sibling->leaf, "lora_a") == 0 || strcmp(sibling->leaf, "lora_b") == 0)
        return sibling->tensor->rank == 3;
    return sibling->tensor->harmless || is_harmless_leaf(sibling->leaf);
}

/* Indices and masks have types of their own. */
static bool may_hold_codes(const pm_tensor *tensor) {
    static const char *const others[] = {"f64", "i64", "bool"};
    pm_format format;
    return tensor->rank > 0 && !matches_any(others, PM_COUNT(others), tensor->format) &&
           pm_format_parse(tensor->format, &format, NULL) != PM_OK;
}

/* The member that is named so, or else a matrix of codes under any name, or else NULL. */
static pm_tensor *find_weight(const layer *group) {
    pm_tensor *codes = NULL;
    for (const member *each = group->members; each < group->end; each++) {
        if (strcmp(each->leaf, "weight") == 0) return each->tensor;
        if (!codes && group->is_named && each->tensor->rank > 1 && !is_harmless(each) &&
            may_hold_codes(each->tensor))
            codes = each->tensor;
    }
    return codes;
}

/* The method of quantization that the layer shows signs of, or NULL. */
static const char *find_method(const pm_file *file, const layer *group, const member **sign) {
    if (group->weight && group->weight->is_checkpoint) return NULL;
    for (size_t i = 0; i < PM_COUNT(MARKERS); i++) {
        for (*sign = group->members; *sign < group->end; ++*sign) {
            if (matches(MARKERS[i].leaf, (*sign)->leaf) &&
                (!MARKERS[i].holds_codes || may_hold_codes((*sign)->tensor)))
                return file->method[0] ? file->method : MARKERS[i].method;
        }
    }
    /* The config alone proves nothing: most methods leave some layers in floats, and a model that
     * was turned back into floats often keeps its old config. */
    bool has_matrix = group->weight && group->weight->rank > 1;
    for (*sign = group->members; *sign < group->end && file->method[0]; ++*sign) {
        /* A weight of u32 is one of MLX's, whose reader has given a better reason. */
        bool is_mlx =
            strcmp((*sign)->leaf, "weight") == 0 && strcmp((*sign)->tensor->format, "u32") == 0;
        if (is_mlx || is_harmless(*sign)) continue;
        if (may_hold_codes((*sign)->tensor) ||
            (has_matrix && find_quantization_word((*sign)->leaf)))
            return file->method;
    }
    return NULL;
}

static pm_status refuse_layer(const layer *group, const char *method, const member *sign,
                              pm_error *error) {
    for (const member *each = group->members; each < group->end; each++) {
        bool is_part = group->is_named || each == sign || each->tensor == group->weight ||
                       extends_weight(each->leaf) || find_quantization_word(each->leaf);
        if (!is_part || is_harmless(each) || each->tensor->is_checkpoint) continue;
        /* The method says more than that integers are no weights. */
        pm_tensor_forgive(each->tensor);
        PM_TRY(pm_tensor_refuse(
            each->tensor, error,
            "its layer is quantized with %s, in a way that packmul does not read: see '%s' (%s)",
            method, pm_show(sign->tensor->name).text, sign->tensor->format));
    }
    return PM_OK;
}

static pm_status refuse_owner(pm_tensor *owner, const member *sibling, pm_error *error) {
    pm_tensor *tensor = sibling->tensor;
    const char *verdict = tensor->elsewhere ? "is in another shard: open the model's folder"
                                            : "packmul does not know what it does to the values";
    PM_TRY(pm_tensor_refuse(owner, error, "'%s' belongs to it, and %s", pm_show(tensor->name).text,
                            verdict));
    if (!find_quantization_word(sibling->leaf)) return PM_OK;
    return pm_tensor_refuse(tensor, error, "it is a part of '%s'", pm_show(owner->name).text);
}

static bool belongs_to_weight(const layer *group, const member *sibling) {
    if (!group->weight || sibling->tensor == group->weight) return false;
    if (extends_weight(sibling->leaf)) return true;
    /* The weight of a norm is a vector, and has all kinds of neighbours. */
    return group->weight->rank > 1 && (group->is_named || find_quantization_word(sibling->leaf));
}

/* Not every matrix is named "weight". Fused experts are NAME, beside NAME.scales, NAME_scale or
 * NAME_weight_scale. */
static pm_tensor *find_other_owner(const pm_file *file, const member *sibling) {
    enum { MOST_WORDS_BETWEEN = 2 };
    const char *name = sibling->tensor->name, *end = find_quantization_word(sibling->leaf);
    for (int cuts = 0; end && end > name && end >= sibling->leaf && cuts <= MOST_WORDS_BETWEEN;) {
        if (*--end != '_' && *end != '.') continue;
        pm_tensor *owner = pm_model_lookup_joined(file, name, (size_t)(end - name), "");
        if (owner && owner->rank > 1) return owner;
        /* A checkpoint's fused experts have been renamed. */
        owner = pm_model_lookup_joined(file, name, (size_t)(end - name), ".weight");
        if (owner && owner->is_checkpoint) return owner;
        cuts++;
    }
    return NULL;
}

static pm_status check_layer(const pm_file *file, const layer *group, pm_error *error) {
    const member *sign;
    const char *method = find_method(file, group, &sign);
    if (method) PM_TRY(refuse_layer(group, method, sign, error));
    for (const member *each = group->members; each < group->end; each++) {
        if (is_harmless(each)) continue;
        if (belongs_to_weight(group, each)) PM_TRY(refuse_owner(group->weight, each, error));
        pm_tensor *owner = find_other_owner(file, each);
        if (owner) PM_TRY(refuse_owner(owner, each, error));
    }
    return PM_OK;
}

pm_status pm_check_siblings(pm_file *file, pm_error *error) {
    member *members = calloc(file->tensor_count + 1, sizeof *members);
    if (!members) return PM_FAIL_MEMORY(error);
    for (size_t i = 0; i < file->tensor_count; i++)
        members[i] = (member){&file->tensors[i], leaf_of(file->tensors[i].name)};
    qsort(members, file->tensor_count, sizeof *members, compare_members);

    pm_status status = PM_OK;
    for (size_t first = 0, end; first < file->tensor_count && status == PM_OK; first = end) {
        end = first + 1;
        while (end < file->tensor_count && compare_layers(&members[first], &members[end]) == 0)
            end++;
        layer group = {members + first, members + end,
                       .is_named = prefix_length(&members[first]) > 0};
        group.weight = find_weight(&group);
        status = check_layer(file, &group, error);
    }
    free(members);
    return status;
}

/* ---- Metadata ------------------------------------------------------------------------------- */

static pm_status refuse_for_key(pm_tensor *tensor, pm_bytes key, pm_error *error) {
    if (!tensor) return PM_OK;
    return pm_tensor_refuse(tensor, error,
                            "the metadata key '%s' names it, and packmul does not know what that "
                            "does to the values",
                            pm_show_bytes(key.start, key.size).text);
}

/* The tensor that a key means by the text from `start` to `end`. A plain word such as "output" may
 * be in a key by chance, so it counts only if `is_telling`. */
static pm_tensor *find_mentioned(const pm_file *file, const char *start, const char *end,
                                 bool is_telling) {
    size_t length = (size_t)(end - start);
    pm_tensor *tensor = pm_model_lookup_joined(file, start, length, "");
    if (tensor) return is_telling || memchr(start, '.', length) ? tensor : NULL;
    tensor = pm_model_lookup_joined(file, start, length, ".weight");
    return tensor && (is_telling || strpbrk(tensor->name, "0123456789")) ? tensor : NULL;
}

pm_status pm_check_key(const pm_file *file, pm_bytes key, pm_error *error) {
    /* The words of the key before a name, and after it. */
    enum { MOST_BEFORE = 4, MOST_AFTER = 2 };
    char text[2 * PM_LONGEST_TENSOR_NAME];
    snprintf(text, sizeof text, "%.*s", (int)pm_min(key.size, sizeof text), key.start);
    if (is_harmless_leaf(leaf_of(text))) return PM_OK;
    const char *start = text;
    for (int before = 0; start && before <= MOST_BEFORE; before++) {
        const char *end = start + strlen(start);
        for (int after = 0; end > start && after <= MOST_AFTER; after++) {
            bool is_telling = before == 0 && find_quantization_word(end);
            pm_tensor *tensor = find_mentioned(file, start, end, is_telling);
            if (tensor) return refuse_for_key(tensor, key, error);
            while (--end > start && *end != '.') continue;
        }
        start = strchr(start, '.');
        if (start) start++;
    }
    return PM_OK;
}

pm_status pm_check_listed_name(const pm_file *file, pm_bytes key, pm_bytes value, pm_error *error) {
    return refuse_for_key(pm_model_lookup_joined(file, value.start, value.size, ""), key, error);
}
