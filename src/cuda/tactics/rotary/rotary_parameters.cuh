// What is done to each head of a projection's queries or keys: a norm, a rotary embedding, or one after the other.
#pragma once

typedef struct RotaryParameters {
  int head;       // its elements, a multiple of 8
  int normalises; // it is divided by its root mean square, and then goes through the steps that `adjust` has
  int centres;    // its mean is subtracted before that
  // The first `rotated` elements are in pairs, and become x * cosine + partner * sine. A pair is two neighbours if
  // `interleaved`, and otherwise an element of each half.
  int rotated, interleaved;
  int negates;     // the first of a pair subtracts its partner's term
  int pair_tables; // the tables have an entry for each pair, and not for each element
  // Of interleaved pairs: those entries are every other one of the tables, from these places on, 0 or 1.
  int spaced_tables, first_cosine, first_sine;
} RotaryParameters;
