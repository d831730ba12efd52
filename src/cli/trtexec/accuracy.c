#include "cli/trtexec/accuracy.h"

#include <math.h>

#include "cli/commands/compare.h"
#include "cli/terminal.h"

static const double default_tolerance = 1e-5;

// NaN if an element is, but for l0, where that counts as outside the tolerance.
static double loss_of(const char *algorithm, const ferrule_tensor *output, const ferrule_tensor *expected,
                      Tolerance tolerance) {
  const size_t count = tensor_count(output);
  double outside = 0, gaps = 0, squares = 0, largest = 0, product = 0, powers[2] = {0};
  for (size_t i = 0; i < count; i++) {
    const double a = (double)tensor_get(output, i), b = (double)tensor_get(expected, i), gap = a == b ? 0 : fabs(a - b);
    outside += gap != 0 && !(isfinite(gap) && gap <= tolerance.absolute + tolerance.relative * fabs(b));
    gaps += gap, squares += gap * gap, largest = fmax(largest, gap);
    product += a * b, powers[0] += a * a, powers[1] += b * b;
  }
  if (gaps == 0) return 0;
  if (!strcmp(algorithm, "lInf")) return isnan(gaps) ? gaps : largest;
  if (!strcmp(algorithm, "cos")) return 1 - product / sqrt(powers[0] * powers[1]);
  return (!strcmp(algorithm, "l0") ? outside : !strcmp(algorithm, "l1") ? gaps : squares) / (double)count;
}

bool trtexec_is_accurate(const Settings *settings, const ferrule_tensor *output, const ferrule_tensor *expected) {
  const Tolerance tolerance = {settings->rtol >= 0 ? settings->rtol : default_tolerance,
                               settings->atol >= 0 ? settings->atol : default_tolerance};
  const char *algorithm = settings->trtexec.accuracy_algorithm ? settings->trtexec.accuracy_algorithm : "l0";
  const double threshold = settings->trtexec.accuracy_threshold;
  const char *difference = NULL;
  if (threshold > 0) {
    const double loss = loss_of(algorithm, output, expected, tolerance);
    print_line("Accuracy loss for tensor %s: %g (%s)", output->name, loss, algorithm);
    if (!(loss < threshold))
      difference = arena_printf(settings->arena, "'%s' has an accuracy loss of %g, which is not below %g", output->name,
                                loss, threshold);
  } else {
    difference = compare_tensors(settings->arena, output, expected, tolerance);
  }
  if (difference)
    print_error(difference);
  else
    print_line("Output %s matches its reference.", expected->name);
  return !difference;
}
