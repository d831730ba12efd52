#include "cli/commands/description.h"

#include <string.h>

#include "cli/tensor.h"
#include "cli/terminal.h"

static void print_tensors(Arena *arena, const char *side, const json_t *tensors) {
  for_each_json (tensor, tensors) {
    bool plain = !strcmp(text_of(tensor, "kind"), "tensor");
    print_line("%-12s %s: %s %s%s%s", side, text_of(tensor, "name"), text_of(tensor, "dtype"),
               json_shape_text(arena, json_object_get(tensor, "shape")), plain ? "" : ", part of a value of kind ",
               plain ? "" : text_of(tensor, "kind"));
  }
}

// An extent with no limit shows as *.
static const char *largest_shape_text(Arena *arena, const json_t *extents) {
  const char *text = json_array_size(extents) ? "" : "scalar";
  for_each_json (extent, extents) {
    const long long number = json_integer_value(extent);
    text = arena_printf(arena, "%s%s%s", text, extent_index ? "x" : "",
                        number == INT32_MAX ? "*" : arena_printf(arena, "%lld", number));
  }
  return text;
}

static void print_profiles(Arena *arena, const json_t *profiles) {
  for_each_json (profile, profiles)
    for_each_json (range, profile) {
      const json_t *min = json_object_get(range, "min"), *max = json_object_get(range, "max");
      if (json_equal(min, max) && json_array_size(profiles) == 1) continue;
      print_line("Profile %-4zu %s: %s to %s, tuned for %s", profile_index, text_of(range, "name"),
                 json_shape_text(arena, min), largest_shape_text(arena, max),
                 json_shape_text(arena, json_object_get(range, "opt")));
    }
}

void print_kernels(Arena *arena, const json_t *description) {
  static const char *const lists[][2] = {{"nodes", ", "}, {"inputs", "; "}, {"outputs", "; "}};
  for_each_json (kernel, json_object_get(description, "kernels")) {
    int indent = 2 * (int)number_of(kernel, "depth");
    const char *title = text_of(kernel, "name");
    if (*text_of(kernel, "tactic")) title = arena_printf(arena, "%s  %s", title, text_of(kernel, "tactic"));
    if (*text_of(kernel, "configuration"))
      title = arena_printf(arena, "%s %s", title, text_of(kernel, "configuration"));
    if (number_of(kernel, "tuned_us") > 0)
      title = arena_printf(arena, "%s  %.1f us", title, number_of(kernel, "tuned_us"));
    if (json_is_false(json_object_get(kernel, "reached"))) title = arena_printf(arena, "%s  (for other shapes)", title);
    print_line("%4zu %*s%s", kernel_index, indent, "", title);
    for (int i = 0; i < COUNT_OF(lists); i++) {
      const char *list = json_joined(arena, json_object_get(kernel, lists[i][0]), lists[i][1]);
      if (*list) print_line("%*s%-8s %s", indent + 7, "", lists[i][0], list);
    }
  }
}

static void print_quantisation(Arena *arena, const json_t *account) {
  if (!json_is_object(account)) return;
  const char *method = text_of(account, "method"), *error = "";
  if (json_is_number(json_object_get(account, "error")))
    error = arena_printf(arena, "; error %.3g on %.0f held-out samples", number_of(account, "error"),
                         number_of(account, "held_out"));
  if (number_of(account, "max_error") > 0)
    error = arena_printf(arena, "%s, budget %g", error, number_of(account, "max_error"));
  print_line("8 bits       %.1f%% of the multiply-adds; scales from %s%s%s%s",
             100 * number_of(account, "share_in_8_bits"), text_of(account, "scales_from"), *method ? ", by " : "",
             method, error);
  for_each_json (layer, json_object_get(account, "layers"))
    if (*text_of(layer, "reason")) print_line("In floats    %s: %s", text_of(layer, "node"), text_of(layer, "reason"));
}

static void print_weight_quantisation(const json_t *account) {
  if (!json_is_object(account)) return;
  print_line("Matrices     %.1f%% in 4 bits and %.1f%% in 8, in blocks of %.0f; error %.3g on %s, budget %g",
             100 * number_of(account, "share_in_4_bits"), 100 * number_of(account, "share_in_8_bits"),
             number_of(account, "block"), number_of(account, "error"), text_of(account, "measured_on"),
             number_of(account, "max_error"));
  for_each_json (layer, json_object_get(account, "layers"))
    if (*text_of(layer, "reason"))
      print_line("%-12s %s: %s", number_of(layer, "bits") > 0 ? "In 8 bits" : "In floats", text_of(layer, "node"),
                 text_of(layer, "reason"));
}

void print_description(Arena *arena, const json_t *description) {
  bool on_gpu = *text_of(description, "arch");
  print_line("Engine       %s for %s%s, built by Ferrule %s", text_of(description, "precision"),
             on_gpu ? text_of(description, "arch") : "the CPU",
             on_gpu && json_is_true(json_object_get(description, "portable")) ? ", portable" : "",
             text_of(description, "version"));
  print_tensors(arena, "Input", json_object_get(description, "inputs"));
  print_tensors(arena, "Output", json_object_get(description, "outputs"));
  print_profiles(arena, json_object_get(description, "profiles"));
  print_line("Weights      %s", quantity_text(arena, number_of(description, "weight_bytes"), "B"));
  if (on_gpu)
    print_line("Activations  %s at the tuned shapes, %s at the far end of the ranges",
               quantity_text(arena, number_of(description, "activation_bytes"), "B"),
               quantity_text(arena, number_of(description, "max_activation_bytes"), "B"));
  print_quantisation(arena, json_object_get(description, "quantisation"));
  print_weight_quantisation(json_object_get(description, "weight_quantisation"));
  const json_t *verdict = json_object_get(description, "verdict");
  print_line("Guard        %s", text_of(verdict, "summary"));
  for_each_json (gap, json_object_get(verdict, "unchecked")) print_line("Unchecked    %s", json_string_value(gap));
  print_line("%-12s %zu", on_gpu ? "Kernels" : "Operations", json_array_size(json_object_get(description, "kernels")));
  print_kernels(arena, description);
}
