// trtexec's --inputIOFormats and --outputIOFormats.
#pragma once

#include "cli/subject.h"

// Gives a model's tensors the types that the flag names, or checks that an engine's have them.
void trtexec_apply_formats(Subject *subject, ferrule_side side);
