// Trying a group's configurations on the card: each is compared with the generic kernels on seeded data, and timed.
#pragma once

#include "cuda/tactic.h"

typedef struct Trial Trial;

// Set-up, without the card: create, add each configuration, compile trial_backend's sources, and then load. The group
// must not be late.
Trial *trial_create(Backend *backend, Arena *arena, const Group *group);
int trial_add(Trial *trial, const Configuration *configuration);
Backend *trial_backend(Trial *trial);
const Block *trial_steps(const Trial *trial, int entry);

// What these two put on the card lasts as long as their arena.
void trial_load(Trial *trial, Arena *arena);
void trial_prepare(Trial *trial, Arena *arena, Bindings *shapes);

bool trial_check(Trial *trial, int entry);
// Microseconds for one run, of which `estimate` is a guess.
double trial_time(Trial *trial, int entry, double estimate, int replays);
// What a candidate will lose in a long run, by drawing power that a trial is too short to run out of.
double trial_power_microseconds(const Candidate *candidate);
