// Drives a fuzz target without libFuzzer, so that every build can: each seed file, and then a fixed series of its
// mutations.
//   fuzz_NAME MUTATIONS SEED...
#include <string.h>

#include "base/integer.h"
#include "fuzz.h"

enum { LONGEST_SEED = 1 << 20 };

static uint64_t series;

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room) {
  (void)room; // nothing here grows
  uint64_t *state = &series;
  static const uint8_t extremes[] = {0, 1, 0x7F, 0x80, 0xFF, '9', '-', '\n'};
  if (!size) return size;
  const size_t at = random_next(state) % size, from = random_next(state) % size;
  const size_t length = 1 + random_next(state) % (size_t)min_i64(12, (int64_t)(size - (at > from ? at : from)));
  switch (random_next(state) % 8) {
  case 0: memmove(bytes + at, bytes + at + length, size - at - length); return size - length;
  case 1: memmove(bytes + at, bytes + from, length); return size;
  case 2: memset(bytes + at, extremes[random_next(state) % sizeof extremes], length); return size;
  case 3: bytes[at] = extremes[random_next(state) % sizeof extremes]; return size;
  default: bytes[at] ^= (uint8_t)(1u << random_next(state) % 8); return size;
  }
}

static void replay(const uint8_t *seed, size_t seed_size, long mutations) {
  static uint8_t work[LONGEST_SEED];
  series = 0;
  for (long round = 0; round <= mutations; ++round) {
    size_t size = seed_size;
    memcpy(work, seed, size);
    for (long i = 0; round && i <= round % 3; ++i)
      size = LLVMFuzzerCustomMutator ? LLVMFuzzerCustomMutator(work, size, sizeof work, (unsigned)random_next(&series))
                                     : LLVMFuzzerMutate(work, size, sizeof work);
    // A block of the exact size, whose end a sanitizer watches.
    uint8_t *exact = malloc(size ? size : 1);
    if (!exact) abort();
    LLVMFuzzerTestOneInput(memcpy(exact, work, size), size);
    free(exact);
  }
}

int main(int count, char **arguments) {
  static uint8_t seed[LONGEST_SEED];
  for (int i = 2; i < count; ++i) {
    fprintf(stderr, "%s\n", arguments[i]);
    FILE *file = fopen(arguments[i], "rb");
    if (!file) return 1;
    const size_t size = fread(seed, 1, sizeof seed, file);
    fclose(file);
    replay(seed, size, strtol(arguments[1], NULL, 10));
  }
  return count > 2 ? 0 : 2;
}
