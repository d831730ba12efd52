// Samples for calibration. They may be many, so the library asks for one file at a time.
#pragma once

#include "feed.h"

bool wants_calibration(const Settings *settings);

// Makes each of the feed's items a sample of its subject.
void calibration_feed_attach(Feed *samples);
