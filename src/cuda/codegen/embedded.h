// The device code of this folder, and ir/scalar_math.h, as the build embeds it.
#pragma once

// Parallel arrays: each file's name without its folder, and its text.
extern const char *const embedded_names[], *const embedded_texts[];
extern const int embedded_count;
