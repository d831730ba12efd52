// Chooses the arithmetic of each float32 convolution, matmul and attention, and the storage type of each value.
//
// Only activations are narrowed: the operands of those nodes, and what flows from one of them to another.
#include <math.h>

#include "ir/body.h"
#include "passes/pass.h"
#include "passes/precision/bounds.h"
#include "passes/precision/source_facts.h"

// What is known of a node's result. A view shares the record of its source.
typedef struct Traits {
  Precision precision; // asked of the node
  bool pinned;
  enum { NO_WEIGHT, PART_OF_WEIGHT, WHOLE_WEIGHT } weight; // made of constants; and read by something that is not
  // From what it is made of:
  bool activation; // follows a product
  bool statistic;  // a sum, or made of sums and constants alone
  bool counts;     // made of positions, sizes, integers and running sums alone
  bool measured;   // the reference saw it, or a view of it
  bool unfit;      // float16 cannot hold its range
  double magnitude;
  const char *name; // of the tensor that has that magnitude
  // From what reads it:
  bool reaches;    // flows into a product
  bool coordinate; // flows into an index, a rounding or an angle, where a small error becomes a large one
  bool delicate;   // is kept in float32, though a product may read a rounded copy
  bool operand;    // a narrow product reads it
  bool biases;     // is looked up, scaled or added to make a term of a narrow attention's scores
} Traits;

typedef struct Chooser {
  Pass *pass;
  Traits *traits; // by position
} Chooser;

static bool multiplies(const Node *node) {
  return (is_product(node) || node->op == OP_ATTENTION || node->op == OP_ROUTED) && node->outputs[0]->type == DTYPE_F32;
}

static int factor_count(const Node *node) { return node->op == OP_ATTENTION ? 3 : 2; }
static Traits *traits_of(const Chooser *c, Value *value) { return &c->traits[beneath_views(value)->node->position]; }

static Precision precision_asked(const Pass *pass, const Node *node, const SourceFacts *facts) {
  if (facts->pin) return facts->pin->precision;
  if (facts->sets_durations) return PRECISION_FP32;
  if (pass->options->precision != PRECISION_TF32) return pass->options->precision;
  const DType declared = facts->declared ? facts->declared : node->outputs[0]->storage;
  return declared == DTYPE_F16 ? PRECISION_FP16 : declared == DTYPE_BF16 ? PRECISION_BF16 : PRECISION_TF32;
}

// ---- Forwards ----

static bool is_bounded(const Node *node) {
  static const bool bounded[SCALAR_END] = {
      [SCALAR_SIGN] = true,    [SCALAR_SIN] = true, [SCALAR_COS] = true, [SCALAR_TANH] = true,
      [SCALAR_SIGMOID] = true, [SCALAR_ERF] = true, [SCALAR_ATAN] = true};
  return node->op == OP_SOFTMAX || (node->op == OP_MAP && bounded[node->as.scalar]);
}

// True if a huge value in this input is likely to show in the result.
static bool passes_range_on(const Node *node, int index) {
  if (node->op == OP_ATTENTION) return index == 2;
  if (multiplies(node) || is_bounded(node) || node_is_map(node, SCALAR_EXP)) return false;
  if (node_is_map(node, SCALAR_DIV)) return index == 0;
  const bool clips = node_is_map(node, SCALAR_MIN) || node_is_map(node, SCALAR_MAX);
  return !clips || !value_uniform_element(node->inputs[index]);
}

static void note_magnitude(Traits *traits, const char *name, double magnitude) {
  if (traits->measured && magnitude <= traits->magnitude) return;
  traits->measured = true;
  traits->name = name;
  traits->magnitude = magnitude;
  traits->unfit = is_unfit_for_f16(magnitude);
}

// A body's input has no name of its own if it only passes an outer value in.
static const double *find_magnitude(const PassOptions *options, Value **value) {
  const double *magnitude = magnitude_of(options, *value);
  if (magnitude || !value_is(*value, OP_INPUT) || !(*value)->node->graph->owner) return magnitude;
  *value = body_input_source(*value);
  if (!magnitude_of(options, *value)) *value = beneath_views(*value);
  return find_magnitude(options, value);
}

static void measure(const Chooser *c, Node *node, Value *value) {
  Value *named = value;
  const double *magnitude = find_magnitude(c->pass->options, &named);
  Traits *traits = traits_of(c, value);
  if (!traits->weight && magnitude) note_magnitude(traits, named->name, *magnitude);
  if (traits->weight == WHOLE_WEIGHT && node->op != OP_VIEW)
    note_magnitude(traits, value->name, weight_magnitude(value));
}

// Weights are treated as the constants that they stand for.
static void find_weights(const Chooser *c, const Graph *graph) {
  for_each_node_backwards (node, graph) {
    if (node->op == OP_VIEW) continue;
    const bool within = c->traits[node->position].weight != NO_WEIGHT;
    for (int i = 0; i < node->input_count; ++i) {
      Traits *input = traits_of(c, node->inputs[i]);
      if (within && !input->weight) input->weight = PART_OF_WEIGHT;
      if (!within && value_is_weight(beneath_views(node->inputs[i]))) input->weight = WHOLE_WEIGHT;
    }
  }
}

static const double *weight_magnitudes(const Chooser *c, const Graph *graph) {
  double *magnitudes = arena_new(c->pass->scratch, double, graph->last->position + 1);
  for_each_node (node, graph) {
    const Traits *traits = &c->traits[node->position];
    magnitudes[node->position] = traits->weight == WHOLE_WEIGHT && traits->measured ? traits->magnitude : INFINITY;
  }
  return magnitudes;
}

// A value that the reference did not see is judged by its source nodes and by its inputs.
static void infer_range(const Chooser *c, const Node *node, const SourceFacts *facts, Traits *traits) {
  // An attention's sources include its masked scores. A value that is known through views alone may have parts that
  // were not seen.
  const bool by_sources = node->op != OP_ATTENTION && facts->unfit && !magnitude_of(c->pass->options, node->outputs[0]);
  if (by_sources && !traits->unfit) {
    traits->unfit = true;
    traits->name = facts->unfit;
    traits->magnitude = facts->magnitude;
  }
  for (int i = 0; i < node->input_count && !traits->measured && !traits->unfit; ++i) {
    const Traits *input = traits_of(c, node->inputs[i]);
    if (!input->unfit || !is_too_large_for_f16(input->magnitude) || !passes_range_on(node, i)) continue;
    traits->unfit = true;
    traits->name = input->name;
    traits->magnitude = input->magnitude;
  }
}

static void look_forwards(const Chooser *c, const Node *node) {
  Traits *traits = &c->traits[node->position];
  const SourceFacts facts = source_facts_of_node(c->pass->survey, node);
  traits->precision = precision_asked(c->pass, node, &facts);
  traits->pinned = facts.pin != NULL;
  if (traits->weight) return;
  int varying = 0, statistics = 0, counts = 0;
  for (int i = 0; i < node->input_count; ++i) {
    const DType type = node->inputs[i]->type;
    if (traits_of(c, node->inputs[i])->weight || type == DTYPE_BOOL) continue;
    const Traits *input = traits_of(c, node->inputs[i]);
    const bool index = dtype_is_integer(type) && dtype_bytes(type) >= 4;
    if (index && node->op != OP_MAP) continue;
    ++varying;
    counts += index || input->counts;
    statistics += index || input->counts || input->statistic;
    traits->activation |= input->activation && !index;
  }
  traits->activation |= multiplies(node);
  traits->counts = node->op == OP_SCAN || (varying && counts == varying && !is_bounded(node) && !multiplies(node));
  traits->statistic = node->op == OP_REDUCE || (node->op == OP_MAP && varying && statistics == varying);
  if (node->outputs[0]->type == DTYPE_F32) infer_range(c, node, &facts, traits);
}

// ---- Backwards ----

static bool reads_coordinates(const Node *node) {
  if (node->op != OP_MAP) return node->op == OP_SUPPRESS;
  static const bool magnifies[SCALAR_END] = {
      [SCALAR_FLOOR] = true, [SCALAR_CEIL] = true, [SCALAR_ROUND] = true, [SCALAR_REM] = true,
      [SCALAR_SIN] = true,   [SCALAR_COS] = true,  [SCALAR_TAN] = true,   [SCALAR_BITCAST] = true};
  return magnifies[node->as.scalar] || (node->as.scalar == SCALAR_CAST && dtype_is_integer(node->outputs[0]->type));
}

// What a branch gives straight to the caller is treated as any other output is. This pass sees one graph at a time, so
// any other result of a body may have readers that need all its bits.
static bool goes_to_the_caller(const Node *output, int index) {
  const Node *owner = output->graph->owner;
  if (!owner || owner->op != OP_IF) return !owner;
  for_each_use (use, owner->outputs[index])
    if (use->node->op != OP_OUTPUT || !goes_to_the_caller(use->node, use->index)) return false;
  return true;
}

static bool reads_delicately(const Node *node, int index) {
  if (node->op == OP_ATTENTION) return index >= 3;
  if (node->op == OP_REDUCE) return node->as.reduce.kind > REDUCE_MAX;
  return node->op == OP_SOFTMAX || node->op == OP_SORT || node->op == OP_SCAN || node_is_map(node, SCALAR_EXP) ||
         node_is_opaque(node) || (node->op == OP_OUTPUT && !goes_to_the_caller(node, index));
}

static const char *node_label(const Node *node) { return node->origin.count ? node->origin.sources[0]->name : "?"; }

static Arithmetic choose_arithmetic(const Chooser *c, const Node *node) {
  const Traits *traits = &c->traits[node->position], *wide = NULL;
  bool activations = false;
  for (int i = 0; i < factor_count(node); ++i) {
    const Traits *factor = traits_of(c, node->inputs[i]);
    activations |= factor->activation;
    if (factor->counts || (factor->unfit && traits->precision == PRECISION_FP16)) wide = factor;
  }
  if (traits->precision == PRECISION_FP32) return ARITHMETIC_EXACT;
  if (traits->coordinate && !activations && !traits->pinned) return ARITHMETIC_EXACT;
  if (traits->precision == PRECISION_TF32) return ARITHMETIC_TF32;
  if (!wide || traits->pinned) return traits->precision == PRECISION_FP16 ? ARITHMETIC_F16 : ARITHMETIC_BF16;
  Reporter *reporter = c->pass->options->reporter;
  if (wide->counts)
    report_log(reporter, FERRULE_LOG_INFO, "node '%s' multiplies in TF32: it reads positions or running sums",
               node_label(node));
  else
    report_log(reporter, FERRULE_LOG_INFO, "node '%s' multiplies in TF32: its operand '%s' reaches %.3g",
               node_label(node), wide->name ? wide->name : "?", wide->magnitude);
  return ARITHMETIC_TF32;
}

static bool holds_codes(const Node *node) {
  const DType type = node->outputs[0]->type;
  return node->op == OP_QUANTIZE || (node->op != OP_MAP && (type == DTYPE_I8 || type == DTYPE_U8));
}

static bool passes_bias_on(const Node *node) {
  return node->op == OP_GATHER || node->op == OP_PAD || node_is_map(node, SCALAR_ADD) ||
         node_is_map(node, SCALAR_SUB) || node_is_map(node, SCALAR_MUL) || node_is_map(node, SCALAR_SELECT);
}

static void look_backwards(const Chooser *c, Node *node) {
  const Traits *traits = &c->traits[node->position];
  const bool product = multiplies(node);
  if (product && !node_is_8_bit(node)) node->arithmetic = choose_arithmetic(c, node);
  const bool narrow = product ? node->arithmetic >= ARITHMETIC_F16 : traits->precision >= PRECISION_FP16;
  for (int i = 0; i < node->input_count; ++i) {
    Traits *input = traits_of(c, node->inputs[i]);
    const bool factor = product && i < factor_count(node);
    const bool real = node->output_count && (dtype_is_float(node->outputs[0]->type) || holds_codes(node));
    input->reaches |= product ? factor : traits->reaches && real;
    input->operand |= factor && narrow;
    input->biases |= product ? narrow && !factor : traits->biases && passes_bias_on(node);
    input->coordinate |= reads_coordinates(node) || (traits->coordinate && real && (!product || !node->arithmetic));
    input->delicate |= reads_delicately(node, i) || (!narrow && (factor || traits->pinned));
  }
}

// ---- Storage ----

static bool is_square(const Node *node) {
  return (node_is_map(node, SCALAR_MUL) && node->inputs[0] == node->inputs[1]) || node_is_map(node, SCALAR_POW) ||
         node_is_map(node, SCALAR_EXP);
}

static DType choose_storage(const Chooser *c, const Node *node) {
  const Traits *traits = &c->traits[node->position];
  if (traits->precision < PRECISION_FP16 || !node->input_count || traits->weight || node_is_opaque(node))
    return DTYPE_F32;
  if (traits->counts || traits->coordinate || traits->delicate || node_is_8_bit(node)) return DTYPE_F32;
  const bool small_product = traits->biases && node->op == OP_MATMUL && node->arithmetic >= ARITHMETIC_F16;
  if (!traits->operand && !small_product &&
      (!traits->activation || !traits->reaches || traits->statistic || is_square(node)))
    return DTYPE_F32;
  if (traits->precision == PRECISION_BF16) return DTYPE_BF16;
  if (!traits->unfit || traits->pinned) return DTYPE_F16;
  if (traits->measured)
    report_log(c->pass->options->reporter, FERRULE_LOG_INFO,
               "tensor '%s' stays in FP32: it reaches %.3g, too %s for FP16", traits->name, traits->magnitude,
               is_too_large_for_f16(traits->magnitude) ? "large" : "small");
  return DTYPE_F32;
}

void choose_precision(Pass *pass, Graph *graph) {
  graph_number_nodes(graph);
  const Chooser c = {pass, arena_new(pass->scratch, Traits, graph->last->position + 1)};
  find_weights(&c, graph);
  for_each_node (node, graph) {
    for (int i = 0; i < node->output_count; ++i)
      if (node->outputs[i]->type == DTYPE_F32) measure(&c, node, node->outputs[i]);
  }
  prove_bounds(pass, graph, weight_magnitudes(&c, graph));
  for_each_node (node, graph) {
    if (node->output_count && node->op != OP_VIEW) look_forwards(&c, node);
  }
  for_each_node_backwards (node, graph) {
    if (node->op != OP_VIEW) look_backwards(&c, node);
  }
  for_each_node (node, graph) {
    for (int i = 0; i < node->output_count; ++i) {
      Value *value = node->outputs[i];
      if (value->type == DTYPE_F32)
        value->storage = node->op == OP_VIEW ? node->inputs[0]->storage : choose_storage(&c, node);
    }
  }
}
