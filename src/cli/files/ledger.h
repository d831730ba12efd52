// The files that a command reads and writes. No output may be an input of the command, or another of its outputs, under
// any name or link. Each is entered before the work starts, so that a refusal loses nothing.
#pragma once

#include "cli/settings.h"

// Enters the files that the flags name outright, and refuses an output that could not be written.
void ledger_open(Settings *settings);

// A folder stands for the files in it.
void ledger_read(const Settings *settings, const char *path);
void ledger_read_model(const Settings *settings, const ferrule_model *model);

// For outputs whose names depend on the inputs.
void ledger_write(const Settings *settings, const char *flag, const char *path);
