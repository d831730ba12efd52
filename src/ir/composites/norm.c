#include "ir/composites/norm.h"

bool value_is_reshape(const Value *value) {
  if (!value_is(value, OP_VIEW)) return false;
  const Strided *walk = &value->node->as.view;
  return size_is(walk->offset, 0) && strided_is_dense(walk, &value->shape) &&
         size_same(shape_count(&value->shape), shape_count(&value->node->inputs[0]->shape));
}

static bool norm_has(const Norm *norm, const Node *node) {
  for (int i = 0; i < norm->node_count; ++i)
    if (norm->nodes[i] == node) return true;
  return false;
}

// Notes the value's node, and returns one of its operands.
static Value *step_into(Norm *norm, Value *value, int operand) {
  if (!norm_has(norm, value->node) && norm->node_count < MOST_NORM_NODES) norm->nodes[norm->node_count++] = value->node;
  return value->node->inputs[operand];
}

// A statistic may lose its reduced axes and regain them.
static Value *skip_reshapes(Norm *norm, Value *value) {
  while (value_is_reshape(value)) value = step_into(norm, value, 0);
  return value;
}

static bool uniform_float(Value *value, float *number) {
  const float *element = value->type == DTYPE_F32 ? value_uniform_element(value) : NULL;
  if (element) *number = *element;
  return element != NULL;
}

static bool is_size(Value *value, Size size) {
  float number;
  if (uniform_float(value, &number)) return size_is_constant(size) && number == (float)size.constant;
  value = beneath_views(value);
  if (!node_is_map(value->node, SCALAR_CAST)) return false;
  value = beneath_views(value->node->inputs[0]);
  return value_is(value, OP_SIZES) && size_is(shape_count(&value->shape), 1) &&
         size_same(value->node->as.sizes[0], size);
}

// If the value is a mean, returns the node that sums.
static const Node *match_mean(Norm *norm, Value *value) {
  value = skip_reshapes(norm, value);
  const bool divides = node_is_map(value->node, SCALAR_DIV);
  if (!divides && !node_is_map(value->node, SCALAR_MUL)) return NULL;
  Value *sum = skip_reshapes(norm, step_into(norm, value, 0)), *factor = value->node->inputs[1];
  if (!value_is(sum, OP_REDUCE) || sum->node->as.reduce.kind != REDUCE_SUM) return NULL;
  const Shape *shape = &step_into(norm, sum, 0)->shape;
  Size count = size_of(1);
  for (int axis = 0; axis < shape->rank; ++axis)
    if (sum->node->as.reduce.axes >> axis & 1) count = size_mul(count, shape->dims[axis]);
  float number;
  if (divides) return is_size(factor, count) ? sum->node : NULL;
  const bool inverse = uniform_float(factor, &number) && size_is_constant(count) && count.constant > 0 &&
                       number == (float)(1 / (double)count.constant);
  return inverse ? sum->node : NULL;
}

const Node *sum_of_mean(Value *value) { return match_mean(&(Norm){0}, value); }

// True if the view repeats a statistic over just the elements that the sum took in.
static bool spreads(const Value *view, const Node *sum) {
  const Strided *walk = &view->node->as.view, dense = strided_dense(&sum->outputs[0]->shape);
  if (!shape_same(&view->shape, &sum->inputs[0]->shape) || !size_is(walk->offset, 0)) return false;
  for (int axis = 0; axis < view->shape.rank; ++axis) {
    const Size stride = sum->as.reduce.axes >> axis & 1 ? size_of(0) : dense.strides[axis];
    if (!size_is(view->shape.dims[axis], 1) && !size_same(walk->strides[axis], stride)) return false;
  }
  return true;
}

// If the value is sqrt(mean(...) + epsilon), or the inverse of that if `inverted`, returns the node that sums.
static const Node *match_deviation(Norm *norm, Value *value, bool inverted) {
  value = skip_reshapes(norm, value);
  if (inverted) {
    if (!node_is_map(value->node, SCALAR_DIV) || !value_is_uniform(value->node->inputs[0], 1)) return NULL;
    value = skip_reshapes(norm, step_into(norm, value, 1));
  }
  if (!node_is_map(value->node, SCALAR_SQRT)) return NULL;
  value = skip_reshapes(norm, step_into(norm, value, 0));
  norm->epsilon = 0;
  for (int i = 0; i < 2 && node_is_map(value->node, SCALAR_ADD); ++i)
    if (uniform_float(value->node->inputs[i], &norm->epsilon)) return match_mean(norm, step_into(norm, value, !i));
  return match_mean(norm, value);
}

static bool is_closed(const Norm *norm) {
  for (int i = 0; i < norm->node_count; ++i) {
    const Value *value = norm->nodes[i]->outputs[0];
    for_each_use (use, value) {
      if (value != norm->output && !norm_has(norm, use->node)) return false;
    }
  }
  return norm->node_count < MOST_NORM_NODES;
}

// `scaled` is the index of the output's operand that is d.
static bool match_scaled(Value *output, int scaled, Norm *norm) {
  *norm = (Norm){.output = output};
  Value *d = norm->input = step_into(norm, output, scaled), *factor = output->node->inputs[!scaled];
  if (!value_is(factor, OP_VIEW)) return false;
  const Node *sum = match_deviation(norm, step_into(norm, factor, 0), node_is_map(output->node, SCALAR_MUL));
  if (!sum || !spreads(factor, sum)) return false;
  Value *square = sum->inputs[0];
  if (!node_is_map(square->node, SCALAR_MUL) || step_into(norm, square, 0) != d || square->node->inputs[1] != d)
    return false;
  norm->axes = sum->as.reduce.axes;

  Norm centred = *norm;
  Value *mean = node_is_map(d->node, SCALAR_SUB) ? step_into(&centred, d, 1) : NULL;
  if (mean && value_is(mean, OP_VIEW) && (sum = match_mean(&centred, step_into(&centred, mean, 0))) &&
      sum->inputs[0] == d->node->inputs[0] && sum->as.reduce.axes == norm->axes && spreads(mean, sum)) {
    *norm = centred;
    norm->input = d->node->inputs[0];
    norm->centres = true;
  }
  return is_closed(norm);
}

bool match_norm(Value *output, Norm *norm) {
  if (output->type != DTYPE_F32) return false;
  if (node_is_map(output->node, SCALAR_DIV)) return match_scaled(output, 0, norm);
  return node_is_map(output->node, SCALAR_MUL) && (match_scaled(output, 0, norm) || match_scaled(output, 1, norm));
}

int64_t norm_groups(const Norm *norm, const Shape *images, int channel_axis) {
  const Shape *shape = &norm->input->shape;
  if (images->rank < 3 || !size_is_constant(images->dims[channel_axis]) ||
      !size_same(shape_count(images), shape_count(shape)))
    return 0;
  // The extents of the runs of axes that are kept, reduced, kept and reduced.
  Size runs[4] = {size_of(1), size_of(1), size_of(1), size_of(1)};
  for (int axis = 0, run = 0; axis < shape->rank; ++axis) {
    if (size_is(shape->dims[axis], 1)) continue;
    run += (int)(norm->axes >> axis & 1) != run % 2;
    if (run == COUNT_OF(runs)) return 0;
    runs[run] = size_mul(runs[run], shape->dims[axis]);
  }
  Size groups = runs[2];
  if (channel_axis == 1) {
    if (!size_is(runs[2], 1) || size_is(images->dims[0], 0) || !size_divides(runs[0], images->dims[0], &groups))
      return 0;
  } else if (!size_same(runs[0], images->dims[0]) ||
             !(size_is(groups, 1) || size_same(runs[1], shape_product(images, 1, channel_axis)))) {
    return 0;
  }
  const int64_t channels = images->dims[channel_axis].constant;
  return size_is_constant(groups) && groups.constant > 0 && channels > 0 && channels % groups.constant == 0
             ? groups.constant
             : 0;
}
