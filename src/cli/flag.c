#include "cli/flag.h"

#include <ctype.h>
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
  list_add(settings->pool, member(Texts), value);
}
void set_count(Settings *settings, const Flag *flag, const char *value) { member(int) = parse_integer(flag, value, 1); }
void set_index(Settings *settings, const Flag *flag, const char *value) { member(int) = parse_integer(flag, value, 0); }

void set_number(Settings *settings, const Flag *flag, const char *value) {
  member(double) = parse_number(flag, value);
  if (member(double) < 0) refuse_usage("%s cannot be negative", flag->name);
}

void set_numbers(Settings *settings, const Flag *flag, const char *value) {
  Texts parts = split_list(settings->pool, value);
  Numbers numbers = {0};
  for (int i = 0; i < parts.count; i++) list_add(settings->pool, numbers, parse_number(flag, parts.items[i]));
  member(Numbers) = numbers;
}

void add_option(Settings *settings, const Flag *flag, const char *name, const char *value) {
  list_add(settings->pool, settings->options, (LibraryOption){flag->name, name, value});
}

void set_option(Settings *settings, const Flag *flag, const char *value) {
  if (!flag->value) value = parse_switch(flag, value) ? "true" : "false";
  add_option(settings, flag, flag->text, value);
}

void add_shapes(Settings *settings, const Flag *flag, const char *value) {
  ShapeRole role = (ShapeRole)flag->number;
  ShapeFlag common = {.flag = flag->name, .role = role, .profile = role == shape_in_use ? 0 : settings->shape_profile};
  shapes_parse(settings->pool, value, common, &settings->shapes);
}

static const char *trimmed(Pool *pool, const char *text, size_t length) {
  for (; length && isspace((unsigned char)*text); length--) text++;
  while (length && isspace((unsigned char)text[length - 1])) length--;
  return pool_format(pool, "%.*s", (int)length, text);
}

const char *unquoted(Pool *pool, const char *text, size_t length) {
  text = trimmed(pool, text, length);
  length = strlen(text);
  bool quoted = length >= 2 && text[0] == '\'' && text[length - 1] == '\'';
  return quoted ? pool_format(pool, "%.*s", (int)length - 2, text + 1) : text;
}

Texts split_list(Pool *pool, const char *text) {
  Texts parts = {0};
  bool in_quotes = false;
  for (const char *at = text;; at++) {
    in_quotes ^= *at == '\'';
    if (*at && (*at != ',' || in_quotes)) continue;
    const char *part = trimmed(pool, text, (size_t)(at - text));
    if (*part) list_add(pool, parts, part);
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
  for (int t = 0; t < length_of(tables); t++)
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

static const Flag *find_flag(const char *name, CommandBit command) {
  static const char *const letters[][2] = {
      {"-o", "--output"}, {"-i", "--input"}, {"-j", "--jobs"}, {"-v", "--verbose"}, {"-q", "--quiet"}, {"-h", "--help"},
  };
  for (int i = 0; i < length_of(letters); i++)
    if (!strcmp(name, letters[i][0])) name = command == for_run && i == 0 ? "--output-dir" : letters[i][1];
  const Flag *flag = find_in(trtexec_flags, name, command);
  if (!flag) flag = find_in(own_flags, name, command);
  if (flag) return flag;
  if (find_in(own_flags, name, for_all))
    refuse_usage("%s belongs to another command; the nearest flag here is %s", name, nearest_flag(name, command));
  const Flag *borrowed = find_in(trtexec_flags, name, for_all);
  if (borrowed)
    refuse_usage("%s is trtexec's spelling, which takes no command word; here, did you mean %s?", name,
                 borrowed->text && borrowed->text[0] == '-' ? borrowed->text : nearest_flag(name, command));
  refuse_usage("unknown flag %s; did you mean %s?", name, nearest_flag(name, command));
}

void parse_arguments(Settings *settings, int count, char **arguments) {
  bool only_operands = false, takes_inputs = settings->command & (for_run | for_bench);
  for (int i = 0; i < count; i++) {
    const char *argument = arguments[i];
    if (only_operands || argument[0] != '-') {
      Texts *list = takes_inputs && settings->operands.count ? &settings->inputs : &settings->operands;
      list_add(settings->pool, *list, argument);
      continue;
    }
    only_operands = !strcmp(argument, "--");
    if (only_operands) continue;
    size_t length = strcspn(argument, "=");
    const Flag *flag = find_flag(pool_format(settings->pool, "%.*s", (int)length, argument), settings->command);
    const char *value = argument[length] ? argument + length + 1 : NULL;
    if (flag->value && !value && i + 1 < count && strncmp(arguments[i + 1], "--", 2) != 0) value = arguments[++i];
    if (flag->value && (!value || !*value)) refuse_usage("%s needs a value: %s", flag->name, flag->value);
    flag->action(settings, flag, value);
  }
}

void print_flags(Pool *pool, FlagTable table, CommandBit command) {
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
    const char *spelling = flag->value ? pool_format(pool, "%s%s%s", flag->name, separator, flag->value) : flag->name;
    print_line("  %-34s %s", spelling, flag->help);
  }
}
