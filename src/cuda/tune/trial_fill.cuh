// Fills a buffer with seeded multiples of 1/16 between -1 and 1, which every float type holds exactly; with numbers
// below INTEGERS if it holds integers.
KERNEL(256, 1) {
  await_predecessors();
  for (i64 i = blockIdx.x * 256 + threadIdx.x; i < args.count; i += gridDim.x * 256) {
    u32 hash = ((u32)i + args.seed * 0x632BE5ABu) * 0x9E3779B1u;
    hash = (hash ^ hash >> 15) * 0x85EBCA6Bu;
    hash ^= hash >> 13;
    args.to[i] = ENCODE(INTEGERS ? (f32)(hash % max(INTEGERS, 1)) : ((int)(hash % 33) - 16) / 16.f);
  }
}
