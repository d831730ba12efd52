#include "cuda/codegen/kernel.h"

#include <inttypes.h>

#include "cuda/codegen/compiler.h"

KernelWriter *kernel_begin(Backend *backend, const char *name) {
  Arena *arena = backend->arena;
  KernelWriter *k = arena_new(arena, KernelWriter, 1);
  k->backend = backend;
  k->name = name;
  k->defines.arena = k->fields.arena = k->functions.arena = k->code.arena = k->known.arena = arena;
  for (int i = 0; i < 3; ++i) k->launch.grid[i] = size_of(1);
  k->launch.overlaps = backend->target.dependent_launch;
  return k;
}

void kernel_define(KernelWriter *k, const char *name, int64_t value) {
  text_printf(&k->defines, value < 0 ? "#define %s (%" PRId64 ")\n" : "#define %s %" PRId64 "\n", name, value);
}

void kernel_define_all(KernelWriter *k, const KernelConstant *constants, int count) {
  for (int i = 0; i < count; ++i) kernel_define(k, constants[i].name, constants[i].value);
}

void kernel_write_parameters(KernelWriter *k, const char *header, const char *type, const char *name, const void *ints,
                             size_t bytes) {
  text_printf(&k->functions,
              "#define HOST_AND_KERNEL static __device__ constexpr\n#include \"%s\"\nconstexpr %s %s = {", header, type,
              name);
  for (size_t i = 0; i < bytes / sizeof(int); ++i)
    text_printf(&k->functions, i ? ", %d" : "%d", ((const int *)ints)[i]);
  text_printf(&k->functions, "};\nstatic_assert(sizeof %s == %zu, \"parameters are ints\");\n\n", name, bytes);
}

const char *kernel_text(KernelWriter *k, const char *format, ...) {
  Text text = {.arena = k->backend->arena};
  va_list arguments;
  va_start(arguments, format);
  text_vprintf(&text, format, arguments);
  va_end(arguments);
  return text_string(&text);
}

static int argument_size(ArgumentKind kind) { return kind == ARGUMENT_I32 ? 4 : kind == ARGUMENT_TENSOR_MAP ? 128 : 8; }
static int argument_alignment(ArgumentKind kind) { return kind == ARGUMENT_TENSOR_MAP ? 64 : argument_size(kind); }

static const char *add_argument(KernelWriter *k, const char *name, const char *type, Argument argument) {
  const Size key[] = {size_of(argument.kind),           size_of(argument.access),
                      size_of(argument.address.buffer), size_of((int64_t)digest_of(type, strlen(type)).low),
                      argument.address.offset,          argument.value};
  const bool shared = !name && !argument.map;
  const char *expression = shared ? table_get(&k->known, key, sizeof key) : NULL;
  if (expression) return expression;
  if (!name) name = kernel_text(k, "a%d", k->launch.arguments.count);
  argument.position = (int)round_up(k->launch.argument_bytes, argument_alignment(argument.kind));
  k->launch.argument_bytes = argument.position + argument_size(argument.kind);
  vec_push(k->backend->arena, &k->launch.arguments, argument);
  text_printf(&k->fields, "  %s %s;\n", type, name);
  expression = kernel_text(k, "args.%s", name);
  if (shared) table_put(&k->known, key, sizeof key, expression);
  return expression;
}

Address placement_address(const Placement *at) {
  return (Address){at->buffer, size_times(at->walk.offset, dtype_bytes(at->type))};
}

const char *kernel_address(KernelWriter *k, const char *name, DType type, Address address, Access access) {
  const char *pointer = kernel_text(k, "%s%s *", access == ACCESS_READ ? "const " : "", device_type(type));
  return add_argument(k, name, pointer, (Argument){.kind = ARGUMENT_ADDRESS, .access = access, .address = address});
}

const char *kernel_pointer(KernelWriter *k, const char *name, const Placement *at, Access access) {
  return kernel_address(k, name, at->type, placement_address(at), access);
}

const char *kernel_weights(KernelWriter *k, const char *name, DType type, Bytes bytes) {
  return kernel_address(k, name, type, (Address){.buffer = backend_weight(k->backend, bytes.data, bytes.size)},
                        ACCESS_READ);
}

const char *kernel_int(KernelWriter *k, const char *name, Size size) {
  return add_argument(k, name, "i32", (Argument){.kind = ARGUMENT_I32, .value = size});
}

const char *kernel_long(KernelWriter *k, const char *name, Size size) {
  return add_argument(k, name, "i64", (Argument){.kind = ARGUMENT_I64, .value = size});
}

static bool is_same_symbol(const Symbol *symbol, const void *other) { return symbol == other; }

static const char *spell_atom(KernelWriter *k, const Atom *atom) {
  if (atom == k->own_symbol) return k->own_symbol_name;
  if (!size_any_symbol(size_of_atom(atom), is_same_symbol, k->own_symbol))
    return kernel_size(k, NULL, size_of_atom(atom));
  const char *a = kernel_text(k, "(i64)%s", kernel_size(k, NULL, atom->a)),
             *b = kernel_text(k, "(i64)%s", kernel_size(k, NULL, atom->b));
  if (atom->kind == ATOM_PRODUCT) return kernel_text(k, "(%s * %s)", a, b);
  if (atom->kind == ATOM_DIV)
    return kernel_text(k, "(%s / %s - (%s %% %s != 0 && (%s < 0) != (%s < 0)))", a, b, a, b, a, b);
  return kernel_text(k, "(%s %c %s ? %s : %s)", a, atom->kind == ATOM_MIN ? '<' : '>', b, a, b);
}

// The kernel computes a size that mentions its own symbol.
static const char *spell_size(KernelWriter *k, Size size) {
  const char *text = kernel_text(k, "(i64)%" PRId64, size.constant);
  for (const Term *term = size.sum->terms; term < size.sum->terms + size.sum->count; ++term) {
    text = kernel_text(k, "%s + (i64)%" PRId64, text, term->coefficient);
    for (int i = 0; i < term->degree; ++i) text = kernel_text(k, "%s * %s", text, spell_atom(k, term->factors[i]));
  }
  return kernel_text(k, "(%s)", text);
}

const char *kernel_size(KernelWriter *k, const char *name, Size size) {
  if (k->own_symbol && size_any_symbol(size, is_same_symbol, k->own_symbol)) return spell_size(k, size);
  const bool narrow = size_lower_bound(size) > INT32_MIN && size_upper_bound(size) <= INT32_MAX;
  if (!size_is_constant(size)) return (narrow ? kernel_int : kernel_long)(k, name, size);
  const char *literal = narrow ? kernel_text(k, size.constant < 0 ? "(%" PRId64 ")" : "%" PRId64, size.constant)
                               : kernel_literal(k, DTYPE_I64, &size.constant);
  if (!name) return literal;
  text_printf(&k->fields, "  static constexpr %s %s = %s;\n", narrow ? "i32" : "i64", name, literal);
  return kernel_text(k, "args.%s", name);
}

const char *kernel_tensor_map(KernelWriter *k, const char *name, const TensorMap *map, Access access) {
  const TensorMap *kept = arena_copy(k->backend->arena, map, sizeof *map);
  return add_argument(k, name, "TensorMap", (Argument){.kind = ARGUMENT_TENSOR_MAP, .access = access, .map = kept});
}

void kernel_neighbours(KernelWriter *k) {
  static const uint8_t nothing[16];
  k->neighbour_slots = arena_new(k->backend->arena, NeighbourSlots, 1);
  k->neighbour_slots->first_argument = k->launch.arguments.count;
  kernel_int(k, "backwards", size_of(0));
  for (int i = 0; i < UPCOMING_WEIGHTS; ++i) {
    kernel_weights(k, kernel_text(k, "next%d", i), DTYPE_U8, (Bytes){nothing, sizeof nothing});
    kernel_int(k, kernel_text(k, "next%d_bytes", i), size_of(0));
  }
  kernel_int(k, "next_is_large", size_of(0));
}

static int add_kernel(KernelWriter *k) {
  Backend *backend = k->backend;
  const char *text =
      kernel_text(k, "#define KERNEL_NAME %s\n%s#include \"device.cuh\"\n\nstruct Arguments {\n%s};\n\n%s%s", k->name,
                  text_string(&k->defines), text_string(&k->fields), text_string(&k->functions), text_string(&k->code));
  KernelSource *source = compiler_request(backend->compiler, k->name, text, k->least_registers);
  const int *index = table_get_pointer(&backend->kernels, source);
  if (index) return *index;
  table_put_pointer(&backend->kernels, source, arena_copy(backend->arena, &backend->sources.count, sizeof(int)));
  vec_push(backend->arena, &backend->sources, source);
  vec_push(backend->arena, &backend->plan->kernels, (Kernel){.name = source->name});
  return backend->sources.count - 1;
}

Step *kernel_finish(KernelWriter *k, Block *block, const Label *label) {
  ensure(k->launch.threads > 0 && k->launch.arguments.count > 0);
  int alignment = 4;
  vec_each (argument, &k->launch.arguments) alignment = (int)max_i64(alignment, argument_alignment(argument->kind));
  k->launch.argument_bytes = (int)round_up(k->launch.argument_bytes, alignment);
  k->launch.kernel = add_kernel(k);
  Step *step = plan_add_step(k->backend->plan, block, STEP_LAUNCH);
  step->launch = k->launch;
  step->label = label;
  if (k->neighbour_slots) table_put_pointer(&k->backend->neighbour_slots, step, k->neighbour_slots);
  if (k->reads_late) table_put_pointer(&k->backend->late_readers, step, step);
  return step;
}
