// The instructions of the portable tier, for every card from sm_75 on. The stand-in driver has a host version of this.
#pragma once

#if __CUDA_ARCH__ >= 800
// Starts copying `bytes`, at most 16, to shared memory, where the rest of the 16 become zeros. Both addresses are
// multiples of 16. CACHED keeps the data in L1 too.
template <bool CACHED> DEVICE void async_copy(u32 to, const void *from, int bytes) {
  if (CACHED)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
  else
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

// The same for data that is read once, and so should be the first to leave L2.
//
// If ptxas 13.0 can split `to` into a warp's part and a lane's, it picks an encoding without the policy's register,
// which an H100 rejects as an illegal instruction. A minimum that changes nothing keeps the address in one register.
DEVICE void async_copy_once(u32 to, const void *from, int bytes) {
  u64 policy;
  asm("min.u32 %0, %0, %1;" : "+r"(to) : "r"(~threadIdx.x));
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(bytes), "l"(policy));
}

DEVICE void async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but this thread's latest PENDING groups of copies are done.
template <int PENDING> DEVICE void async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
#endif

// Adds one to a counter that goes back to 0 after `last`, and returns what it was. It releases what the block wrote
// before its latest barrier, and acquires what the blocks that counted earlier did.
DEVICE u32 count_arrival(u32 *counter, u32 last) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last) : "memory");
  return before;
}

// (x & mask) | bits, in one instruction even where both are constants.
DEVICE u32 mask_and_set(u32 x, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// On two float16s at once.
DEVICE u32 fma_f16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE u32 mul_f16x2(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Loads four matrices of 8 rows of 16 bytes. Lane 8 * i + r gives the address of row r of matrix i, and lane l gets
// word l % 4 of row l / 4 of each; TRANSPOSE first transposes each matrix as 8 x 8 halves.
template <bool TRANSPOSE> DEVICE void load_matrices(u32 (&words)[4], u32 address) {
  if (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
}

// Each is d += A * B for a 16 x 8 tile and 32 bytes of K. Lane l has words l % 4 and l % 4 + 4 along K: of B's column
// l / 4 in b0 and b1, of A's row l / 4 in a[0] and a[2], and of the row 8 below in a[1] and a[3]. Its results are
// columns 2 * (l % 4) and the next, of those two rows. The name gives A's type, which is B's too but for mma_u8, whose
// B is signed.
#define DEFINE_MMA(type, Sum, SUM, instructions)                                                                       \
  DEVICE void mma_##type(Sum(&d)[4], const u32(&a)[4], u32 b0, u32 b1) {                                               \
    asm(instructions                                                                                                   \
        : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])                                                                   \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                               \
  }
#define MMA_PART(shape, types, d, a, b)                                                                                \
  "mma.sync.aligned." shape ".row.col." types " {" d "}, {" a "}, {" b "}, {" d "};"

#if __CUDA_ARCH__ >= 800
#define MMA_WHOLE(shape, types) MMA_PART(shape, types, "%0, %1, %2, %3", "%4, %5, %6, %7", "%8, %9")
DEFINE_MMA(f16, f32, "+f", MMA_WHOLE("m16n8k16", "f32.f16.f16.f32"))
DEFINE_MMA(bf16, f32, "+f", MMA_WHOLE("m16n8k16", "f32.bf16.bf16.f32"))
DEFINE_MMA(tf32, f32, "+f", MMA_WHOLE("m16n8k8", "f32.tf32.tf32.f32"))
DEFINE_MMA(i8, i32, "+r", MMA_WHOLE("m16n8k32", "s32.s8.s8.s32"))
DEFINE_MMA(u8, i32, "+r", MMA_WHOLE("m16n8k32", "s32.u8.s8.s32"))
#if __CUDA_ARCH__ >= 890
DEFINE_MMA(e4m3fn, f32, "+f", MMA_WHOLE("m16n8k32", "f32.e4m3.e4m3.f32"))
#endif
#else
// sm_75 has smaller shapes, whose registers are parts of these.
#define MMA_HALF(a, b) MMA_PART("m16n8k8", "f32.f16.f16.f32", "%0, %1, %2, %3", a, b)
#define MMA_QUARTERS(types)                                                                                            \
  MMA_PART("m8n8k16", types, "%0, %1", "%4", "%8")                                                                     \
  MMA_PART("m8n8k16", types, "%2, %3", "%5", "%8")                                                                     \
  MMA_PART("m8n8k16", types, "%0, %1", "%6", "%9") MMA_PART("m8n8k16", types, "%2, %3", "%7", "%9")
DEFINE_MMA(f16, f32, "+f", MMA_HALF("%4, %5", "%8") MMA_HALF("%6, %7", "%9"))
DEFINE_MMA(i8, i32, "+r", MMA_QUARTERS("s32.s8.s8.s32"))
DEFINE_MMA(u8, i32, "+r", MMA_QUARTERS("s32.u8.s8.s32"))
#endif
