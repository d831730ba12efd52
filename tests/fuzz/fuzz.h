// A fuzz target feeds one of Ferrule's readers. A refusal is fine; a crash, a leak or an internal error is a finding.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "ferrule.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Each changes `data` in place and returns its new size. The driver has the first, which knows no format. A target may
// have the second.
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) __attribute__((weak));

// True for FERRULE_OK.
static inline int accepted(ferrule_status status, const char *message) {
  if (status != FERRULE_INTERNAL_ERROR) return status == FERRULE_OK;
  fprintf(stderr, "%s\n", message);
  abort();
}

static inline int succeeded(ferrule_status status) { return accepted(status, ferrule_last_error()); }
