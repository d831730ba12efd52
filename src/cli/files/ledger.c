#include "cli/files/ledger.h"

#include <errno.h>
#include <fnmatch.h>
#include <libgen.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/table.h"
#include "cli/terminal.h"

typedef struct Entry {
  const char *path;
  const char *flag; // that writes it; NULL for an input
} Entry;

typedef struct Ledger {
  Table entries;    // by identity
  const char *dump; // the folder of --dump, or NULL
} Ledger;

// What all the names of one file have in common. NULL for a device or a pipe, which holds nothing that could be lost.
static const char *identity_of(Arena *arena, const char *path) {
  struct stat status;
  if (stat(path, &status)) return path_resolve(arena, path);
  return S_ISREG(status.st_mode) ? arena_printf(arena, "%jx %jx", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino)
                                 : NULL;
}

// A dump has a numbered text file for each pass, and a source file for each kernel.
static bool may_be_dumped(Arena *arena, const char *folder, const char *path) {
  const char *real = path_resolve(arena, path), *name = path_name(arena, real);
  return (!fnmatch("[0-9][0-9]-*.txt", name, 0) || !fnmatch("*.cu", name, 0)) &&
         !strcmp(dirname(arena_string(arena, real)), path_resolve(arena, folder));
}

static void enter(const Settings *settings, Entry entry) {
  Ledger *ledger = settings->ledger;
  Arena *scratch = arena_open();
  const char *identity = identity_of(scratch, entry.path);
  const Entry *known = identity ? table_get_string(&ledger->entries, identity) : NULL;
  if (!known && ledger->dump && may_be_dumped(scratch, ledger->dump, entry.path))
    refuse_usage("--dump %s could overwrite %s", ledger->dump, entry.path);
  if (known && known->flag && entry.flag)
    refuse_usage("%s %s and %s %s are one file, so one would overwrite the other", known->flag, known->path, entry.flag,
                 entry.path);
  if (known && (known->flag || entry.flag)) {
    const Entry *output = entry.flag ? &entry : known, *input = entry.flag ? known : &entry;
    refuse_usage("%s %s would overwrite what is being read: %s", output->flag, output->path, input->path);
  }
  // Only these two enter outputs after inputs. The threads of `test` thus change nothing here.
  if (identity && !known && (entry.flag || settings->command & (for_run | for_trtexec))) {
    entry.path = arena_string(settings->arena, entry.path);
    table_put_string(&ledger->entries, identity, arena_copy(settings->arena, &entry, sizeof entry));
  }
  arena_close(scratch);
}

void ledger_write(const Settings *settings, const char *flag, const char *path) {
  enter(settings, (Entry){path, flag});
}

void ledger_read(const Settings *settings, const char *path) {
  if (!path || !file_exists(path)) return;
  if (!is_folder(path)) {
    enter(settings, (Entry){path, NULL});
    return;
  }
  Arena *scratch = arena_open();
  const Texts entries = folder_list(scratch, path);
  vec_each (entry, &entries) enter(settings, (Entry){*entry, NULL});
  arena_close(scratch);
}

void ledger_read_model(const Settings *settings, const ferrule_model *model) {
  for (int i = 0; ferrule_model_file(model, i); i++) ledger_read(settings, ferrule_model_file(model, i));
}

// An argument such as NAME=FILE, where both parts may hold the separator.
static void read_named(const Settings *settings, Texts arguments, char separator) {
  vec_each (argument, &arguments) {
    ledger_read(settings, *argument);
    for (const char *at = *argument; (at = strchr(at, separator));) ledger_read(settings, ++at);
  }
}

static void write_result(const Settings *settings, const char *flag, const char *path) {
  if (!path) return;
  struct stat status;
  const bool is_stream = path_is_stdout(path) || (!stat(path, &status) && !S_ISREG(status.st_mode));
  errno = EISDIR;
  if (is_folder(path)) fail_on_file("write", path);
  if (!is_stream && access(dirname(arena_string(settings->arena, path_resolve(settings->arena, path))), W_OK | X_OK))
    fail_on_file("write", path);
  if (!path_is_stdout(path)) ledger_write(settings, flag, path);
}

// Lines of results would spoil a binary file, so they give way to it.
static void write_binary_result(const Settings *settings, const char *flag, const char *path) {
  write_result(settings, flag, path);
  struct stat status;
  if (!path || !path_is_stdout(path) || (!stat(path, &status) && S_ISCHR(status.st_mode))) return;
  if (settings->json || !terminal_yield_stdout())
    refuse_usage("%s %s is the standard output, where another result goes too", flag, path);
}

void ledger_open(Settings *settings) {
  Ledger *ledger = settings->ledger = arena_new(settings->arena, Ledger, 1);
  ledger->entries.arena = settings->arena;
  const LibraryOption *dump = last_option(settings, "dump"), *exported = last_option(settings, "export_quantised");
  ledger->dump = dump ? dump->value : NULL;
  write_binary_result(settings, settings->command == for_trtexec ? "--saveEngine" : "--output", settings->output);
  if (exported) write_binary_result(settings, exported->flag, exported->value);
  write_result(settings, "--html", settings->html);
  write_result(settings, "--exportOutput", settings->trtexec.export_output);
  write_result(settings, "--exportTimes", settings->trtexec.export_times);
  write_result(settings, "--exportProfile", settings->trtexec.export_profile);
  write_result(settings, "--exportLayerInfo", settings->trtexec.export_layers);
  const LibraryOption *caches[] = {last_option(settings, "timing_cache"), last_option(settings, "calibration_cache")};
  for (int i = 0; i < COUNT_OF(caches); i++)
    if (caches[i]) ledger_write(settings, caches[i]->flag, caches[i]->value);

  ledger_read(settings, settings->labels);
  vec_each (plugin, &settings->plugins) ledger_read(settings, *plugin);
  read_named(settings, settings->weights, '=');
  read_named(settings, settings->trtexec.raw_inputs, ':');
  read_named(settings, settings->trtexec.raw_references, ':');
}
