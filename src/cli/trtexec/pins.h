// --layerPrecisions and --layerOutputTypes.
#pragma once

#include "cli/flag.h"
#include "cli/subject.h"

FlagAction trtexec_pin_layers;

// Makes library options of the pins, once all the flags are known.
void trtexec_settle_pins(Settings *settings);

// trtexec passes over a name that no layer has, and so does the build.
void trtexec_warn_of_idle_pins(const Subject *subject);
