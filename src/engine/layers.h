// An engine in the terms of networks and their layers.
#pragma once

#include "engine/engine.h"

// Its account of the network that it was built from, or NULL.
static inline const json_t *engine_network(const Engine *engine) {
  return json_object_get(json_object_get(engine->about, "recipe"), "network");
}

// See ferrule_engine_describe_layers.
void engine_describe_layers(json_t *object, const Engine *engine);
