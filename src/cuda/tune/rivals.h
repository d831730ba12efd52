// Timing rival kernels while the card's clock may move. At its power limit, that goes up or down by a tenth at a time.
#pragma once

// Times one of the rivals, in microseconds.
typedef double (*RivalTimer)(void *argument, int rival);

// Gives times that can be compared with one another. There is at least one rival.
void time_rivals(RivalTimer timer, void *argument, int count, double *times);
