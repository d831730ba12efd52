#include <errno.h>
#include <signal.h>
#include <string.h>

#include "cli/commands/commands.h"
#include "cli/files/ledger.h"
#include "cli/flag.h"
#include "cli/terminal.h"
#include "ferrule_plugin.h"

enum { EXIT_REFUSED = 1, EXIT_BAD_USAGE = 2, ANY_NUMBER = 1 << 30 };

typedef struct Command {
  const char *name, *operands, *help;
  CommandBit bit;
  int most_operands;
  bool (*perform)(const Settings *settings);
} Command;

static const Command commands[] = {
    {"build", "MODEL -o ENGINE", "compile an ONNX model into an engine", for_build, 1, command_build},
    {"run", "MODEL|ENGINE --input [NAME=]FILE...", "run it on arrays or pictures", for_run, 1, command_run},
    {"bench", "MODEL|ENGINE", "time it", for_bench, 1, command_bench},
    {"inspect", "MODEL|ENGINE", "list its tensors, kernels and memory", for_inspect, 1, command_inspect},
    {"verify", "MODEL|ENGINE", "compare the engine with the unoptimised model", for_verify, 1, command_verify},
    {"refit", "ENGINE -o ENGINE", "give an engine new weights, without tuning", for_refit, 1, command_refit},
    {"eval", "ENGINE --samples DIR", "score it on labelled pictures, and against its model", for_eval, 1, command_eval},
    {"test", "DIR...", "run cases in the ONNX backend-test layout", for_test, ANY_NUMBER, command_test},
    {"selftest", "", "check every tactic on this GPU, and time a few layers", for_selftest, 0, command_selftest},
};

static const Command trtexec = {"--onnx=MODEL", "[--fp16 ...]", "build and time, in trtexec's spelling", for_trtexec, 0,
                                command_trtexec};

typedef struct Invocation {
  int count;
  char **arguments;
  bool is_trtexec; // the program was run by that name
  const Command *command;
  Settings settings;
  bool passed;
} Invocation;

static void print_summary(Arena *arena, const Command *command) {
  print_line("  ferrule %-42s %s", arena_printf(arena, "%s %s", command->name, command->operands), command->help);
}

static void print_overview(Arena *arena) {
  print_line("Ferrule compiles ONNX models into engines for NVIDIA GPUs, and runs them.");
  print_line("%s", "");
  for (int i = 0; i < COUNT_OF(commands); i++) print_summary(arena, &commands[i]);
  print_summary(arena, &trtexec);
  print_line("%s", "");
  print_line("ferrule help COMMAND lists a command's flags; ferrule help trtexec lists trtexec's.");
}

static void print_help(Arena *arena, const Command *command) {
  print_line("usage: ferrule %s %s [FLAGS]", command->name, command->operands);
  print_line("  %s", command->help);
  print_flags(arena, command == &trtexec ? trtexec_flags : own_flags, command->bit);
  if (command != &trtexec) return;
  print_line("%s", "");
  print_line("The flags of ferrule build, such as --strict and --samples, work here too.");
}

static const Command *find_command(const char *name) {
  if (!strcmp(name, "trtexec")) return &trtexec;
  const Command *nearest = commands;
  for (const Command *command = commands; command < commands + COUNT_OF(commands); command++) {
    if (!strcmp(name, command->name)) return command;
    if (spelling_distance(name, command->name) < spelling_distance(name, nearest->name)) nearest = command;
  }
  if (spelling_distance(name, nearest->name) > 3) refuse_usage("%s is not a command; ferrule --help lists them", name);
  refuse_usage("unknown command %s; did you mean %s?", name, nearest->name);
}

static bool is_help_flag(const char *word) { return !strcmp(word, "--help") || !strcmp(word, "-h"); }

// Answers a first argument that asks for help or the version.
static bool answer_question(Arena *arena, int count, char **arguments) {
  const char *first = arguments[0];
  if (!strcmp(first, "--version") || !strcmp(first, "version")) {
    print_line("ferrule %s", ferrule_version());
    return true;
  }
  if (strcmp(first, "help") != 0 && !is_help_flag(first)) return false;
  if (count > 1)
    print_help(arena, find_command(arguments[1]));
  else
    print_overview(arena);
  return true;
}

static void check_operands(const Command *command, Texts operands) {
  if (command == &trtexec && operands.count)
    refuse_usage("unexpected \"%s\": a command word comes first, and trtexec's spelling has none", operands.items[0]);
  if (command->most_operands && !operands.count) refuse_usage("usage: ferrule %s %s", command->name, command->operands);
  if (operands.count > command->most_operands)
    refuse_usage("unexpected \"%s\"; usage: ferrule %s %s", operands.items[command->most_operands], command->name,
                 command->operands);
}

static void perform(void *argument) {
  Invocation *invocation = argument;
  Settings *settings = &invocation->settings;
  char **arguments = invocation->arguments;
  arena_keep(settings->arena = arena_open());
  if (invocation->is_trtexec && (!invocation->count || is_help_flag(arguments[0]))) {
    print_help(settings->arena, &trtexec);
    invocation->passed = true;
    return;
  }
  if (invocation->count < 1) refuse_usage("no command; ferrule --help lists them");
  if ((invocation->passed = answer_question(settings->arena, invocation->count, arguments))) return;
  int words = arguments[0][0] != '-';
  const Command *command = invocation->command = words ? find_command(arguments[0]) : &trtexec;
  settings->command = command->bit;
  terminal_set_stamps(command == &trtexec);
  parse_arguments(settings, invocation->count - words + 1, arguments + words - 1);
  if (settings->help) {
    terminal_set_stamps(false);
    print_help(settings->arena, command);
    invocation->passed = true;
    return;
  }
  check_operands(command, settings->operands);
  bool terse = settings->quiet || command->bit == for_test;
  terminal_set_level(settings->verbose ? FERRULE_LOG_VERBOSE : terse ? FERRULE_LOG_WARNING : FERRULE_LOG_INFO);
  ledger_open(settings);
  for (int i = 0; i < settings->plugins.count; i++) check(ferrule_plugin_load(settings->plugins.items[i]));
  bool passed = command->perform(settings);
  if (fflush(stdout) || ferror(stdout)) fail(FERRULE_IO_ERROR, "cannot write the results: %s", strerror(errno));
  invocation->passed = passed;
}

// The last line, by which trtexec's users tell how a run went.
static void print_trtexec_outcome(void *argument) {
  const Invocation *invocation = argument;
  const char *line = "ferrule";
  for (int i = 0; i < invocation->count; i++)
    line = arena_printf(invocation->settings.arena, "%s %s", line, invocation->arguments[i]);
  terminal_set_stamps(false);
  print_line("&&&& %s Ferrule.trtexec [Ferrule v%s] # %s", invocation->passed ? "PASSED" : "FAILED", ferrule_version(),
             line);
}

int main(int count, char **arguments) {
  Invocation invocation = {
      .count = count - 1,
      .arguments = arguments + 1,
      .is_trtexec = !strcmp(program_invocation_short_name, "trtexec"),
      .settings = {.profile_in_use = -1,
                   .top = -1,
                   .iterations = -1,
                   .duration_s = -1,
                   .warm_up_ms = -1,
                   .rtol = -1,
                   .atol = -1,
                   .jobs = 1,
                   .trtexec.streams = 1},
  };
  Error problem = {0};
  if (!attempt(perform, &invocation, &problem)) print_error(problem.message);
  int status = invocation.passed ? 0 : problem.status == BAD_USAGE ? EXIT_BAD_USAGE : EXIT_REFUSED;
  if (invocation.command == &trtexec && !invocation.settings.help)
    attempt(print_trtexec_outcome, &invocation, &problem);
  arena_free(invocation.settings.arena);
  // Ending by the signal itself lets a calling script stop too.
  if (terminal_interruption()) raise(terminal_interruption());
  return status;
}
