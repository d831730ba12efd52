// Reductions and scans. Sums and products are kept in 64 bits until the end.
#include <math.h>
#include <string.h>

#include "eval/kernels/kernels.h"

enum { PIECE_ELEMENTS = 2048, MOST_LANES = 256, LANES_OF_A_LINE = 32 };

ScalarOp reduction_function(Reduction kind) {
  switch (kind) {
  case REDUCE_SUM: return SCALAR_ADD;
  case REDUCE_PRODUCT: return SCALAR_MUL;
  case REDUCE_MIN: return SCALAR_MIN;
  case REDUCE_MAX: return SCALAR_MAX;
  default: ensure(kind == REDUCE_REPLACE); return SCALAR_BITCAST;
  }
}

void element_set_identity(Reduction kind, DType type, void *element) {
  double identity = kind == REDUCE_PRODUCT;
  if (kind == REDUCE_MIN) identity = dtype_is_float(type) ? INFINITY : dtype_info(type)->highest;
  if (kind == REDUCE_MAX) identity = dtype_is_float(type) ? -INFINITY : dtype_info(type)->lowest;
  element_set_double(type, element, 0, identity);
}

DType widest_alike(DType type) { return dtype_is_float(type) ? DTYPE_F64 : type == DTYPE_U64 ? DTYPE_U64 : DTYPE_I64; }

// The input is [outer, length, inner], and dense. Each lane of an accumulator sums a result of its own or, where the
// reduced elements are neighbours, a part of the one result.
typedef struct Reducing {
  char *x, *y;
  int64_t outer, length, inner, bytes, wide_bytes;
  BlockKernel widen, combine, narrow; // `widen` may be NULL
  int64_t identity;
} Reducing;

static Block fresh_lanes(const Reducing *r, int64_t *lanes, int64_t count) {
  for (int64_t i = 0; i < count; ++i) memcpy((char *)lanes + i * r->wide_bytes, &r->identity, sizeof r->identity);
  return (Block){(char *)lanes, 0, r->wide_bytes};
}

static void accumulate(const Reducing *r, Block lanes, Block from, int64_t rows, int64_t columns) {
  _Alignas(64) int64_t buffer[PIECE_ELEMENTS];
  if (!columns) return;
  const int64_t each = PIECE_ELEMENTS / columns;
  for (int64_t row = 0; row < rows; row += each) {
    const int64_t count = min_i64(each, rows - row);
    const Block piece = {from.data + row * from.pitch, from.pitch, from.step};
    const Block wide = r->widen ? (Block){(char *)buffer, columns * r->wide_bytes, r->wide_bytes} : piece;
    if (r->widen) r->widen((Block[]){wide, piece}, count, columns);
    r->combine((Block[]){lanes, lanes, wide}, count, columns);
  }
}

static void reduce_lines(void *argument, int64_t first, int64_t end) {
  const Reducing *r = argument;
  _Alignas(64) int64_t storage[LANES_OF_A_LINE];
  const int64_t rows = r->length / LANES_OF_A_LINE, pitch = LANES_OF_A_LINE * r->bytes;
  for (int64_t line = first; line < end; ++line) {
    const Block lanes = fresh_lanes(r, storage, LANES_OF_A_LINE);
    char *start = r->x + line * r->length * r->bytes;
    accumulate(r, lanes, (Block){start, pitch, r->bytes}, rows, LANES_OF_A_LINE);
    accumulate(r, lanes, (Block){start + rows * pitch, 0, r->bytes}, 1, r->length % LANES_OF_A_LINE);
    for (int64_t half = LANES_OF_A_LINE / 2; half; half /= 2)
      r->combine((Block[]){lanes, lanes, {lanes.data + half * lanes.step, 0, lanes.step}}, 1, half);
    r->narrow((Block[]){{r->y + line * r->bytes, 0, r->bytes}, lanes}, 1, 1);
  }
}

static void reduce_results(void *argument, int64_t first, int64_t end) {
  const Reducing *r = argument;
  _Alignas(64) int64_t storage[MOST_LANES];
  for (int64_t result = first, count; result < end; result += count) {
    const int64_t column = result % r->inner;
    count = min_i64(min_i64(end - result, MOST_LANES), r->inner == 1 ? MOST_LANES : r->inner - column);
    const Block from = {r->x + ((result - column) * r->length + column) * r->bytes, r->inner * r->bytes,
                        r->inner == 1 ? r->length * r->bytes : r->bytes};
    const Block lanes = fresh_lanes(r, storage, count);
    accumulate(r, lanes, from, r->length, count);
    r->narrow((Block[]){{r->y + result * r->bytes, 0, r->bytes}, lanes}, 1, count);
  }
}

// Moves kept axes that lie between reduced ones to the front of them. Returns the range that is then reduced.
static Tensor gather_reduced_axes(Tensor x, unsigned axes, int *first, int *end) {
  *first = *end = axes ? 32 - __builtin_clz(axes) : 0;
  for (int axis = *end - 1; axis >= 0; --axis) {
    if (!(axes >> axis & 1)) continue;
    --*first;
    for (int i = axis; i < *first; ++i) x = tensor_swap_axes(x, i, i + 1);
  }
  return x;
}

void kernel_reduce(Memory *memory, const Tensor *x, Reduction kind, unsigned axes, const Tensor *y) {
  int first, end;
  const Tensor arranged = gather_reduced_axes(*x, axes, &first, &end), dense = tensor_dense(memory, &arranged);
  const DType wide = kind <= REDUCE_PRODUCT ? widest_alike(x->type) : x->type;
  Reducing r = {.x = tensor_count(x) ? dense.data : y->data,
                .y = y->data,
                .outer = tensor_extent(&dense, 0, first),
                .length = tensor_extent(&dense, first, end),
                .inner = tensor_extent(&dense, end, dense.rank),
                .bytes = dtype_bytes(x->type),
                .wide_bytes = dtype_bytes(wide),
                .widen = wide == x->type ? NULL : block_cast_kernel(x->type, wide),
                .combine = block_kernel(reduction_function(kind), wide),
                .narrow = block_cast_kernel(wide, x->type)};
  element_set_identity(kind, wide, &r.identity);
  if (r.inner == 1 && r.length >= 2 * (int64_t)LANES_OF_A_LINE)
    share_out(r.outer, r.length, reduce_lines, &r);
  else // the cost is capped so that a share has enough lanes for vectors
    share_out(r.outer * r.inner, min_i64(r.length, MOST_LANES), reduce_results, &r);
}

typedef struct Scanning {
  Tensor values;
  ScanAttributes scan;
} Scanning;

#define SCAN_LINE(Type)                                                                                                \
  for (Type total = !sum, *at = (Type *)start; left; at += --left ? step : 0) {                                        \
    const Type before = total;                                                                                         \
    total = sum ? total + *at : total * *at;                                                                           \
    *at = s->scan.exclusive ? before : total;                                                                          \
  }

static void scan_lines(void *argument, int64_t first, int64_t end) {
  const Scanning *s = argument;
  const int64_t length = s->values.dims[s->scan.axis], stride = s->values.strides[s->scan.axis];
  const int64_t step = s->scan.reverse ? -stride : stride, skipped = s->scan.reverse ? (length - 1) * stride : 0;
  const bool sum = s->scan.kind == REDUCE_SUM;
  for (int64_t line = first; line < end; ++line) {
    char *start = tensor_at(&s->values, tensor_line_offset(&s->values, s->scan.axis, line) + skipped);
    int64_t left = length;
    if (s->values.type == DTYPE_F64) {
      SCAN_LINE(double)
    } else {
      SCAN_LINE(uint64_t)
    }
  }
}

void kernel_scan(Memory *memory, const Tensor *x, ScanAttributes scan, const Tensor *y) {
  Scanning s = {tensor_new(memory, widest_alike(x->type), x), scan};
  tensor_assign(&s.values, x);
  share_out(tensor_count(x) / x->dims[scan.axis], x->dims[scan.axis], scan_lines, &s);
  tensor_assign(y, &s.values);
}
