// Checks that a module keeps the rules of ir/graph.h.
#pragma once

#include "ir/graph.h"

// Fails with FERRULE_INTERNAL_ERROR, naming the first node that breaks a rule.
void module_verify(const Module *module);
