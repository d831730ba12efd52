// Allocations, copies and fills. Device memory is host memory that starts out poisoned. It ends at a page that cannot
// be touched, after a fence of up to 255 bytes; or, under AddressSanitizer, exactly.
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver/state.h"

enum { PAGE = 4096, ALIGNMENT = 256, FENCE = 0xFD, POISONED_BYTES = 64 << 20 };

typedef struct Allocation {
  u8 *start;
  size_t bytes;
  bool on_host;
} Allocation;

static void *allocations;
static const Allocation *latest, *overrun;
static long allocation_count;
static size_t device_bytes;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
static size_t fence_bytes(size_t bytes) { return SANITIZED ? 0 : round_up(bytes, ALIGNMENT) - bytes; }

static u8 *pages_take(size_t bytes) {
  void *start;
  if (SANITIZED) return posix_memalign(&start, ALIGNMENT, bytes) ? NULL : start;
  const size_t span = round_up(bytes, PAGE);
  u8 *pages = mmap(NULL, span + PAGE + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED || mprotect(pages + PAGE, span, PROT_READ | PROT_WRITE)) return NULL;
  return pages + PAGE + span - round_up(bytes, ALIGNMENT);
}

static void pages_return(u8 *start, size_t bytes) {
  if (SANITIZED)
    free(start);
  else
    munmap(start - (size_t)start % PAGE - PAGE, round_up(bytes, PAGE) + PAGE + PAGE);
}

// Ranges that overlap are equal.
static int compare_ranges(const void *left, const void *right) {
  const Allocation *a = left, *b = right;
  return ((u64)a->start >= (u64)b->start + b->bytes) - ((u64)a->start + a->bytes <= (u64)b->start);
}

static const Allocation *allocation_of(const void *start, size_t bytes) {
  const Allocation wanted = {.start = (u8 *)start, .bytes = 1};
  if (!latest || compare_ranges(&wanted, latest)) {
    Allocation **found = (Allocation **)tfind(&wanted, &allocations, compare_ranges);
    latest = found ? *found : NULL;
  }
  return latest && bytes <= latest->bytes - (size_t)(wanted.start - latest->start) ? latest : NULL;
}

bool memory_holds(const void *start, size_t bytes) { return allocation_of(start, bytes); }
long memory_allocations(void) { return allocation_count; }
size_t standin_device_bytes(void) { return device_bytes; }

static void check_fence(const void *node, VISIT visit, int depth) {
  (void)depth;
  const Allocation *allocation = *(const Allocation *const *)node;
  const size_t bytes = fence_bytes(allocation->bytes);
  u8 *fence = allocation->start + allocation->bytes;
  if ((visit != leaf && visit != postorder) || !bytes || (*fence == FENCE && !memcmp(fence, fence + 1, bytes - 1)))
    return;
  memset(fence, FENCE, bytes);
  overrun = allocation;
}

bool memory_fences_hold(const char *kernel) {
  overrun = NULL;
  twalk(allocations, check_fence);
  if (overrun) fprintf(stderr, "stand-in: kernel %s wrote past an allocation of %zu bytes\n", kernel, overrun->bytes);
  return !overrun;
}

static CudaResult take(u8 **start, size_t bytes, bool on_host) {
  TRY(check_capture_mode());
  REQUIRE(bytes, INVALID_VALUE, "an allocation of 0 bytes");
  if (bytes > card.memory_bytes - (on_host ? 0 : device_bytes) || !(*start = pages_take(bytes))) return OUT_OF_MEMORY;
  memset(*start, POISON, bytes < POISONED_BYTES ? bytes : POISONED_BYTES);
  memset(*start + bytes, FENCE, fence_bytes(bytes));
  Allocation *allocation = allocate(sizeof *allocation);
  *allocation = (Allocation){*start, bytes, on_host};
  if (!tsearch(allocation, &allocations, compare_ranges)) abort();
  ++allocation_count;
  device_bytes += on_host ? 0 : bytes;
  return DRIVER_SUCCESS;
}

static CudaResult give_back(void *start, bool on_host) {
  if (!start) return DRIVER_SUCCESS;
  TRY(check_capture_mode());
  finish_all_work();
  Allocation *allocation = (Allocation *)allocation_of(start, 1);
  REQUIRE(allocation && allocation->start == start && allocation->on_host == on_host, INVALID_VALUE,
          "%p is not the start of such an allocation", start);
  tdelete(allocation, &allocations, compare_ranges);
  latest = NULL;
  --allocation_count;
  device_bytes -= on_host ? 0 : allocation->bytes;
  pages_return(start, allocation->bytes);
  free(allocation);
  return card_status();
}

CudaResult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
  ENTER(IN_CONTEXT);
  *free_bytes = card.memory_bytes - device_bytes;
  *total_bytes = card.memory_bytes;
  return DRIVER_SUCCESS;
}

CudaResult cuMemAlloc_v2(DeviceAddress *address, size_t bytes) {
  ENTER(IN_CONTEXT);
  u8 *start = NULL;
  TRY(take(&start, bytes, false));
  *address = (DeviceAddress)start;
  return DRIVER_SUCCESS;
}

CudaResult cuMemAllocHost_v2(void **memory, size_t bytes) {
  ENTER(IN_CONTEXT);
  return take((u8 **)memory, bytes, true);
}

CudaResult cuMemFree_v2(DeviceAddress address) {
  ENTER(RELEASING);
  return give_back((void *)address, false);
}

CudaResult cuMemFreeHost(void *memory) {
  ENTER(RELEASING);
  return give_back(memory, true);
}

CudaResult memory_check(const Work *work) {
  REQUIRE(!work->to_device || memory_holds(work->to, work->bytes), INVALID_VALUE,
          "the %zu bytes to write at %p are not all in one allocation", work->bytes, work->to);
  REQUIRE(!work->from_device || memory_holds(work->from, work->bytes), INVALID_VALUE,
          "the %zu bytes to read at %p are not all in one allocation", work->bytes, work->from);
  REQUIRE(!work->from || !work->bytes ||
              compare_ranges(&(Allocation){.start = work->to, .bytes = work->bytes},
                             &(Allocation){.start = (u8 *)work->from, .bytes = work->bytes}) ||
              work->to == work->from,
          INVALID_VALUE, "the two sides of a copy overlap");
  return DRIVER_SUCCESS;
}

// Pageable memory is done with by the time the call returns. Pinned memory is not.
static CudaResult copy(Work work, CudaStream stream) {
  if (!work.bytes) return DRIVER_SUCCESS;
  work.kind = WORK_COPY;
  TRY(memory_check(&work));
  if (stream_is_capturing(stream)) return stream_submit(stream, &work);
  const bool pageable = !memory_holds(work.from, 1);
  const bool wait = !memory_holds(work.to, 1) || (pageable && work.bytes > 1 << 20);
  if (pageable && !wait) work.owned = (u8 *)work.from, work.from = NULL;
  TRY(stream_submit(stream, &work));
  return wait ? stream_finish(stream) : DRIVER_SUCCESS;
}

CudaResult cuMemcpyHtoDAsync_v2(DeviceAddress to, const void *from, size_t bytes, CudaStream stream) {
  ENTER(IN_CONTEXT);
  return copy((Work){.to = (u8 *)to, .from = from, .bytes = bytes, .to_device = true}, stream);
}

CudaResult cuMemcpyDtoHAsync_v2(void *to, DeviceAddress from, size_t bytes, CudaStream stream) {
  ENTER(IN_CONTEXT);
  return copy((Work){.to = to, .from = (u8 *)from, .bytes = bytes, .from_device = true}, stream);
}

CudaResult cuMemcpyDtoDAsync_v2(DeviceAddress to, DeviceAddress from, size_t bytes, CudaStream stream) {
  ENTER(IN_CONTEXT);
  return copy((Work){.to = (u8 *)to, .from = (u8 *)from, .bytes = bytes, .to_device = true, .from_device = true},
              stream);
}

CudaResult cuMemcpyHtoD_v2(DeviceAddress to, const void *from, size_t bytes) {
  ENTER(IN_CONTEXT);
  TRY(copy((Work){.to = (u8 *)to, .from = from, .bytes = bytes, .to_device = true}, NULL));
  return stream_finish(NULL);
}

CudaResult cuMemcpyDtoH_v2(void *to, DeviceAddress from, size_t bytes) {
  ENTER(IN_CONTEXT);
  TRY(copy((Work){.to = to, .from = (u8 *)from, .bytes = bytes, .from_device = true}, NULL));
  return stream_finish(NULL);
}

CudaResult cuMemsetD8Async(DeviceAddress to, unsigned char value, size_t bytes, CudaStream stream) {
  ENTER(IN_CONTEXT);
  if (!bytes) return DRIVER_SUCCESS;
  const Work work = {.kind = WORK_FILL, .to = (u8 *)to, .bytes = bytes, .value = value, .to_device = true};
  TRY(memory_check(&work));
  return stream_submit(stream, &work);
}
