// For an input that is a shape tensor, trtexec's shape flags give its values.
#pragma once

#include "cli/subject.h"

// Takes such flags out of the subject's settings. The tuned values go to its options, and those to run with to its
// `shape_tensors`.
void trtexec_take_shape_tensors(Subject *subject);
