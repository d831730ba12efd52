// What programs that were compiled against an earlier ferrule.h rely on. Lines are added here, and never changed.
#include "unit.h"

#define PLACE(Type, field, offset) assert_int_equal(offsetof(Type, field), offset)

static void structures_keep_their_layout(Arena *arena) {
  (void)arena;
  assert_int_equal(sizeof(ferrule_tensor), 32); // it comes in arrays, so it cannot grow
  PLACE(ferrule_tensor, name, 0);
  PLACE(ferrule_tensor, dtype, 8);
  PLACE(ferrule_tensor, rank, 12);
  PLACE(ferrule_tensor, dims, 16);
  PLACE(ferrule_tensor, data, 24);

  PLACE(ferrule_tensor_info, struct_size, 0);
  PLACE(ferrule_tensor_info, name, 8);
  PLACE(ferrule_tensor_info, dtype, 16);
  PLACE(ferrule_tensor_info, rank, 20);
  PLACE(ferrule_tensor_info, dims, 24);
  PLACE(ferrule_tensor_info, kind, 32);

  PLACE(ferrule_timing_options, struct_size, 0);
  PLACE(ferrule_timing_options, iterations, 8);
  PLACE(ferrule_timing_options, duration_ms, 16);
  PLACE(ferrule_timing_options, warm_up_ms, 24);
  PLACE(ferrule_timing_options, transfers, 32);
  PLACE(ferrule_timing_options, no_graph, 36);
  PLACE(ferrule_timing_options, per_kernel, 40);
}

static void assert_counts_up(const int *values, int count, int first) {
  for (int i = 0; i < count; ++i) assert_int_equal(values[i], first + i);
}

#define COUNTS_UP(first, ...) assert_counts_up((int[]){__VA_ARGS__}, COUNT_OF(((int[]){__VA_ARGS__})), first)

static void enumerators_keep_their_values(Arena *arena) {
  (void)arena;
  COUNTS_UP(0, FERRULE_OK, FERRULE_INVALID_ARGUMENT, FERRULE_INVALID_MODEL, FERRULE_UNSUPPORTED, FERRULE_INVALID_ENGINE,
            FERRULE_IO_ERROR, FERRULE_OUT_OF_MEMORY, FERRULE_DEVICE_ERROR, FERRULE_CHECK_FAILED, FERRULE_CANCELLED,
            FERRULE_LIMIT_EXCEEDED, FERRULE_INTERNAL_ERROR);
  COUNTS_UP(1, FERRULE_FLOAT32, FERRULE_UINT8, FERRULE_INT8, FERRULE_UINT16, FERRULE_INT16, FERRULE_INT32,
            FERRULE_INT64);
  COUNTS_UP(9, FERRULE_BOOL, FERRULE_FLOAT16, FERRULE_FLOAT64, FERRULE_UINT32, FERRULE_UINT64);
  COUNTS_UP(16, FERRULE_BFLOAT16, FERRULE_FLOAT8_E4M3FN, FERRULE_FLOAT8_E4M3FNUZ, FERRULE_FLOAT8_E5M2,
            FERRULE_FLOAT8_E5M2FNUZ, FERRULE_UINT4, FERRULE_INT4, FERRULE_FLOAT4_E2M1, FERRULE_FLOAT8_E8M0);
  COUNTS_UP(0, FERRULE_TENSOR, FERRULE_SEQUENCE, FERRULE_OPTIONAL_TENSOR, FERRULE_OPTIONAL_SEQUENCE);
  COUNTS_UP(0, FERRULE_INPUT, FERRULE_OUTPUT);
  COUNTS_UP(2, FERRULE_DEFAULTED_INPUT);
  COUNTS_UP(1, FERRULE_LOG_WARNING, FERRULE_LOG_INFO, FERRULE_LOG_VERBOSE);
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(structures_keep_their_layout), UNIT_TEST(enumerators_keep_their_values)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
