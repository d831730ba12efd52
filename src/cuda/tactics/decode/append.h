// What the tactics that append to a cache share.
#pragma once

#include "cuda/tactic.h"

// True if the cache's next value is written where the cache lies, so that only the new rows need storing.
bool append_is_in_place(const Operand *cache, const Operand *next);
