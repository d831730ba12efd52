// The command line fails as the library does, with fail() and attempt(). It has its own copy of them, so a failure
// never unwinds through the library's frames, and a callback must run its own attempt.
#pragma once

#include "base/arena.h"

// The status of a failure for which the arguments are at fault, and not a file. The library never returns it.
#define BAD_USAGE ((ferrule_status)1000)

#define refuse(...) fail(FERRULE_INVALID_ARGUMENT, __VA_ARGS__)
#define refuse_usage(...) fail(BAD_USAGE, __VA_ARGS__)

// Fails with the library's message unless `status` is FERRULE_OK. check_file puts `path` before the message.
void check(ferrule_status status);
void check_file(ferrule_status status, const char *path);
