#include "plan/lifetime.h"

#include "plan/order.h"
#include "plan/walk.h"

typedef struct Loop {
  Lifetime span;
  const struct Loop *outer;
} Loop;

typedef struct Usage {
  const Loop *first_loop, *last_loop; // the innermost round its first and its last use
  bool carried;                       // its first use may not replace what an earlier trip left in it
} Usage;

typedef struct LifetimeWalk {
  Arena *arena;
  Lifetime *lifetimes;
  Usage *usages;
  int now;
  int busy_until; // the last step that may run at the same time as the present one, or 0
  const Loop *loop;
  bool conditional; // within a loop, in a branch that only some trips may take
} LifetimeWalk;

static void note_use(void *argument, Address address, Access access) {
  const LifetimeWalk *survey = argument;
  Lifetime *lifetime = &survey->lifetimes[address.buffer];
  Usage *usage = &survey->usages[address.buffer];
  if (!lifetime->first) {
    lifetime->first = survey->now;
    usage->first_loop = survey->loop;
  }
  if (lifetime->first == survey->now)
    usage->carried |= access != ACCESS_WRITE || size_is_late(address.offset) || survey->conditional;
  lifetime->last = (int)max_i64(lifetime->last, max_i64(survey->now, survey->busy_until));
  usage->last_loop = survey->loop;
}

static void survey_block(LifetimeWalk *survey, const Block *block) {
  const bool conditional = survey->conditional;
  vec_each (item, &block->steps) {
    const Step *step = *item;
    ++survey->now;
    step_each_address(step, note_use, survey);
    if (step->kind == STEP_IF) {
      survey->conditional = conditional || (survey->loop && size_is_late(step->size));
      for (int i = 0; i < 2; ++i) survey_block(survey, &step->bodies[i]);
      survey->conditional = conditional;
    } else if (step->kind == STEP_WHILE) {
      Loop *loop = arena_new(survey->arena, Loop, 1);
      *loop = (Loop){.span.first = survey->now, .outer = survey->loop};
      survey->loop = loop;
      survey_block(survey, &step->bodies[0]);
      survey->loop = loop->outer;
      loop->span.last = survey->now;
    }
  }
}

static void cover(Lifetime *lifetime, const Loop *loop) {
  if (loop->span.first < lifetime->first) lifetime->first = loop->span.first;
  if (loop->span.last > lifetime->last) lifetime->last = loop->span.last;
}

static void count_step(void *count, Step *step) {
  (void)step;
  ++*(int *)count;
}

static void survey_main_block(LifetimeWalk *survey, const Plan *plan) {
  const int count = plan->main.steps.count, *concurrent = plan_last_concurrent(survey->arena, plan);
  int *ends = arena_new(survey->arena, int, count); // the number of the last step within each
  for (int i = 0, number = 0; i < count; ends[i++] = number)
    plan_each_step(&(Block){{&plan->main.steps.items[i], 1, 1}}, count_step, &number);
  for (int i = 0; i < count; ++i) {
    survey->busy_until = concurrent[i] > i ? ends[concurrent[i]] : 0;
    survey_block(survey, &(Block){{&plan->main.steps.items[i], 1, 1}});
  }
}

Lifetime *plan_lifetimes(Arena *arena, const Plan *plan) {
  LifetimeWalk survey = {.arena = arena,
                         .lifetimes = arena_new(arena, Lifetime, plan->buffers.count),
                         .usages = arena_new(arena, Usage, plan->buffers.count)};
  survey_main_block(&survey, plan);
  for (int i = 0; i < plan->buffers.count; ++i) {
    Lifetime *lifetime = &survey.lifetimes[i];
    const Usage *usage = &survey.usages[i];
    for (const Loop *loop = usage->first_loop; loop; loop = loop->outer)
      if (usage->carried || lifetime->last > loop->span.last) cover(lifetime, loop);
    for (const Loop *loop = usage->last_loop; loop; loop = loop->outer)
      if (lifetime->first <= loop->span.first) cover(lifetime, loop);
  }
  return survey.lifetimes;
}
