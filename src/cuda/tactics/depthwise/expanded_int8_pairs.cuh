// The epilogues of expanded_int8.cuh round two values at a time. These overloads leave their bytes in a whole word,
// which saves masking them.
#include "epilogue.cuh"

#define BYTE_PAIR(Byte)                                                                                                \
  DEVICE Columns<Byte, 4> Byte##_columns(const f32(&values)[2]) { return {pack_##Byte(values[0], values[1], 0, 0)}; }
BYTE_PAIR(i8)
BYTE_PAIR(u8)
BYTE_PAIR(e4m3fn)
