// One folder in the ONNX backend-test layout: model.onnx, and test_data_set_N with input_N.pb and output_N.pb.
#pragma once

#include "cli/settings.h"

// Refuses with FERRULE_CHECK_FAILED for a wrong answer, and with the library's status for what it refuses.
void test_case_run(Arena *arena, const Settings *settings, const char *folder);
