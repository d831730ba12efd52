#include "base/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/interrupt.h"

enum { MOST_THREADS = 256, YIELDS_BEFORE_SLEEP = 200 };

typedef struct Job {
  struct Job *next;
  void (*body)(void *, int64_t);
  void *argument;
  int64_t count;
  atomic_llong claimed;
  atomic_int helpers;
  atomic_bool failed;
  Error error;
} Job;

// Workers start on first use and last as long as the process; the library is linked so that it is never unloaded.
static struct {
  pthread_mutex_t lock;
  pthread_cond_t posted, left;
  Job *jobs;
  atomic_uint posts;
  int workers, width;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER, .left = PTHREAD_COND_INITIALIZER};

static void forget_workers_after_fork(void) {
  pthread_mutex_init(&pool.lock, NULL);
  pthread_cond_init(&pool.posted, NULL);
  pthread_cond_init(&pool.left, NULL);
  pool.jobs = NULL;
  pool.workers = 0;
}

static void measure_width(void) {
  cpu_set_t allowed;
  const char *asked = getenv("FERRULE_THREADS");
  long width = asked ? strtol(asked, NULL, 10) : 0;
  if (width < 1) width = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
  pool.width = width > MOST_THREADS ? MOST_THREADS : (int)width;
  pthread_atfork(NULL, NULL, forget_workers_after_fork);
}

int parallel_width(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, measure_width);
  return pool.width;
}

static void run_items(void *argument) {
  Job *job = argument;
  for (int64_t i; (i = atomic_fetch_add(&job->claimed, 1)) < job->count;) {
    interrupt_poll();
    job->body(job->argument, i);
  }
}

static void take_part(Job *job) {
  Error error;
  if (attempt(run_items, job, &error)) return;
  job->claimed = job->count;
  if (!atomic_exchange(&job->failed, true)) job->error = error;
}

// Called with the lock held. Loops tend to come in bursts, so a worker looks for a while before it sleeps.
static void await_post(void) {
  const unsigned seen = pool.posts;
  pthread_mutex_unlock(&pool.lock);
  for (int i = 0; i < YIELDS_BEFORE_SLEEP && pool.posts == seen; ++i) sched_yield();
  pthread_mutex_lock(&pool.lock);
  while (pool.posts == seen) pthread_cond_wait(&pool.posted, &pool.lock);
}

static void *work(void *unused) {
  pthread_mutex_lock(&pool.lock);
  for (;;) {
    Job *job = pool.jobs;
    while (job && job->claimed >= job->count) job = job->next;
    if (!job) {
      await_post();
      continue;
    }
    ++job->helpers;
    pthread_mutex_unlock(&pool.lock);
    take_part(job);
    pthread_mutex_lock(&pool.lock);
    if (--job->helpers == 0) pthread_cond_broadcast(&pool.left);
  }
  return unused;
}

// Workers take no signals. If one cannot start, the others do its share.
static void start_workers(void) {
  if (pool.workers >= pool.width - 1) return;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; pool.workers < pool.width - 1 && !pthread_create(&thread, NULL, work, NULL); ++pool.workers)
    pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void parallel_for(int64_t count, void (*body)(void *, int64_t), void *argument) {
  if (count < 2 || parallel_width() < 2) {
    for (int64_t i = 0; i < count; ++i) {
      interrupt_poll();
      body(argument, i);
    }
    return;
  }
  Job job = {.body = body, .argument = argument, .count = count};
  pthread_mutex_lock(&pool.lock);
  start_workers();
  job.next = pool.jobs;
  pool.jobs = &job;
  ++pool.posts;
  pthread_cond_broadcast(&pool.posted);
  pthread_mutex_unlock(&pool.lock);

  take_part(&job);

  for (int i = 0; i < YIELDS_BEFORE_SLEEP && job.helpers; ++i) sched_yield();
  pthread_mutex_lock(&pool.lock);
  Job **link = &pool.jobs;
  while (*link != &job) link = &(*link)->next;
  *link = job.next;
  while (job.helpers) pthread_cond_wait(&pool.left, &pool.lock);
  pthread_mutex_unlock(&pool.lock);
  if (job.failed) fail(job.error.status, "%s", job.error.message);
}
