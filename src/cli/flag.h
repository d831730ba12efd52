// Flags are rows of two tables: Ferrule's own spelling, and trtexec's.
#pragma once

#include "cli/settings.h"

typedef struct Flag Flag;

// `value` is NULL for a flag that takes none.
typedef void FlagAction(Settings *settings, const Flag *flag, const char *value);

struct Flag {
  const char *name;  // NULL makes the row a heading in the help
  const char *value; // how the help writes the value, or NULL
  int commands;
  const char *help;
  FlagAction *action;
  size_t number;    // for the action: an offset in Settings, or a constant
  const char *text; // for the action: a library option, or a reason
};

typedef struct FlagTable {
  const Flag *rows;
  int count;
} FlagTable;

extern const FlagTable own_flags, trtexec_flags;

FlagAction set_switch, clear_switch, set_text, add_text, set_count, set_index, set_number, set_numbers, set_option,
    add_shapes;

// The last three members of a row.
#define FIELD(action, member) action, offsetof(Settings, member), NULL
#define OPTION(name) set_option, 0, name
#define SHAPES(role) add_shapes, role, NULL

void add_option(Settings *settings, const Flag *flag, const char *name, const char *value);

// Splits at commas outside single quotes.
Texts split_list(Arena *arena, const char *text);

// Trims blanks, and then a pair of single quotes.
const char *unquoted(Arena *arena, const char *text, size_t length);

// The first word is skipped: it names the program or the command.
void parse_arguments(Settings *settings, int count, char **words);
void print_flags(Arena *arena, FlagTable table, CommandBit command);

// The edits that turn one spelling into the other, ignoring case, hyphens and underscores.
int spelling_distance(const char *a, const char *b);
