#include "cli/flag.h"

#include <ctype.h>
#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/shapes.h"
#include "cli/terminal.h"

#define member(Type) (*(Type *)((char *)settings + flag->number))

static bool parse_switch(const Flag *flag, const char *value) {
  if (!value || !strcmp(value, "true") || !strcmp(value, "1")) return true;
  if (!strcmp(value, "false") || !strcmp(value, "0")) return false;
  refuse_usage("%s takes no value, or true or false, not \"%s\"", flag->name, value);
}

static int parse_integer(const Flag *flag, const char *value, int least) {
  char *end;
  long number = strtol(value, &end, 10);
  if (end == value || *end || number < least || number > INT_MAX)
    refuse_usage("%s takes a whole number of at least %d, not \"%s\"", flag->name, least, value);
  return (int)number;
}

static double parse_number(const Flag *flag, const char *value) {
  char *end;
  double number = strtod(value, &end);
  if (end == value || *end || !isfinite(number)) refuse_usage("%s: \"%s\" is not a number", flag->name, value);
  return number;
}

void set_switch(Settings *settings, const Flag *flag, const char *value) { member(bool) = parse_switch(flag, value); }
void clear_switch(Settings *settings, const Flag *flag, const char *value) {
  member(bool) = !parse_switch(flag, value);
}
void set_text(Settings *settings, const Flag *flag, const char *value) { member(const char *) = value; }
void add_text(Settings *settings, const Flag *flag, const char *value) {
  vec_push(settings->arena, &member(Texts), value);
}
void set_count(Settings *settings, const Flag *flag, const char *value) { member(int) = parse_integer(flag, value, 1); }
void set_index(Settings *settings, const Flag *flag, const char *value) { member(int) = parse_integer(flag, value, 0); }

void set_number(Settings *settings, const Flag *flag, const char *value) {
  member(double) = parse_number(flag, value);
  if (member(double) < 0) refuse_usage("%s cannot be negative", flag->name);
}

void set_numbers(Settings *settings, const Flag *flag, const char *value) {
  Texts parts = split_list(settings->arena, value);
  Numbers numbers = {0};
  for (int i = 0; i < parts.count; i++) vec_push(settings->arena, &numbers, parse_number(flag, parts.items[i]));
  member(Numbers) = numbers;
}

void add_option(Settings *settings, const Flag *flag, const char *name, const char *value) {
  vec_push(settings->arena, &settings->options, (LibraryOption){flag->name, name, value});
}

void set_option(Settings *settings, const Flag *flag, const char *value) {
  if (!flag->value) value = parse_switch(flag, value) ? "true" : "false";
  add_option(settings, flag, flag->text, value);
}

void add_shapes(Settings *settings, const Flag *flag, const char *value) {
  ShapeRole role = (ShapeRole)flag->number;
  ShapeFlag common = {.flag = flag->name, .role = role, .profile = role == shape_in_use ? 0 : settings->shape_profile};
  shapes_parse(settings->arena, value, common, &settings->shapes);
}

static const char *trimmed(Arena *arena, const char *text, size_t length) {
  for (; length && isspace((unsigned char)*text); length--) text++;
  while (length && isspace((unsigned char)text[length - 1])) length--;
  return arena_printf(arena, "%.*s", (int)length, text);
}

const char *unquoted(Arena *arena, const char *text, size_t length) {
  text = trimmed(arena, text, length);
  length = strlen(text);
  bool quoted = length >= 2 && text[0] == '\'' && text[length - 1] == '\'';
  return quoted ? arena_printf(arena, "%.*s", (int)length - 2, text + 1) : text;
}

Texts split_list(Arena *arena, const char *text) {
  Texts parts = {0};
  bool in_quotes = false;
  for (const char *at = text;; at++) {
    in_quotes ^= *at == '\'';
    if (*at && (*at != ',' || in_quotes)) continue;
    const char *part = trimmed(arena, text, (size_t)(at - text));
    if (*part) vec_push(arena, &parts, part);
    if (!*at) return parts;
    text = at + 1;
  }
}

enum { LONGEST_SPELLING = 48 };

static int fold_spelling(const char *text, char *folded) {
  int length = 0;
  for (; *text && length < LONGEST_SPELLING; text++)
    if (*text != '-' && *text != '_') folded[length++] = (char)tolower((unsigned char)*text);
  return length;
}

int spelling_distance(const char *a, const char *b) {
  char from[LONGEST_SPELLING], to[LONGEST_SPELLING];
  int rows = fold_spelling(a, from), columns = fold_spelling(b, to), edits[LONGEST_SPELLING + 1] = {0};
  for (int j = 0; j <= columns; j++) edits[j] = j;
  for (int i = 1; i <= rows; i++) {
    int diagonal = edits[0]++;
    for (int j = 1; j <= columns; j++) {
      int replace = diagonal + (from[i - 1] != to[j - 1]);
      int shift = 1 + (edits[j] < edits[j - 1] ? edits[j] : edits[j - 1]);
      diagonal = edits[j];
      edits[j] = replace < shift ? replace : shift;
    }
  }
  return edits[columns];
}

static const Flag *find_in(FlagTable table, const char *name, int commands) {
  for (const Flag *flag = table.rows; flag < table.rows + table.count; flag++)
    if (flag->name && flag->commands & commands && !strcmp(flag->name, name)) return flag;
  return NULL;
}

static const char *nearest_flag(const char *name, CommandBit command) {
  const FlagTable tables[] = {trtexec_flags, own_flags};
  const char *nearest = "--help";
  int least = INT_MAX;
  for (int t = 0; t < COUNT_OF(tables); t++)
    for (const Flag *flag = tables[t].rows; flag < tables[t].rows + tables[t].count; flag++) {
      if (!flag->name || !(flag->commands & command)) continue;
      bool abbreviates = strlen(name) > 4 && !strncmp(flag->name, name, strlen(name));
      int distance = abbreviates ? 1 : spelling_distance(name, flag->name);
      if (distance >= least) continue;
      least = distance;
      nearest = flag->name;
    }
  return nearest;
}

static _Noreturn void refuse_flag(const char *name, CommandBit command) {
  if (find_in(own_flags, name, for_all))
    refuse_usage("%s belongs to another command; the nearest flag here is %s", name, nearest_flag(name, command));
  const Flag *borrowed = find_in(trtexec_flags, name, for_all);
  if (borrowed)
    refuse_usage("%s is trtexec's spelling, which takes no command word; here, did you mean %s?", name,
                 borrowed->text && borrowed->text[0] == '-' ? borrowed->text : nearest_flag(name, command));
  refuse_usage("unknown flag %s; did you mean %s?", name, nearest_flag(name, command));
}

// Where both tables have a name, trtexec's row counts.
static const Flag *find_flag(const char *name, CommandBit command) {
  const Flag *flag = find_in(trtexec_flags, name, command);
  if (!flag) flag = find_in(own_flags, name, command);
  if (!flag) refuse_flag(name, command);
  return flag;
}

static const char *name_of_letter(int letter, CommandBit command) {
  static const char *const names[] = {"--output", "--input", "--jobs", "--verbose", "--quiet", "--help"};
  for (int i = 0; i < COUNT_OF(names); i++)
    if (names[i][2] == letter) return command == for_run && letter == 'o' ? "--output-dir" : names[i];
  return NULL;
}

static const struct option *long_options(Arena *arena, CommandBit command) {
  const FlagTable tables[] = {trtexec_flags, own_flags};
  struct option *options = arena_new(arena, struct option, trtexec_flags.count + own_flags.count + 1), *next = options;
  for (int t = 0; t < COUNT_OF(tables); t++)
    for (const Flag *flag = tables[t].rows; flag < tables[t].rows + tables[t].count; flag++)
      if (flag->name && flag->commands & command)
        *next++ =
            (struct option){.name = flag->name + 2, .has_arg = flag->value ? required_argument : optional_argument};
  return options;
}

// The flag is looked up as `word` spells it. That refuses what getopt would guess at: an abbreviation, which a new flag
// could make ambiguous, and a long flag with one hyphen, as in -output.
static void apply_flag(Settings *settings, const char *word, const char *value) {
  const char *name = arena_printf(settings->arena, "%.*s", (int)strcspn(word, "="), word);
  const char *for_letter = isalpha((unsigned char)word[2]) ? NULL : name_of_letter(word[1], settings->command);
  const Flag *flag = find_flag(for_letter ? for_letter : name, settings->command);
  if (for_letter && word[2] == '=') value = word + 3;
  bool took_next_flag = value && !strchr(word, '=') && !strncmp(value, "--", 2);
  if (flag->value && (!value || !*value || took_next_flag))
    refuse_usage("%s needs a value: %s", flag->name, flag->value);
  flag->action(settings, flag, value);
}

static void add_operand(Settings *settings, const char *word) {
  bool is_input = settings->command & (for_run | for_bench) && settings->operands.count;
  Texts *list = is_input ? &settings->inputs : &settings->operands;
  vec_push(settings->arena, list, word);
}

void parse_arguments(Settings *settings, int count, char **words) {
  enum { OPERAND = 1 }; // what getopt returns for one, since the letters start with a hyphen
  const struct option *options = long_options(settings->arena, settings->command);
  for (int at = optind, found; (found = getopt_long(count, words, "-:o:i:j:v::q::h::", options, NULL)) != -1;
       at = optind)
    if (found == OPERAND)
      add_operand(settings, optarg);
    else
      apply_flag(settings, words[at], optarg);
  while (optind < count) add_operand(settings, words[optind++]);
}

void print_flags(Arena *arena, FlagTable table, CommandBit command) {
  const char *heading = NULL;
  for (const Flag *flag = table.rows; flag < table.rows + table.count; flag++) {
    if (!flag->name) heading = flag->help;
    if (!flag->name || !(flag->commands & command)) continue;
    if (heading) {
      print_line("%s", "");
      print_line("%s:", heading);
      heading = NULL;
    }
    const char *separator = command == for_trtexec ? "=" : " ";
    const char *spelling = flag->value ? arena_printf(arena, "%s%s%s", flag->name, separator, flag->value) : flag->name;
    print_line("  %-34s %s", spelling, flag->help);
  }
}
