// From a plan to its sections. read.c mirrors this file, function for function.
#include "plan/format.h"

typedef struct Writer {
  Arena *arena;
  Text out;
  SizeWriter sizes;
  Table labels; // their numbers, by address
} Writer;

static void write_int(Writer *writer, int64_t value) { put_int(&writer->out, value); }
static void write_size(Writer *writer, Size size) { put_size(&writer->sizes, &writer->out, size); }

static void write_address(Writer *writer, Address address) {
  write_int(writer, address.buffer);
  write_size(writer, address.offset);
}

static void write_ports(Writer *writer, const Port *ports, int count) {
  write_int(writer, count);
  for (int i = 0; i < count; ++i) {
    put_string(&writer->out, ports[i].name);
    write_int(writer, ports[i].type);
    write_int(writer, ports[i].kind);
    write_int(writer, ports[i].shape.rank);
    for (int axis = 0; axis < ports[i].shape.rank; ++axis) write_size(writer, ports[i].shape.dims[axis]);
  }
}

static void write_state(Writer *writer, const StateLayout *state) {
  write_int(writer, state ? state->parts.count : 0);
  if (!state) return;
  vec_each (part, &state->parts) {
    const int numbers[] = {part->kind, part->input, part->output, part->axis};
    for (int i = 0; i < COUNT_OF(numbers); ++i) write_int(writer, numbers[i]);
  }
  write_size(writer, state->appended);
  write_int(writer, state->mask);
  write_int(writer, state->started);
}

static void write_signature(Writer *writer, const Signature *signature) {
  write_ports(writer, signature->inputs.items, signature->inputs.count);
  write_ports(writer, signature->outputs.items, signature->outputs.count);
  write_int(writer, signature->profiles.count);
  vec_each (profile, &signature->profiles) {
    for (int i = 0; i < signature->inputs.count; ++i) {
      const ShapeRange *range = &(*profile)[i];
      write_int(writer, range->rank);
      for (int axis = 0; axis < range->rank; ++axis) {
        write_int(writer, range->min[axis]);
        write_int(writer, range->opt[axis]);
        write_int(writer, range->max[axis]);
      }
    }
  }
  put_symbol(&writer->sizes, &writer->out, signature->run_counter);
  write_int(writer, signature->limits.count);
  vec_each (limit, &signature->limits) {
    const int64_t numbers[] = {limit->profile, limit->input, limit->axis, limit->upper, limit->asked};
    for (int i = 0; i < COUNT_OF(numbers); ++i) write_int(writer, numbers[i]);
    put_string(&writer->out, limit->reason);
  }
  write_state(writer, signature->state);
}

static void write_strings(Writer *writer, const char *const *strings, int count) {
  write_int(writer, count);
  for (int i = 0; i < count; ++i) put_string(&writer->out, strings[i]);
}

// Its number, from 1, and its content the first time.
static void write_label(Writer *writer, const Label *label) {
  const int64_t *known = label ? table_get_pointer(&writer->labels, label) : NULL;
  if (!label || known) {
    write_int(writer, known ? *known : 0);
    return;
  }
  const int64_t number = (int64_t)writer->labels.count + 1;
  table_put_pointer(&writer->labels, label, arena_copy(writer->arena, &number, sizeof number));
  write_int(writer, number);
  put_string(&writer->out, label->tactic);
  put_string(&writer->out, label->configuration);
  write_strings(writer, label->nodes.items, label->nodes.count);
  write_strings(writer, label->inputs.items, label->inputs.count);
  write_strings(writer, label->outputs.items, label->outputs.count);
  write_size(writer, label->operations);
  write_size(writer, label->bytes);
  int64_t bits;
  memcpy(&bits, &label->microseconds, sizeof bits);
  write_int(writer, bits);
}

static void write_tensor_map(Writer *writer, const TensorMap *map) {
  write_address(writer, map->base);
  write_int(writer, map->element_bytes);
  write_int(writer, map->rank);
  write_int(writer, map->round_to_tf32);
  write_int(writer, map->swizzle_bytes);
  write_int(writer, map->im2col);
  for (int axis = 0; axis < map->rank; ++axis) {
    write_size(writer, map->extents[axis]);
    if (axis) write_size(writer, map->strides[axis]);
    write_int(writer, map->element_strides[axis]);
    write_int(writer, map->box[axis]);
  }
  for (int axis = 0; map->im2col && axis < map->rank - 2; ++axis) {
    write_size(writer, map->lower_corner[axis]);
    write_size(writer, map->upper_corner[axis]);
  }
}

static void write_launch(Writer *writer, const Launch *launch) {
  write_int(writer, launch->kernel);
  for (int axis = 0; axis < 3; ++axis) write_size(writer, launch->grid[axis]);
  write_int(writer, launch->threads);
  write_int(writer, launch->shared_bytes);
  write_int(writer, launch->cluster);
  write_int(writer, launch->overlaps);
  write_int(writer, launch->cooperative);
  write_int(writer, launch->argument_bytes);
  write_int(writer, launch->arguments.count);
  vec_each (argument, &launch->arguments) {
    write_int(writer, argument->kind);
    write_int(writer, argument->position);
    if (argument->kind == ARGUMENT_I32 || argument->kind == ARGUMENT_I64) {
      write_size(writer, argument->value);
      continue;
    }
    write_int(writer, argument->access);
    if (argument->kind == ARGUMENT_ADDRESS)
      write_address(writer, argument->address);
    else
      write_tensor_map(writer, argument->map);
  }
}

static void write_attribute(Writer *writer, const ferrule_tensor *attribute) {
  int64_t bytes = dtype_bytes((DType)attribute->dtype);
  put_string(&writer->out, attribute->name);
  write_int(writer, attribute->dtype);
  write_int(writer, attribute->rank);
  for (int axis = 0; axis < attribute->rank; ++axis) {
    write_int(writer, attribute->dims[axis]);
    bytes *= attribute->dims[axis];
  }
  if (bytes) text_append(&writer->out, attribute->data, (size_t)bytes);
}

static void write_external(Writer *writer, const External *external) {
  put_string(&writer->out, external->use.domain);
  put_string(&writer->out, external->use.op_type);
  write_int(writer, external->use.version);
  write_int(writer, external->use.attributes.count);
  vec_each (attribute, &external->use.attributes) write_attribute(writer, attribute);
  write_int(writer, external->tensors.count);
  vec_each (tensor, &external->tensors) {
    write_int(writer, tensor->type);
    write_int(writer, tensor->shape.rank);
    for (int axis = 0; axis < tensor->shape.rank; ++axis) write_size(writer, tensor->shape.dims[axis]);
    write_address(writer, tensor->address);
  }
  write_int(writer, external->input_count);
}

static void write_block(Writer *writer, const Block *block);

static void write_step(Writer *writer, const Step *step) {
  const StepKind kind = step->kind;
  write_int(writer, kind);
  write_label(writer, step->label);
  write_int(writer, step->lane);
  write_int(writer, step->after.count);
  vec_each (earlier, &step->after) write_int(writer, *earlier);
  if (kind == STEP_LAUNCH) write_launch(writer, &step->launch);
  if (kind == STEP_EXTERNAL) write_external(writer, step->external);
  if (kind == STEP_COPY || kind == STEP_FILL || kind == STEP_ALLOCATE || kind == STEP_EXTERNAL || kind == STEP_SWAP)
    write_address(writer, step->to);
  if (kind == STEP_COPY || kind == STEP_READ || kind == STEP_SWAP) write_address(writer, step->from);
  if (kind == STEP_READ) write_int(writer, step->type);
  if (kind == STEP_READ || kind == STEP_BIND || kind == STEP_PROCESSORS) {
    write_int(writer, step->symbols.count);
    for (int i = 0; i < step->symbols.count; ++i) {
      put_symbol(&writer->sizes, &writer->out, step->symbols.items[i]);
      if (kind == STEP_BIND) write_size(writer, step->values.items[i]);
    }
  } else if (kind != STEP_LAUNCH) {
    write_size(writer, step->size);
  }
  if (kind == STEP_CHECK) put_string(&writer->out, step->message);
  if (kind == STEP_IF || kind == STEP_WHILE) write_block(writer, &step->bodies[0]);
  if (kind == STEP_IF) write_block(writer, &step->bodies[1]);
}

static void write_block(Writer *writer, const Block *block) {
  write_int(writer, block->steps.count);
  vec_each (step, &block->steps) write_step(writer, *step);
}

static void write_indices(Writer *writer, const int *indices, int count) {
  write_int(writer, count);
  for (int i = 0; i < count; ++i) write_int(writer, indices[i]);
}

static void write_buffers(Writer *writer, const Plan *plan) {
  write_int(writer, plan->buffers.count);
  vec_each (buffer, &plan->buffers) {
    write_int(writer, buffer->kind);
    write_int(writer, buffer->index);
    write_size(writer, buffer->bytes);
    write_indices(writer, buffer->above.items, buffer->above.count);
  }
  write_indices(writer, plan->arena_order.items, plan->arena_order.count);
}

// Writes the size, and adds the bytes to a section of their own kind.
static void write_blob(Writer *writer, Arena *arena, Section *section, Bytes blob) {
  static const uint8_t zeros[BLOB_ALIGNMENT];
  write_int(writer, (int64_t)blob.size);
  vec_push(arena, &section->content, blob);
  vec_push(arena, &section->content, (Bytes){zeros, -blob.size % BLOB_ALIGNMENT});
}

void plan_to_sections(const Plan *plan, EngineFile *file) {
  plan_validate(plan);
  Arena *scratch = arena_open();
  Writer writer = {scratch, {.arena = scratch}, size_writer_create(scratch), {.arena = scratch}};
  Section kernels = {.name = "kernels", .required = true}, weights = {.name = "weights", .required = true};
  write_int(&writer, plan->arch);
  write_signature(&writer, &plan->signature);
  write_int(&writer, plan->kernels.count);
  vec_each (kernel, &plan->kernels) {
    put_string(&writer.out, kernel->name);
    write_blob(&writer, file->arena, &kernels, kernel->cubin);
  }
  write_int(&writer, plan->weights.count);
  vec_each (weight, &plan->weights) write_blob(&writer, file->arena, &weights, *weight);
  write_buffers(&writer, plan);
  write_block(&writer, &plan->main);
  write_int(&writer, plan->faults.count);
  vec_each (fault, &plan->faults) put_string(&writer.out, *fault);

  Text whole = {.arena = file->arena};
  put_int(&whole, PLAN_VERSION);
  put_int(&whole, writer.sizes.count);
  text_append(&whole, text_string(&writer.sizes.entries), writer.sizes.entries.length);
  text_append(&whole, text_string(&writer.out), writer.out.length);
  engine_file_add(file, "plan", true, (Bytes){(const uint8_t *)whole.chars, whole.length});
  vec_push(file->arena, &file->sections, kernels);
  vec_push(file->arena, &file->sections, weights);
  arena_close(scratch);
}
