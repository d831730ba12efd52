// Samples for calibration. They may be many, so the library asks for one file at a time.
#pragma once

#include "cli/files/feed.h"

// True if the subject is to be calibrated, or is an engine that was.
bool is_calibrated(const Subject *subject);

// Makes each of the feed's items a sample of its subject.
void calibration_feed_attach(Feed *samples);
