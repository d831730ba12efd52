// Engine files. Their checksums are made right first, so that damage reaches the readers behind them.
#include "base/table.h"
#include "fuzz.h"
#include "mutate.h"

// From docs/formats.md.
enum { COUNT_AT = 12, CHECKSUM_AT = 16, SIZE_AT = 32, HEADER_BYTES = 64 };
enum { PLACE_AT = 32, CONTENT_CHECKSUM_AT = 48, ENTRY_BYTES = 64 };

static void store_digest(uint8_t *to, const uint8_t *bytes, size_t size) {
  const Digest digest = digest_of(bytes, size);
  memcpy(to, &digest, sizeof digest);
}

static void seal(uint8_t *file, uint64_t size) {
  uint32_t count;
  if (size < HEADER_BYTES) return;
  memcpy(&count, file + COUNT_AT, sizeof count);
  if (count > (size - HEADER_BYTES) / ENTRY_BYTES) return;
  uint8_t *entry = file + HEADER_BYTES;
  for (uint32_t i = 0; i < count; ++i, entry += ENTRY_BYTES) {
    uint64_t place[2]; // the offset and the size
    memcpy(place, entry + PLACE_AT, sizeof place);
    if (place[0] <= size && place[1] <= size - place[0])
      store_digest(entry + CONTENT_CHECKSUM_AT, file + place[0], place[1]);
  }
  memcpy(file + SIZE_AT, &size, sizeof size);
  store_digest(file + CHECKSUM_AT, file + SIZE_AT, (size_t)(entry - file) - SIZE_AT);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  uint8_t *file = malloc(size + 1);
  if (!file) return 0;
  seal(memcpy(file, data, size), size);
  ferrule_engine *engine;
  if (succeeded(ferrule_engine_deserialize(file, size, NULL, &engine))) {
    char *description;
    if (succeeded(ferrule_engine_describe(engine, &description))) ferrule_free(description);
    ferrule_engine_destroy(engine);
  }
  free(file);
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
  seal(data, size);
  return mutate_with(mutate_engine, data, size, room, seed);
}
