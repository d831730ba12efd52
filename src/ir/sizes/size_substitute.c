// Rebuilding a size with other sizes in place of its symbols.
#include "base/table.h"
#include "ir/sizes/size.h"

typedef struct Substitution {
  Size (*replace)(const Symbol *symbol, void *argument);
  void *argument;
  Table done; // Atom -> Size
} Substitution;

static Size substitute(Substitution *substitution, Size size);

static Size substitute_atom(Substitution *substitution, const Atom *atom) {
  const Size *known = table_get_pointer(&substitution->done, atom);
  if (known) return *known;
  Size result;
  if (atom->kind == ATOM_SYMBOL) {
    result = substitution->replace(atom, substitution->argument);
  } else {
    const Size a = substitute(substitution, atom->a);
    result = size_apply(atom->kind, a, substitute(substitution, atom->b));
  }
  table_put_pointer(&substitution->done, atom, arena_copy(substitution->done.arena, &result, sizeof result));
  return result;
}

static Size substitute(Substitution *substitution, Size size) {
  Size total = size_of(size.constant);
  for (int i = 0; size.sum && i < size.sum->count; ++i) {
    const Term *term = &size.sum->terms[i];
    Size product = size_of(term->coefficient);
    for (int f = 0; f < term->degree; ++f) product = size_mul(product, substitute_atom(substitution, term->factors[f]));
    total = size_add(total, product);
  }
  return total;
}

Size size_substitute(Size size, Size (*replace)(const Symbol *symbol, void *argument), void *argument) {
  Substitution substitution = {replace, argument, {.arena = arena_open()}};
  const Size result = substitute(&substitution, size);
  arena_close(substitution.done.arena);
  return result;
}
