// The stand-in libnvrtc: compiles a kernel for the host, with the headers of kernel/ in place of those that hold PTX.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include "cubin.h"
#include "cuda/codegen/embedded.h"

enum { SUCCESS = 0, INVALID_INPUT = 3, INVALID_PROGRAM = 4, INVALID_OPTION = 5, COMPILATION = 6 };

typedef struct Program {
  char *text; // with its headers pasted in
  size_t text_size, log_size;
  char *log;
  Cubin *cubin;
} Program;

typedef struct Headers {
  int count;
  const char *const *texts, *const *names;
} Headers;

static const char *find_header(Headers headers, const char *name) {
  for (int i = 0; i < headers.count; ++i)
    if (!strcmp(headers.names[i], name)) return headers.texts[i];
  return NULL;
}

// Pasting the headers makes the cache's key cover those that the kernel uses, and no others.
static void paste(FILE *out, const char *name, const char *text, Headers given, int depth) {
  const u64 guard = XXH3_64bits(name, strlen(name));
  const bool once = strstr(text, "#pragma once");
  if (once) fprintf(out, "#ifndef ONCE_%llx\n#define ONCE_%llx\n", guard, guard);
  fprintf(out, "#line 1 \"%s\"\n", name);
  for (int line = 2; *text; ++line) {
    const size_t length = strcspn(text, "\n");
    char included[128] = "";
    const char *header = NULL;
    if (!strncmp(text, "#include \"", 10) && depth < 16) {
      snprintf(included, sizeof included, "%.*s", (int)strcspn(text + 10, "\"\n"), text + 10);
      header = find_header((Headers){embedded_count, embedded_texts, embedded_names}, included);
      if (!header) header = find_header(given, included);
    }
    if (header) {
      paste(out, included, header, given, depth + 1);
      fprintf(out, "#line %d \"%s\"\n", line, name);
    } else {
      fprintf(out, "%.*s\n", strncmp(text, "#pragma once", 12) ? (int)length : 0, text);
    }
    text += length + (text[length] != 0);
  }
  if (once) fputs("#endif\n", out);
}

// Leaves `extra` zero bytes ahead of the contents, and one after.
static void *read_whole(const char *path, size_t extra, size_t *size) {
  FILE *file = fopen(path, "rbe");
  if (!file) return NULL;
  fseek(file, 0, SEEK_END);
  const size_t length = (size_t)ftell(file);
  fseek(file, 0, SEEK_SET);
  char *bytes = allocate(extra + length + 1);
  *size = fread(bytes + extra, 1, length, file);
  fclose(file);
  return bytes;
}

static const char *compiler_flags(void) {
  return SANITIZED ? "-Og -g1 -fsanitize=address,undefined -fno-sanitize=vptr --param=asan-use-after-return=0"
         : __builtin_cpu_supports("fma") ? "-O1 -fsanitize=alignment,bounds -mfma"
                                         : "-O1 -fsanitize=alignment,bounds";
}

static bool run_compiler(const char *source, const char *object, const char *log, int arch) {
  Dl_info self;
  dladdr(embedded_names, &self);
  const char *slash = strrchr(self.dli_fname, '/');
  char driver[PATH_BYTES], flags[1024], *rest;
  snprintf(driver, sizeof driver, "%.*slibcuda.so.1", slash ? (int)(slash + 1 - self.dli_fname) : 0, self.dli_fname);
  snprintf(flags, sizeof flags,
           "%s -DSTANDIN_ARCH=%d0 -std=c++17 -w -pipe -fPIC -shared -nostdinc -nostdlib -fvisibility=hidden "
           "-fno-exceptions -fno-rtti -fno-threadsafe-statics -fno-strict-aliasing -fno-math-errno -ffp-contract=off "
           "-fno-stack-protector -fno-sanitize-recover=all -fno-gnu-unique -fmax-errors=5 -fno-diagnostics-show-caret "
           "-fno-use-linker-plugin -Wl,-z,noseparate-code,-z,norelro,-z,now",
           compiler_flags(), arch);
  const char *words[64] = {STANDIN_COMPILER, source, driver, "-o", object};
  int count = 5;
  for (char *word = strtok_r(flags, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) words[count++] = word;

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC, 0600);
  char *const environment[] = {"PATH=/usr/local/bin:/usr/bin:/bin", NULL};
  pid_t child;
  int status = 1;
  if (!posix_spawn(&child, words[0], &actions, NULL, (char *const *)words, environment)) waitpid(child, &status, 0);
  posix_spawn_file_actions_destroy(&actions);
  return status == 0;
}

static void compile_into_cache(Program *program, u64 key, int arch, const char *cached) {
  char source[PATH_BYTES], object[PATH_BYTES], log[PATH_BYTES];
  cache_private_path(source, key, ".cc");
  cache_private_path(object, key, ".so");
  cache_private_path(log, key, ".log");
  if (write_whole(source, program->text, program->text_size) && run_compiler(source, object, log, arch))
    rename(object, cached);
  else
    program->log = read_whole(log, 0, &program->log_size);
  unlink(source);
  unlink(log);
}

static void describe(Program *program) {
  const u8 *object = (const u8 *)(program->cubin + 1);
  const Elf64_Shdr facts = elf_section(object, ".standin");
  StandinKernel kernel = {.threads = 1024};
  if (facts.sh_size) memcpy(&kernel, object + facts.sh_offset, sizeof kernel);
  program->log = allocate(256);
  program->log_size = (size_t)snprintf(program->log, 256,
                                       "ptxas         .     0 bytes stack frame, 0 bytes spill stores, 0 bytes spill "
                                       "loads\nptxas info    : Used %d registers, used 1 barriers, %lu bytes smem\n",
                                       kernel_registers(&kernel), SANITIZED ? 0 : elf_section(object, ".bss").sh_size);
}

static u64 toolchain_key(void) {
  const char *flags = compiler_flags();
  return XXH3_64bits_withSeed(flags, strlen(flags), XXH3_64bits(__VERSION__, sizeof __VERSION__));
}

// The minor version follows the headers, so that the product's caches hold nothing stale and nothing real.
EXPORT int nvrtcVersion(int *major, int *minor) {
  u64 hash = toolchain_key();
  for (int i = 0; i < embedded_count; ++i)
    hash = XXH3_64bits_withSeed(embedded_texts[i], strlen(embedded_texts[i]), hash);
  *major = 13;
  *minor = 1000 + (int)(hash % 1000000);
  return SUCCESS;
}

EXPORT const char *nvrtcGetErrorString(int result) {
  switch (result) {
  case SUCCESS: return "NVRTC_SUCCESS";
  case INVALID_INPUT: return "NVRTC_ERROR_INVALID_INPUT";
  case INVALID_PROGRAM: return "NVRTC_ERROR_INVALID_PROGRAM";
  case INVALID_OPTION: return "NVRTC_ERROR_INVALID_OPTION";
  case COMPILATION: return "NVRTC_ERROR_COMPILATION";
  default: return "NVRTC_ERROR unknown";
  }
}

EXPORT int nvrtcCreateProgram(Program **result, const char *source, const char *name, int count,
                              const char *const *texts, const char *const *names) {
  if (!result || !source || count < 0) return INVALID_INPUT;
  Program *program = *result = allocate(sizeof *program);
  FILE *out = open_memstream(&program->text, &program->text_size);
  if (!out) abort();
  const Headers given = {count, texts, names};
  paste(out, "prelude", "#include \"language.cuh\"", given, 0);
  paste(out, name ? name : "default_program", source, given, 0);
  fclose(out);
  return SUCCESS;
}

EXPORT int nvrtcCompileProgram(Program *program, int count, const char *const *options) {
  if (!program || program->log || program->cubin) return INVALID_PROGRAM;
  int arch = 0;
  for (int i = 0; i < count; ++i)
    if (strstr(options[i], "=sm_")) arch = (int)strtol(strstr(options[i], "=sm_") + 4, NULL, 10);
  if (arch < 75) return INVALID_OPTION;

  const u64 key = XXH3_64bits_withSeed(program->text, program->text_size, toolchain_key() + (u64)arch);
  char cached[PATH_BYTES];
  cache_path(cached, key, ".so");
  if (access(cached, R_OK)) compile_into_cache(program, key, arch, cached);
  size_t size;
  if (program->log || !(program->cubin = read_whole(cached, sizeof(Cubin), &size))) return COMPILATION;
  *program->cubin = (Cubin){CUBIN_MAGIC, key, size, arch, SANITIZED};
  describe(program);
  return SUCCESS;
}

EXPORT int nvrtcGetProgramLogSize(const Program *program, size_t *size) {
  if (!program) return INVALID_PROGRAM;
  *size = program->log_size + 1;
  return SUCCESS;
}

EXPORT int nvrtcGetProgramLog(const Program *program, char *log) {
  if (!program) return INVALID_PROGRAM;
  memcpy(log, program->log ? program->log : "", program->log_size + 1);
  return SUCCESS;
}

EXPORT int nvrtcGetCUBINSize(const Program *program, size_t *size) {
  if (!program || !program->cubin) return INVALID_PROGRAM;
  *size = sizeof(Cubin) + program->cubin->size;
  return SUCCESS;
}

EXPORT int nvrtcGetCUBIN(const Program *program, char *cubin) {
  if (!program || !program->cubin) return INVALID_PROGRAM;
  memcpy(cubin, program->cubin, sizeof(Cubin) + program->cubin->size);
  return SUCCESS;
}

EXPORT int nvrtcDestroyProgram(Program **program) {
  if (!program || !*program) return INVALID_PROGRAM;
  free((*program)->text);
  free((*program)->log);
  free((*program)->cubin);
  free(*program);
  *program = NULL;
  return SUCCESS;
}
