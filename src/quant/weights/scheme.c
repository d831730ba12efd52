#include "base/table.h"
#include "quant/weights/weights.h"

void weight_scheme_apply(WeightScheme *scheme, Module *module) {
  if (!scheme) return;
  Arena *scratch = arena_open();
  const Matrices matrices = matrices_find(scratch, module);
  Table by_key = {.arena = scratch}, rounded = {.arena = scratch};
  vec_each (matrix, &matrices) table_put_string(&by_key, matrix->key, matrix);
  vec_each (choice, &scheme->choices) {
    if (!choice->bits) continue;
    const Matrix *matrix = table_get_string(&by_key, choice->key);
    const char *name = matrix ? arena_printf(scratch, "%d %s", choice->bits, matrix->identity) : NULL;
    if (matrix && !choice->blocks) choice->blocks = table_get_string(&rounded, name);
    if (matrix && !choice->blocks) choice->blocks = blocks_round(scheme->arena, matrix, choice->bits, scheme->block);
    if (!matrix || !choice->blocks)
      fail(FERRULE_INVALID_ARGUMENT,
           "the engine quantised the weights of node '%s', but this model has no such weights", choice->key);
    table_put_string(&rounded, name, choice->blocks);
    matrix_set(matrix, choice->blocks);
  }
  arena_close(scratch);
}

static _Noreturn void damaged(void) {
  fail(FERRULE_INVALID_ENGINE, "the engine is damaged: the record of its quantised weights is not valid");
}

WeightScheme *weight_scheme_read(Arena *arena, const json_t *account) {
  const double block = json_number_field(account, "block");
  if (block != 16 && block != 32 && block != 64 && block != 128) damaged();
  WeightScheme *scheme = arena_new(arena, WeightScheme, 1);
  *scheme = (WeightScheme){.arena = arena, .block = (int)block, .account = account};
  const json_t *layers = json_field(account, "layers", JSON_ARRAY);
  for (size_t i = 0; i < json_array_size(layers); ++i) {
    const json_t *layer = json_array_get(layers, i);
    const json_int_t bits = json_integer_value(json_object_get(layer, "bits"));
    if (bits && bits != 4 && bits != 8) damaged();
    vec_push(arena, &scheme->choices, (WeightChoice){json_text_field(layer, "node"), (int)bits, NULL});
  }
  return scheme;
}
