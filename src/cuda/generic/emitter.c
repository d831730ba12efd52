// Statements, scopes and the frame of a generated kernel.
#include "cuda/generic/emitter.h"

#include <ctype.h>
#include <math.h>

typedef struct Scope {
  struct Scope *outer;
  Table known;
} Scope;

#define FORMAT_INTO(name, e, format)                                                                                   \
  Text name = {.arena = (e)->arena};                                                                                   \
  va_list arguments;                                                                                                   \
  va_start(arguments, format);                                                                                         \
  text_vprintf(&(name), format, arguments);                                                                            \
  va_end(arguments)

static void push_scope(Emitter *e) {
  Scope *scope = arena_new(e->arena, Scope, 1);
  *scope = (Scope){e->scope, {.arena = e->arena}};
  e->scope = scope;
  ++e->depth;
}

const Expression *scope_recall(const Emitter *e, const void *key, size_t size) {
  for (const Scope *scope = e->scope; scope; scope = scope->outer) {
    const Expression *found = table_get(&scope->known, key, size);
    if (found) return found;
  }
  return NULL;
}

void scope_remember(Emitter *e, const void *key, size_t size, Expression value) {
  table_put(&e->scope->known, key, size, arena_copy(e->arena, &value, sizeof value));
}

Emitter *emitter_begin(Context *context, const char *name, int threads) {
  Emitter *e = arena_new(context->arena, Emitter, 1);
  e->context = context;
  e->arena = e->prologue.arena = e->body.arena = e->awaited.arena = e->variables.arena = e->visited.arena =
      context->arena;
  e->k = kernel_begin(context->backend, name);
  e->k->launch.threads = threads;
  e->lanes = 1;
  push_scope(e);
  return e;
}

void emitter_finish(Emitter *e, Block *block, const char *header, Size blocks, const char *configuration) {
  enum { SLACK = 1 << 24 }; // for the threads that lie past the end
  ensure(e->depth == 1);
  KernelWriter *k = e->k;
  k->launch.grid[0] = blocks;
  kernel_define(k, "WIDE_INDICES", e->reach > INT32_MAX - SLACK);
  text_printf(&k->code, "#include \"%s\"\n\nKERNEL(%d, 0) {\n%s  await_predecessors();\n  release_successors();\n%s}\n",
              header, k->launch.threads, text_string(&e->prologue), text_string(&e->body));
  Backend *backend = e->context->backend;
  Label *label = group_label(backend, &e->summary, arena_string(backend->arena, configuration));
  label->tactic = k->name;
  kernel_finish(k, block, label);
}

void emitter_set_lanes(Emitter *e, int lanes) {
  e->lanes = lanes;
  e->lane = lanes > 1 ? index_named(e, (Expression){"l", true}, size_of(lanes), (Index){0}).terms[0].variable : NULL;
}

void emitter_reach(Emitter *e, Size size) {
  e->reach = fmax(e->reach, fmax((double)size_upper_bound(size), -(double)size_lower_bound(size)));
}

// True the first time that it is asked about a key.
static bool is_new(Emitter *e, const void *key, size_t size) {
  if (table_get(&e->visited, key, size)) return false;
  table_put(&e->visited, key, size, e);
  return true;
}

void emitter_note_node(Emitter *e, Node *node) {
  if (!is_new(e, &node->id, sizeof node->id)) return;
  vec_push(e->arena, &e->summary.nodes, node);
  Node **nodes = e->summary.nodes.items;
  int place = e->summary.nodes.count - 1;
  for (; place && nodes[place - 1]->position > node->position; --place) nodes[place] = nodes[place - 1];
  nodes[place] = node;
}

void emitter_note_operand(Emitter *e, Value *value, const Placement *at, Access access) {
  const int key[] = {value->id, at->buffer, (int)access};
  if (!is_new(e, key, sizeof key)) return;
  const Operand operand = {.value = value, .at = *at};
  if (access == ACCESS_READ)
    vec_push(e->arena, &e->summary.inputs, operand);
  else
    vec_push(e->arena, &e->summary.outputs, operand);
}

// ---- Statements ----

const char *emit_text(Emitter *e, const char *format, ...) {
  FORMAT_INTO(text, e, format);
  return text_string(&text);
}

void emit_line(Emitter *e, const char *format, ...) {
  FORMAT_INTO(text, e, format);
  text_printf(&e->body, "%*s%s\n", 2 * e->depth, "", text_string(&text));
}

void emit_guarded(Emitter *e, Expression guard, bool varies, const char *format, ...) {
  FORMAT_INTO(text, e, format);
  const char *lanes = varies || guard.varies ? emit_text(e, "EACH_LANE(%d) ", e->lanes) : "";
  if (guard.text)
    emit_line(e, "%sif (%s) %s;", lanes, guard.text, text_string(&text));
  else
    emit_line(e, "%s%s;", lanes, text_string(&text));
}

void emit_open(Emitter *e, const char *format, ...) {
  FORMAT_INTO(text, e, format);
  emit_line(e, "%s {", text_string(&text));
  push_scope(e);
}

static void pop_scope(Emitter *e, const char *text) {
  e->scope = e->scope->outer;
  --e->depth;
  emit_line(e, "%s", text);
}

void emit_close(Emitter *e) { pop_scope(e, "}"); }
void emit_close_function(Emitter *e) { pop_scope(e, "};"); }

Index emit_loop(Emitter *e, Size extent, int unroll) {
  const char *name = emit_text(e, "j%d", e->name_count++); // i8 and i32 are types
  if (unroll)
    emit_line(e, "#pragma unroll %d", unroll);
  else
    emit_line(e, "#pragma unroll");
  emit_open(e, "for (Index %s = 0; %s < %s; ++%s)", name, name, emit_size(e, extent), name);
  return size_is(extent, 1) ? (Index){0} : index_named(e, (Expression){name, false}, extent, (Index){0});
}

void emitter_await(Emitter *e, const char *expression) { table_put_string(&e->awaited, expression, e); }

static bool must_wait(const Emitter *e, const char *text) {
  while (*text) {
    size_t length = strncmp(text, "args.", 5) ? 0 : 5;
    while (isalnum((unsigned char)text[length]) || text[length] == '_') ++length;
    if (length && table_get(&e->awaited, text, length)) return true;
    text += length ? length : 1;
  }
  return false;
}

static Expression declare(Emitter *e, bool constant, const char *type, bool varies, const char *initial) {
  const char *name = emit_text(e, "v%d", e->name_count++);
  const bool early = e->hoists && constant && e->depth == 1 && !must_wait(e, initial);
  if (e->hoists && !early) emitter_await(e, name);
  Text *code = early ? &e->prologue : &e->body;
  text_printf(code, "%*s", 2 * e->depth, "");
  if (varies)
    text_printf(code, "%s %s[%d]; EACH_LANE(%d) %s[l] = %s;\n", type, name, e->lanes, e->lanes, name, initial);
  else
    text_printf(code, "%s%s %s = %s;\n", constant ? "const " : "", type, name, initial);
  return (Expression){varies ? emit_text(e, "%s[l]", name) : name, varies};
}

Expression emit_value(Emitter *e, const char *type, bool varies, const char *format, ...) {
  FORMAT_INTO(text, e, format);
  const char *key = emit_text(e, "%s %d %s", type, varies ? e->lanes : 0, text_string(&text));
  const Expression *known = scope_recall(e, key, strlen(key));
  if (known) return *known;
  const Expression value = declare(e, true, type, varies, text_string(&text));
  scope_remember(e, key, strlen(key), value);
  return value;
}

Expression emit_mutable(Emitter *e, const char *type, bool varies, const char *initial) {
  return declare(e, false, type, varies, initial);
}

Expression emit_both(Emitter *e, Expression a, Expression b) {
  if (!a.text || !b.text) return a.text ? a : b;
  return emit_value(e, "bool", a.varies || b.varies, "%s && %s", a.text, b.text);
}

const char *emit_array_name(Emitter *e, Expression value) {
  return emit_text(e, "%.*s", (int)strcspn(value.text, "["), value.text);
}

const char *emit_size(Emitter *e, Size size) {
  emitter_reach(e, size);
  const char *text = kernel_size(e->k, NULL, size);
  return size_is_constant(size) && size.constant >= 0 && size.constant <= INT32_MAX ? text
                                                                                    : emit_text(e, "(Index)%s", text);
}
