#include "onnx/operators/table.h"

#include "onnx/onnx.h"

// One line for each family: the name of its table, and its heading in docs/operators.md.
// clang-format off
#define FAMILIES(X) \
  X(elementwise_operators, "Arithmetic and logic") \
  X(activation_operators, "Activations") \
  X(cast_operators, "Casts") \
  X(constant_operators, "Constants and shapes") \
  X(shape_operators, "Rearranging") \
  X(slice_operators, "Slicing and joining") \
  X(reduce_operators, "Reductions") \
  X(linear_operators, "Matrix products and convolutions") \
  X(pool_operators, "Pooling") \
  X(normalize_operators, "Normalisation") \
  X(control_operators, "Control flow") \
  X(sequence_operators, "Sequences and optionals") \
  X(resize_operators, "Resizing") \
  X(sampling_operators, "Grids, regions and patches") \
  X(detection_operators, "Detection") \
  X(selection_operators, "Selection by value") \
  X(scatter_operators, "Placing by index") \
  X(algebra_operators, "Linear algebra") \
  X(recurrent_operators, "Recurrent networks") \
  X(attention_operators, "Attention") \
  X(state_space_operators, "Linear attention") \
  X(microsoft_operators, "ONNX Runtime's fused operators") \
  X(grouped_attention_operators, "ONNX Runtime's attention for decoders") \
  X(expert_operators, "ONNX Runtime's mixtures of experts") \
  X(microsoft_vision_operators, "ONNX Runtime's fused convolutions and diffusion layers") \
  X(plugin_operators, "Layers that TensorRT and mmdeploy have as plugins") \
  X(suppression_operators, "Plugins for non-maximum suppression") \
  X(quantize_operators, "Quantisation") \
  X(qlinear_operators, "ONNX Runtime's quantised operators") \
  X(blockwise_operators, "ONNX Runtime's weights in blocks") \
  X(packing_operators, "Bit packing") \
  X(gguf_operators, "GGUF blocks") \
  X(signal_operators, "Signals") \
  X(random_operators, "Random numbers") \
  X(loss_operators, "Losses") \
  X(text_operators, "Text") \
  X(ferrule_operators, "Ferrule's own") \
  X(refused_operators, "Refused")
// clang-format on

#define X(table, title) extern const Operator table[];
FAMILIES(X)
#undef X

const Family operator_families[] = {
#define X(table, title) {title, table},
    FAMILIES(X)
#undef X
        {0}};

#define STRINGS "string tensors are not supported"

const Operator refused_operators[] = {
    {"ImageDecoder", 20, .note = "image decoding is not supported"},
    {"RegexFullMatch", 20, .note = STRINGS},
    {"StringConcat", 20, .note = STRINGS},
    {"StringNormalizer", 10, .note = STRINGS},
    {"StringSplit", 20, .note = STRINGS},
    {0},
};

typedef struct Namesake {
  const Operator *row;
  const struct Namesake *next;
} Namesake;

Table operator_index(Arena *arena) {
  Table index = {.arena = arena};
  for (const Family *family = operator_families; family->title; ++family)
    for (const Operator *row = family->operators; row->name; ++row) {
      const Namesake entry = {row, table_get_string(&index, row->name)};
      table_put_string(&index, row->name, arena_copy(arena, &entry, sizeof entry));
    }
  return index;
}

static const char *domain_refusal(Arena *arena, const char *domain, int opset) {
  if (!strcmp(domain, "ai.onnx.ml")) return "the ai.onnx.ml domain is not supported";
  if (!strcmp(domain, "ai.onnx.training") || !strcmp(domain, "ai.onnx.preview.training"))
    return "training operators are not supported";
  if (*domain || (opset >= OLDEST_OPSET && opset <= NEWEST_OPSET)) return NULL;
  return arena_printf(arena, "opset %d is not supported, only %d to %d", opset, OLDEST_OPSET, NEWEST_OPSET);
}

const Operator *operator_find(const Table *index, const char *domain, const char *name, int opset,
                              const char **reason) {
  const Operator *found = NULL;
  bool in_other_opsets = false;
  for (const Namesake *entry = table_get_string(index, name); entry; entry = entry->next) {
    const Operator *row = entry->row;
    const char *own = row->domain ? row->domain : "";
    if (!strcmp(own, "*") && !found) found = row;
    if (strcmp(own, domain) != 0) continue;
    if (opset >= row->first_opset && (!row->last_opset || opset <= row->last_opset)) found = row;
    in_other_opsets = true;
  }
  *reason = domain_refusal(index->arena, domain, opset);
  if (*reason) return NULL;
  if (found && found->lower) return found;
  *reason = found             ? found->note
            : in_other_opsets ? arena_printf(index->arena, "the operator is not part of opset %d", opset)
            : *domain         ? arena_printf(index->arena, "unknown operator of the domain '%s'", domain)
                              : "unknown operator";
  return NULL;
}

bool onnx_has_operator(const char *domain, const char *name, int opset) {
  const Table index = operator_index(arena_open());
  const char *reason;
  const bool found = operator_find(&index, strcmp(domain, "ai.onnx") != 0 ? domain : "", name, opset, &reason);
  arena_close(index.arena);
  return found;
}
