// The operator table, and the page that is made from it. Run from the root of the repository; with
// FERRULE_UPDATE_DOCS=1 it rewrites the page.
#include <stdlib.h>

#include "unit.h"

#include "base/file.h"
#include "onnx/operators/table.h"

static const char *const page_path = "docs/operators.md";

static void print_row(Text *page, const Operator *row) {
  text_printf(page, "| `%s` | ", row->name);
  if (row->domain) text_printf(page, "%s", strcmp(row->domain, "*") != 0 ? row->domain : "any domain");
  const int first = row->first_opset < OLDEST_OPSET ? OLDEST_OPSET : row->first_opset;
  const int last = row->last_opset ? row->last_opset : NEWEST_OPSET;
  if (!row->domain) text_printf(page, first < last ? "%d to %d" : "%d", first, last);
  text_printf(page, " | %s%s|\n", row->note ? row->note : "", row->note ? " " : "");
}

static Bytes generate_page(Arena *arena) {
  Text page = {.arena = arena};
  text_printf(
      &page,
      "# Operators\n\n"
      "Ferrule imports the operators below, each with the meaning that it has in the model's opset. It refuses\n"
      "opsets outside %d to %d, and the `ai.onnx.ml` and training domains. [ONNX models](onnx.md) explains types,\n"
      "shapes and what \"fixed at build time\" means.\n\n"
      "This page is generated from the operator table: `FERRULE_UPDATE_DOCS=1 build/tests/test_operator_table`.\n",
      OLDEST_OPSET, NEWEST_OPSET);
  for (const Family *family = operator_families; family->title; ++family) {
    text_printf(&page, "\n## %s\n\n| Operator | Opsets or domain | Notes |\n|---|---|---|\n", family->title);
    for (const Operator *row = family->operators; row->name; ++row) print_row(&page, row);
  }
  return (Bytes){(const uint8_t *)page.chars, page.length};
}

static void the_page_is_current(Arena *arena) {
  const Bytes page = generate_page(arena);
  if (getenv("FERRULE_UPDATE_DOCS")) file_replace(page_path, &page, 1, false);
  const Bytes stored = file_map(arena, page_path);
  if (stored.size != page.size || memcmp(stored.data, page.data, page.size) != 0)
    fail(FERRULE_CHECK_FAILED, "%s is stale: run this test with FERRULE_UPDATE_DOCS=1", page_path);
}

// Two rows that overlapped would hide each other.
static void every_row_is_found_in_all_its_opsets(Arena *arena) {
  const Table index = operator_index(arena);
  for (const Family *family = operator_families; family->title; ++family)
    for (const Operator *row = family->operators; row->name; ++row) {
      const int first = !row->domain && row->first_opset < OLDEST_OPSET ? OLDEST_OPSET : row->first_opset;
      for (int opset = first; opset <= (row->last_opset ? row->last_opset : NEWEST_OPSET); ++opset) {
        const char *reason;
        const Operator *found = operator_find(&index, row->domain ? row->domain : "", row->name, opset, &reason);
        if (row->lower ? found != row : found || reason != row->note)
          fail(FERRULE_CHECK_FAILED, "%s is not found in opset %d", row->name, opset);
      }
    }
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(the_page_is_current), UNIT_TEST(every_row_is_found_in_all_its_opsets)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
