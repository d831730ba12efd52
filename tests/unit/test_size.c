#include "ir/sizes/shape.h"
#include "unit.h"

static Size variable(SizePool *pool, int64_t min, int64_t max) {
  return size_of_atom(symbol_create(pool, "x", min, max, false));
}

static void equal_polynomials_are_the_same(Arena *arena) {
  SizePool *pool = size_pool_create(arena);
  const Size n = variable(pool, 1, 64), s = variable(pool, 1, 512);
  assert_true(size_same(size_mul(size_add(n, s), size_sub(n, s)), size_sub(size_mul(n, n), size_mul(s, s))));
  assert_true(size_same(size_div(size_times(size_mul(n, s), 768), size_times(n, 64)), size_times(s, 12)));
  assert_true(size_same(size_div(size_div(s, size_of(2)), size_of(2)), size_div(s, size_of(4))));
  assert_true(size_same(size_div(size_mul(n, size_plus(s, 1)), size_plus(s, 1)), n));
  assert_true(size_same(size_min(s, size_of(INT64_MAX)), s));
  assert_true(size_proves_le(s, size_mul(n, s)));
  assert_true(size_proves_le(size_times(size_div(s, size_of(3)), 3), s));
  assert_false(size_proves_le(n, s));
}

// Grows random expressions beside their plain values: simplification and bounds must never disagree with those.
static void simplification_keeps_values(Arena *arena) {
  uint64_t seed = 1;
  for (int round = 0; round < 3000; ++round) {
    SizePool *pool = size_pool_create(arena);
    Bindings *bindings = bindings_create(arena);
    Size sizes[14];
    int64_t values[14];
    for (int i = 0; i < 6; ++i) {
      const int64_t min = (int64_t)(random_next(&seed) % 6) - 2, span = 1 + (int64_t)(random_next(&seed) % 9);
      values[i] = min + (int64_t)(random_next(&seed) % (uint64_t)(span + 1));
      sizes[i] = i < 3 ? variable(pool, min, min + span) : size_of(values[i]);
      if (i < 3) bindings_set(bindings, size_as_symbol(sizes[i]), values[i]);
    }
    for (int i = 6; i < 14; ++i) {
      const uint64_t l = random_next(&seed) % (uint64_t)i, r = random_next(&seed) % (uint64_t)i;
      const int64_t a = values[l], b = values[r];
      const bool small = a * a < 10000 && b * b < 10000;
      switch (b && small ? random_next(&seed) % 9 : 0) {
      case 0: sizes[i] = size_sub(sizes[l], sizes[r]), values[i] = a - b; break;
      case 1: sizes[i] = size_add(sizes[l], sizes[r]), values[i] = a + b; break;
      case 2: sizes[i] = size_mul(sizes[l], sizes[r]), values[i] = a * b; break;
      case 3: sizes[i] = size_div(sizes[l], sizes[r]), values[i] = floor_div(a, b); break;
      case 4: sizes[i] = size_mod(sizes[l], sizes[r]), values[i] = a - b * floor_div(a, b); break;
      case 5: sizes[i] = size_min(sizes[l], sizes[r]), values[i] = min_i64(a, b); break;
      case 6: sizes[i] = size_max(sizes[l], sizes[r]), values[i] = max_i64(a, b); break;
      case 7: sizes[i] = size_less(sizes[l], sizes[r]), values[i] = a < b; break;
      default: sizes[i] = size_equal(sizes[l], sizes[r]), values[i] = a == b; break;
      }
      assert_int_equal(size_eval(sizes[i], bindings), values[i]);
      assert_true(size_lower_bound(sizes[i]) <= values[i] && values[i] <= size_upper_bound(sizes[i]));
      if (size_proves_le(sizes[l], sizes[i])) assert_true(a <= values[i]);
    }
  }
}

static void walks_compose_through_a_layout(Arena *arena) {
  SizePool *pool = size_pool_create(arena);
  const Size n = variable(pool, 1, 8), h = variable(pool, 1, 50), c = size_of(64), one = size_of(1);
  const Shape image = SHAPE(n, c, h, h), tokens = SHAPE(n, size_mul(h, h), c);
  const Strided channels_last = {.strides = {size_mul(c, size_mul(h, h)), one, size_mul(c, h), c}};
  const Strided flatten_and_swap = {.strides = {size_mul(c, size_mul(h, h)), one, size_mul(h, h)}};
  Strided both;
  assert_true(strided_compose(&flatten_and_swap, &tokens, &channels_last, &image, &both));
  assert_true(strided_is_dense(&both, &tokens));
  const Shape flat = SHAPE(shape_count(&image));
  assert_false(strided_compose(&(Strided){.strides = {one}}, &flat, &channels_last, &image, &both));
}

static void bind_out_of_range(void *arena) {
  bindings_set(bindings_create(arena), symbol_create(size_pool_create(arena), "batch", 1, 8, false), 9);
}

static void a_symbol_stays_in_its_range(Arena *arena) {
  assert_fails(bind_out_of_range, arena, FERRULE_INVALID_ARGUMENT, "batch is 9, outside its range of 1 to 8");
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(equal_polynomials_are_the_same), UNIT_TEST(simplification_keeps_values),
                                     UNIT_TEST(walks_compose_through_a_layout), UNIT_TEST(a_symbol_stays_in_its_range)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
