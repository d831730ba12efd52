// Computes only the rows of a matmul or an attention that are read, and likewise what follows them. A classifier that
// reads one token, or a decoder that reads the last, needs little of its last layer. A diffusion transformer drops its
// prompt's tokens at the end.
#include "ir/composites/attention.h"
#include "ir/sizes/ramp.h"
#include "passes/pass.h"

// The part of a value that is read: these positions along one axis.
typedef struct Crop {
  enum { CROP_NOTHING, CROP_PART, CROP_ALL } kind;
  int axis;
  Size start, count;
  Value *value; // the part, once something computes it alone
} Crop;

static const Crop all = {.kind = CROP_ALL};

static void widen(Crop *crop, Crop more) {
  if (crop->kind == CROP_NOTHING)
    *crop = more;
  else if (more.kind == CROP_ALL || crop->axis != more.axis || !size_same(crop->start, more.start) ||
           !size_same(crop->count, more.count))
    *crop = all;
}

// Restricts a view to the crop.
static void crop_view(const Node *view, Crop crop, Shape *shape, Strided *walk) {
  *shape = view->outputs[0]->shape;
  *walk = view->as.view;
  if (crop.kind != CROP_PART) return;
  shape->dims[crop.axis] = crop.count;
  walk->offset = size_add(walk->offset, size_mul(crop.start, walk->strides[crop.axis]));
}

// A part that is most of its value saves little, and may part a product from those beside it. So it must leave out some
// tiles of rows, and be in one piece, which needs no copy.
static bool is_worth_cropping(const Shape *whole, int axis, int64_t count, bool for_another_part) {
  enum { FEWEST_ROWS = 256, SMALLEST_SHARE = 16 };
  if (count <= size_upper_bound(whole->dims[axis]) / 2) return true;
  return size_lower_bound(whole->dims[axis]) - count >= max_i64(FEWEST_ROWS, count / SMALLEST_SHARE) &&
         (for_another_part || size_is(shape_product(whole, 0, axis), 1));
}

static Crop read_by_view(const Node *view, Crop crop) {
  const Shape *whole = &view->inputs[0]->shape;
  Shape shape;
  Strided walk, positions;
  crop_view(view, crop, &shape, &walk);
  for (int axis = whole->rank - 2; axis >= 0 && size_lower_bound(shape_count(&shape)) > 0; --axis) {
    Strided along = {0};
    along.strides[axis] = size_of(1);
    Size low, high;
    if (!strided_compose(&walk, &shape, &along, whole, &positions) || !ramp_bounds(&positions, &shape, &low, &high))
      continue;
    const Size count = size_plus(size_sub(high, low), 1);
    if (size_is_constant(count) && is_worth_cropping(whole, axis, count.constant, crop.kind == CROP_PART) &&
        !size_is_late(low) && size_proves_le(size_of(0), low) && size_proves_le(size_plus(high, 1), whole->dims[axis]))
      return (Crop){CROP_PART, axis, low, count, NULL};
  }
  return all;
}

// True if the node needs the same positions of that input along `axis` as it gives. It is so for the first input unless
// the node mixes positions.
static bool is_aligned(const Node *node, int input, int axis) {
  switch (node->op) {
  case OP_MAP:
  case OP_QUANTIZE:
  case OP_DEQUANTIZE: return true;
  case OP_CONCAT: return node->as.axis != axis;
  case OP_REDUCE: return !(node->as.reduce.axes >> axis & 1);
  case OP_SOFTMAX: return node->as.axis != axis;
  case OP_MATMUL: return input == 0 && axis == node->outputs[0]->shape.rank - 2;
  case OP_ATTENTION:
    // The mask and `kept` follow the queries, and come first among the optional inputs.
    return axis == 2 && (1 | (node->as.attention.extras & (1u << ATTENTION_MASK | 1u << ATTENTION_KEPT))) >> input & 1;
  default: return false;
  }
}

static Value *compute_view(Graph *g, const Node *view, Crop crop, Crop source) {
  Shape shape;
  Strided walk, within = strided_dense(&source.value->shape), both;
  crop_view(view, crop, &shape, &walk);
  within.offset = size_times(size_mul(source.start, within.strides[source.axis]), -1);
  return strided_compose(&walk, &shape, &within, &view->inputs[0]->shape, &both)
             ? op_view(g, source.value, &shape, &both)
             : NULL;
}

// A part starts at a product. Cropping the maps after any other node would only part them from its kernel.
static Value *compute_part(Arena *scratch, Graph *g, const Node *node, Crop crop, const Crop *crops) {
  bool worthwhile = node->op == OP_MATMUL || node->op == OP_ATTENTION;
  for (int i = 0; i < node->input_count; ++i) worthwhile |= crops[node->inputs[i]->id].value != NULL;
  if (!is_aligned(node, 0, crop.axis) || !worthwhile) return NULL;
  Value **inputs = arena_new(scratch, Value *, node->input_count);
  for (int i = 0; i < node->input_count; ++i) {
    Value *input = node->inputs[i], *part = crops[input->id].value;
    inputs[i] = !is_aligned(node, i, crop.axis) ? input
                : part                          ? part
                                                : op_slice(g, input, crop.axis, crop.start, crop.count, size_of(1));
  }
  Node *clone = node_clone(g, node, inputs);
  clone->outputs[0]->shape.dims[crop.axis] = crop.count;
  if (node->op == OP_ATTENTION && node->as.attention.causal)
    clone->as.attention.causal_offset = size_add(node->as.attention.causal_offset, crop.start);
  if (node->op == OP_ATTENTION && node->as.attention.windowed)
    clone->as.attention.window_offset = size_add(node->as.attention.window_offset, crop.start);
  return clone->outputs[0];
}

void crop_products(Pass *pass, Graph *graph) {
  Arena *arena = arena_open();
  Crop *crops = arena_new(arena, Crop, pass->module->value_count); // by value
  for_each_node_backwards (node, graph) {
    const Crop crop = node->output_count == 1 ? crops[node->outputs[0]->id] : all;
    for (int i = 0; i < node->input_count; ++i)
      widen(&crops[node->inputs[i]->id], node->op == OP_VIEW ? read_by_view(node, crop)
                                         : crop.kind == CROP_PART && is_aligned(node, i, crop.axis) ? crop
                                                                                                    : all);
  }

  // The whole values stay until nothing reads them, so a part that cannot be made costs only time.
  Vec(Value *) replacements = {0};
  for_each_node (node, graph) {
    if (node->output_count != 1) continue;
    Crop *crop = &crops[node->outputs[0]->id];
    Value *made = NULL;
    if (node->op == OP_VIEW && crops[node->inputs[0]->id].value)
      made = compute_view(rewrite_at(node), node, *crop, crops[node->inputs[0]->id]);
    else if (crop->kind == CROP_PART)
      made = compute_part(arena, rewrite_at(node), node, *crop, crops);
    if (crop->kind == CROP_PART) {
      crop->value = made;
    } else if (made) {
      vec_push(arena, &replacements, node->outputs[0]);
      vec_push(arena, &replacements, made);
    }
  }
  for (int i = 0; i < replacements.count; i += 2) value_replace(replacements.items[i], replacements.items[i + 1]);
  arena_close(arena);
}
