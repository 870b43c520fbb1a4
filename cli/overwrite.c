#include "overwrite.h"

#include "output.h"
#include "problem/lists.h"
#include "report.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char MODEL_NAMES[] = "*.gguf,*.safetensors,*.safetensors.index.json,*.onnx,*.pte,*.pt,"
                                  "*.pth,*.ckpt,*pytorch_model*.bin";
/* Such files need the others of their folder: a configuration, a tokenizer and so on. */
static const char FOLDER_MODEL_NAMES[] =
    "*.safetensors,*.safetensors.index.json,pytorch_model*.bin";

/* Ollama and Hugging Face's cache keep models under their hashes, so a name does not tell. */
static const struct {
    size_t offset, length;
    const char *bytes;
} MODEL_MARKS[] = {
    {0, 4, "GGUF"},       /* GGUF */
    {4, 5, "\0\0\0\0{"},  /* safetensors: the upper half of the header's length, then the header */
    {0, 4, "PK\x03\x04"}, /* a PyTorch checkpoint */
    {4, 4, "ET12"},       /* an ExecuTorch program */
};

typedef struct existing_file {
    const char *path;
    char resolved[PATH_MAX];
    struct stat status;
    char start[32]; /* zeros where it cannot be read */
} existing_file;

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool find_status(const char *path, int dash_means, struct stat *status) {
    return (strcmp(path, "-") == 0 ? fstat(dash_means, status) : stat(path, status)) == 0;
}

/* False unless it is a regular file. Pipes and terminals hold nothing that could be lost. */
static bool find_existing(const char *path, existing_file *file) {
    *file = (existing_file){.path = strcmp(path, "-") == 0 ? "/dev/stdout" : path};
    if (!find_status(path, STDOUT_FILENO, &file->status) || !S_ISREG(file->status.st_mode))
        return false;
    if (!realpath(file->path, file->resolved)) file->resolved[0] = '\0';
    int descriptor = open(file->path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return true;
    if (pread(descriptor, file->start, sizeof file->start, 0) < 0) file->start[0] = '\0';
    close(descriptor);
    return true;
}

static bool is_model(const existing_file *file) {
    for (size_t i = 0; i < COUNT_OF(MODEL_MARKS); i++)
        if (memcmp(file->start + MODEL_MARKS[i].offset, MODEL_MARKS[i].bytes,
                   MODEL_MARKS[i].length) == 0)
            return true;
    return list_matches(MODEL_NAMES, file->path) || list_matches(MODEL_NAMES, file->resolved);
}

static const char *name_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

typedef struct folder_path {
    char text[PATH_MAX];
} folder_path;

static folder_path folder_of(const char *path) {
    folder_path folder;
    snprintf(folder.text, sizeof folder.text, "%.*s.", (int)(name_of(path) - path), path);
    return folder;
}

/* Whether the folder holds the file, or a link to it, and also a name that matches `company`. */
static bool folder_holds(const char *path, const existing_file *file, const char *company) {
    DIR *folder = opendir(path);
    if (!folder) return false;
    bool has_file = false, has_company = false;
    for (const struct dirent *entry; !(has_file && has_company) && (entry = readdir(folder));) {
        struct stat member;
        has_company = has_company || list_matches(company, entry->d_name);
        has_file = has_file || (fstatat(dirfd(folder), entry->d_name, &member, 0) == 0 &&
                                same_file(&member, &file->status));
    }
    closedir(folder);
    return has_file && has_company;
}

static bool is_in_model_folder_of(const char *path, const existing_file *file) {
    return folder_holds(folder_of(path).text, file, FOLDER_MODEL_NAMES);
}

static int check_existing(const option_spec *output, const option_spec *options, size_t count) {
    existing_file file;
    const char *path = *output->text;
    if (!find_existing(path, &file)) return STATUS_OK;
    if (is_model(&file))
        return FAIL("%s would replace the model file '%s'", output->name, file.path);
    /* A command may be run twice with its output in a model's folder. */
    bool is_expendable = file.status.st_size == 0 || strcmp(path, "-") == 0 ||
                         strncmp(file.start, output->writes, strlen(output->writes)) == 0;
    bool is_member = !is_expendable && (is_in_model_folder_of(path, &file) ||
                                        is_in_model_folder_of(file.resolved, &file));
    for (const option_spec *input = options; input < options + count; input++) {
        struct stat source;
        if (!input->reads || !*input->text || !find_status(*input->text, STDIN_FILENO, &source))
            continue;
        if (same_file(&source, &file.status))
            return FAIL("%s would replace '%s', which is read as %s", output->name, file.path,
                        input->name);
        if (is_expendable) continue;
        if (S_ISDIR(source.st_mode) && folder_holds(*input->text, &file, "*"))
            return FAIL("%s would replace '%s', a file of the folder that is read as %s",
                        output->name, file.path, input->name);
        is_member = is_member || is_in_model_folder_of(*input->text, &file);
    }
    if (!is_member) return STATUS_OK;
    return FAIL("%s would replace '%s', a file of a model's folder", output->name, file.path);
}

/* Neither need exist yet, and either may be a link to where the other will be. */
static bool is_same_output(const char *first, const char *second) {
    char a[PATH_MAX], b[PATH_MAX];
    struct stat a_status, b_status;
    if (stat(first, &a_status) == 0 && !S_ISREG(a_status.st_mode)) return false;
    return output_follow_links(first, a) == 0 && output_follow_links(second, b) == 0 &&
           strcmp(name_of(a), name_of(b)) == 0 && stat(folder_of(a).text, &a_status) == 0 &&
           stat(folder_of(b).text, &b_status) == 0 && same_file(&a_status, &b_status);
}

int overwrite_check(const option_spec *options, size_t count) {
    for (const option_spec *output = options; output < options + count; output++) {
        if (!output->writes || !*output->text) continue;
        TRY(check_existing(output, options, count));
        for (const option_spec *other = options; other < output; other++)
            if (other->writes && *other->text && is_same_output(*other->text, *output->text))
                return FAIL("%s would replace '%s', which %s writes", output->name, *output->text,
                            other->name);
    }
    return STATUS_OK;
}
