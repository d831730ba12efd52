// Files as memory. A plain mapping follows its file: if someone rewrites that, the bytes change, and reading past the
// new end kills the process. So a small file is copied. A large one is mapped under a read lease, which makes the
// kernel hold back any writer and tell us. Our watcher thread then swaps the mapping for a copy, and lets the writer go
// on.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

// Each lease keeps a descriptor open. The notice is a signal that does nothing by default, sent to the watcher alone.
enum { SMALLEST_MAPPED = 8 << 20, MOST_LEASES = 128, NOTICE = SIGURG };

typedef struct Lease {
  void *address; // NULL if this record is free
  size_t size;
  int descriptor;
} Lease;

static struct {
  pthread_mutex_t lock;
  pid_t watcher; // its thread's id, or 0
  sem_t started;
  Lease all[MOST_LEASES];
} leases = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void end_lease(Lease *lease) {
  fcntl(lease->descriptor, F_SETLEASE, F_UNLCK);
  close(lease->descriptor);
  *lease = (Lease){0};
}

static void *anonymous_memory(size_t size) {
  return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void replace_with_copy(Lease *lease) {
  void *copy = anonymous_memory(lease->size);
  if (copy == MAP_FAILED) return; // the writer then waits until the file is closed, or the lease times out
  memcpy(copy, lease->address, lease->size);
  if (mremap(copy, lease->size, lease->size, MREMAP_MAYMOVE | MREMAP_FIXED, lease->address) == MAP_FAILED)
    munmap(copy, lease->size);
  else
    end_lease(lease);
}

static void *watch(void *unused) {
  sigset_t notice;
  sigemptyset(&notice);
  sigaddset(&notice, NOTICE);
  leases.watcher = gettid();
  sem_post(&leases.started);
  for (;;) {
    sigwaitinfo(&notice, NULL);
    pthread_mutex_lock(&leases.lock);
    for (Lease *lease = leases.all; lease < leases.all + MOST_LEASES; ++lease)
      if (lease->address && fcntl(lease->descriptor, F_GETLEASE) != F_RDLCK) replace_with_copy(lease);
    pthread_mutex_unlock(&leases.lock);
  }
  return unused;
}

// Returns a descriptor of its own for the file, with a lease on it, or -1. Only a file's owner gets one, on a local
// file system, while nobody has it open for writing. The lock is held.
static int take_lease(int descriptor) {
  if (!leases.watcher) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    sem_init(&leases.started, 0, 0);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool running = !pthread_create(&thread, NULL, watch, NULL);
    while (running && sem_wait(&leases.started)) continue;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!running) return -1;
    pthread_detach(thread);
  }
  const int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (own >= 0 && !fcntl(own, F_SETSIG, NOTICE) &&
      !fcntl(own, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, leases.watcher}) && !fcntl(own, F_SETLEASE, F_RDLCK))
    return own;
  if (own >= 0) close(own);
  return -1;
}

static void lock_leases(void) { pthread_mutex_lock(&leases.lock); }
static void unlock_leases(void) { pthread_mutex_unlock(&leases.lock); }

// The leases and the watcher stay the parent's.
static void forget_leases_after_fork(void) {
  for (Lease *lease = leases.all; lease < leases.all + MOST_LEASES; ++lease)
    if (lease->address) close(lease->descriptor);
  memset(leases.all, 0, sizeof leases.all);
  leases.watcher = 0;
  unlock_leases();
}

static void prepare_for_forks(void) { pthread_atfork(lock_leases, unlock_leases, forget_leases_after_fork); }

// The lease that covers an address, or a free record for NULL. The lock is held.
static Lease *lease_at(const void *address) {
  for (Lease *lease = leases.all; lease < leases.all + MOST_LEASES; ++lease)
    if (address == lease->address || (uintptr_t)address - (uintptr_t)lease->address < lease->size) return lease;
  return NULL;
}

// NULL if there is no lease to be had.
static void *map_under_lease(int descriptor, size_t size) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, prepare_for_forks);
  lock_leases();
  Lease *lease = lease_at(NULL);
  const int own = lease ? take_lease(descriptor) : -1;
  void *address = NULL;
  if (own >= 0) {
    struct stat status;
    const bool unchanged = !fstat(own, &status) && (size_t)status.st_size == size;
    *lease = (Lease){unchanged ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, own, 0) : MAP_FAILED, size, own};
    if (lease->address == MAP_FAILED) end_lease(lease);
    address = lease->address;
  }
  unlock_leases();
  return address;
}

static void unmap(void *argument) {
  const Bytes *mapping = argument;
  lock_leases();
  Lease *lease = lease_at(mapping->data);
  if (lease) end_lease(lease);
  munmap((void *)mapping->data, mapping->size);
  unlock_leases();
}

static void read_all(int descriptor, uint8_t *to, size_t size, const char *path) {
  while (size) {
    const ssize_t got = read(descriptor, to, size);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_on_file("read", path);
    if (!got) fail(FERRULE_IO_ERROR, "cannot read %s: it is being rewritten", path);
    to += got;
    size -= (size_t)got;
  }
}

static void close_descriptor(void *descriptor) { close(*(int *)descriptor); }

Bytes file_map(Arena *arena, const char *path) {
  Bytes *mapping = arena_new(arena, Bytes, 1);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail_on_file("open", path);
  Cleanup opened;
  cleanup_push(&opened, close_descriptor, &descriptor);
  struct stat status;
  if (fstat(descriptor, &status)) fail_on_file("read", path);
  if (!S_ISREG(status.st_mode))
    fail(FERRULE_IO_ERROR, "cannot read %s: it is %s", path, S_ISDIR(status.st_mode) ? "a folder" : "not a plain file");
  const size_t size = (size_t)status.st_size;
  void *mapped = size >= SMALLEST_MAPPED ? map_under_lease(descriptor, size) : NULL;
  uint8_t *data = mapped ? mapped : arena_alloc(arena, size, 1);
  *mapping = (Bytes){data, size};
  if (mapped)
    arena_defer(arena, unmap, mapping);
  else
    read_all(descriptor, data, size, path);
  cleanup_run(&opened);
  return *mapping;
}

void file_release_pages(Bytes part) {
  if (!part.size) return;
  const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), offset = (uintptr_t)part.data % page;
  lock_leases();
  if (lease_at(part.data)) madvise((void *)(part.data - offset), part.size + offset, MADV_DONTNEED);
  unlock_leases();
}
