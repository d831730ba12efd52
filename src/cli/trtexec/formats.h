// --inputIOFormats and --outputIOFormats.
#pragma once

#include "cli/subject.h"

// Of names such as fp16. The first gives 0 for an unknown one.
ferrule_dtype trtexec_type_named(const char *text, size_t length);
const char *trtexec_type_name(ferrule_dtype type);

// Has the build give the tensors those types and layouts. An engine that is already built must have them.
void trtexec_apply_formats(Subject *subject, ferrule_side side);

// Flags give shapes in the model's order, whatever the layout. The first has a loaded engine's inputs show those, and
// the second gives the engine's own shapes to those that are to run.
void trtexec_declare_inputs(Subject *subject);
void trtexec_lay_out_shapes(Subject *subject);

// The model as a network, which is then what the subject builds.
ferrule_network *trtexec_network(Subject *subject);
