// --samples, read one file at a time as the library asks for them.
#pragma once

#include "cli/files/feed.h"

// Makes the feed the source of the subject's samples. Their batches need not be the model's.
void sample_feed_attach(Feed *samples);
