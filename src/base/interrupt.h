// Stopping long work at the caller's request. Each thread has its own callback: see ferrule_set_interrupt.
#pragma once

#include "base/error.h"

// `interrupt` may be NULL.
void interrupt_set(ferrule_interrupt_fn interrupt, void *user);

// Fails with FERRULE_CANCELLED if the thread's callback asks for that. It is cheap enough for any loop's body.
void interrupt_poll(void);
