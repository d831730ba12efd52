// The table of targets, and what it lets the tactics offer.
#include "unit.h"

#include <math.h>

#include "cuda/cuda.h"

static void peaks_match_the_data_sheets(Arena *arena) {
  (void)arena;
  const struct {
    int arch;
    DType type;
    double teraflops;
  } sheets[] = {{75, DTYPE_F16, 65},  {75, DTYPE_F32, 8.1}, {75, DTYPE_BF16, 8.1},       {80, DTYPE_NONE, 19.5},
                {80, DTYPE_F32, 156}, {80, DTYPE_I8, 624},  {90, DTYPE_F8_E4M3FN, 1979}, {90, DTYPE_BF16, 989}};
  for (int i = 0; i < COUNT_OF(sheets); ++i) {
    const Target target = target_typical(sheets[i].arch);
    assert_true(fabs(target_peak_operations(&target, sheets[i].type) / 1e12 / sheets[i].teraflops - 1) < 0.01);
  }
}

static void an_unlisted_architecture_gets_only_what_is_safe(Arena *arena) {
  (void)arena;
  const Target after_hopper = target_typical(91), after_orin = target_typical(88);
  assert_int_equal(after_hopper.arch, 91);
  assert_true(after_hopper.dependent_launch && !after_hopper.wgmma);
  assert_int_equal(after_orin.block_shared_bytes, 99 << 10);
  assert_false(target_multiplies(&after_orin, DTYPE_F8_E4M3FN));
}

static void abilities_follow_the_target_the_tier_and_the_disabled_tactics(Arena *arena) {
  (void)arena;
  assert_int_equal(cuda_abilities(&(CudaOptions){.arch = 90}),
                   ABILITY_STEM | ABILITY_INT8 | ABILITY_FP8 | ABILITY_FP8_ATTENTION | ABILITY_GATED_CODES);
  assert_int_equal(cuda_abilities(&(CudaOptions){.arch = 90, .tier = TIER_GENERIC}), 0);
  assert_false(cuda_abilities(&(CudaOptions){.arch = 86}) & ABILITY_FP8);
  assert_false(cuda_abilities(&(CudaOptions){.arch = 89, .disabled = "mma_gemm"}) & ABILITY_INT8);
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(peaks_match_the_data_sheets),
                                     UNIT_TEST(an_unlisted_architecture_gets_only_what_is_safe),
                                     UNIT_TEST(abilities_follow_the_target_the_tier_and_the_disabled_tactics)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
