// The commands. Each returns whether its checks passed, and refuses what it cannot do.
#pragma once

#include "cli/settings.h"

bool command_build(const Settings *settings);
bool command_run(const Settings *settings);
bool command_bench(const Settings *settings);
bool command_inspect(const Settings *settings);
bool command_verify(const Settings *settings);
bool command_refit(const Settings *settings);
bool command_eval(const Settings *settings);
bool command_test(const Settings *settings);
bool command_selftest(const Settings *settings);
bool command_trtexec(const Settings *settings);
