#include <string.h>

#include "description.h"
#include "files.h"
#include "tensor.h"

typedef struct Page {
  Pool *pool;
  List(Bytes) parts;
} Page;

static const char head[] =
    "<!DOCTYPE html>\n<html lang=\"en\"><meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width\"><style>\n"
    ":root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif; }\n"
    "table { border-collapse: collapse; }\n"
    "th, td { border-bottom: 1px solid #8884; padding: 4px 12px 4px 0; text-align: left; vertical-align: top; }\n"
    "td { white-space: pre-line; }\n"
    "thead th { position: sticky; top: 0; background: Canvas; }\n"
    "</style>\n";

static void markup(Page *page, const char *text) {
  list_add(page->pool, page->parts, (Bytes){(const uint8_t *)text, strlen(text)});
}

static void element(Page *page, const char *tag, const char *text) {
  char *escaped = pool_array(page->pool, char, 5 * strlen(text) + 1), *to = escaped;
  for (; *text; text++)
    if (*text == '<' || *text == '>' || *text == '&')
      to = stpcpy(to, *text == '<' ? "&lt;" : *text == '>' ? "&gt;" : "&amp;");
    else
      *to++ = (char)((unsigned char)*text < ' ' && *text != '\n' ? '?' : *text);
  markup(page, pool_format(page->pool, "<%s>%s</%s>", tag, escaped, tag));
}

static void row(Page *page, const char *tag, const char *const *cells) {
  markup(page, "<tr>");
  for (; *cells; cells++) element(page, tag, *cells);
  markup(page, "</tr>\n");
}

#define CELLS(...) ((const char *const[]){__VA_ARGS__, NULL})

static void begin_table(Page *page, const char *title, const char *const *headings) {
  element(page, "h2", title);
  markup(page, "<table><thead>");
  row(page, "th", headings);
  markup(page, "</thead>\n");
}

static void add_tensors(Page *page, const char *title, const json_t *tensors) {
  begin_table(page, title, CELLS("Name", "Type", "Shape"));
  for_each_json (tensor, tensors)
    row(page, "td",
        CELLS(text_of(tensor, "name"), text_of(tensor, "dtype"),
              json_shape_text(page->pool, json_object_get(tensor, "shape"))));
  markup(page, "</table>\n");
}

static void add_profiles(Page *page, const json_t *profiles) {
  Pool *pool = page->pool;
  begin_table(page, "Profiles", CELLS("Profile", "Input", "Smallest", "Tuned for", "Largest"));
  for_each_json (profile, profiles)
    for_each_json (range, profile)
      row(page, "td",
          CELLS(pool_format(pool, "%zu", profile_index), text_of(range, "name"),
                json_shape_text(pool, json_object_get(range, "min")),
                json_shape_text(pool, json_object_get(range, "opt")),
                json_shape_text(pool, json_object_get(range, "max"))));
  markup(page, "</table>\n");
}

static void add_kernels(Page *page, const json_t *kernels) {
  Pool *pool = page->pool;
  begin_table(page, "Kernels", CELLS("#", "Kernel", "Nodes", "Inputs", "Outputs", "Arithmetic", "Traffic", "Time"));
  for_each_json (kernel, kernels) {
    double time = number_of(kernel, "tuned_us");
    row(page, "td",
        CELLS(pool_format(pool, "%zu", kernel_index),
              pool_format(pool, "%s\n%s %s", text_of(kernel, "name"), text_of(kernel, "tactic"),
                          text_of(kernel, "configuration")),
              json_joined(pool, json_object_get(kernel, "nodes"), "\n"),
              json_joined(pool, json_object_get(kernel, "inputs"), "\n"),
              json_joined(pool, json_object_get(kernel, "outputs"), "\n"),
              quantity_text(pool, number_of(kernel, "operations"), "FLOP"),
              quantity_text(pool, number_of(kernel, "bytes"), "B"),
              time > 0 ? pool_format(pool, "%.1f us", time) : ""));
  }
  markup(page, "</table>\n");
}

void write_description_page(Pool *pool, const char *path, const char *title, const json_t *description) {
  Page page = {.pool = pool};
  markup(&page, head);
  element(&page, "title", title);
  element(&page, "h1", title);
  element(&page, "p",
          pool_format(pool, "%s for %s. Weights: %s. Activations: %s at the tuned shapes.",
                      text_of(description, "precision"),
                      *text_of(description, "arch") ? text_of(description, "arch") : "the CPU",
                      quantity_text(pool, number_of(description, "weight_bytes"), "B"),
                      quantity_text(pool, number_of(description, "activation_bytes"), "B")));
  element(&page, "p", text_of(json_object_get(description, "verdict"), "summary"));
  add_tensors(&page, "Inputs", json_object_get(description, "inputs"));
  add_tensors(&page, "Outputs", json_object_get(description, "outputs"));
  add_profiles(&page, json_object_get(description, "profiles"));
  add_kernels(&page, json_object_get(description, "kernels"));
  markup(&page, "</html>\n");
  file_write(pool, path, page.parts.items, page.parts.count);
}
