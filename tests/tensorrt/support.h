// What the test programs share. They use Ferrule's device calls where a user's would use the CUDA runtime's.
#pragma once

#include <NvInfer.h>
#include <ferrule_device.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define EXPECT(condition) expect(static_cast<bool>(condition), #condition, __FILE__, __LINE__)

inline void expect(bool holds, char const *text, char const *file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: not true: %s\n", file, line, text);
  std::exit(1);
}

using Floats = std::vector<float>;

inline void upload(void *address, Floats const &values, cudaStream_t stream = nullptr) {
  EXPECT(!ferrule_device_copy(address, FERRULE_ON_DEVICE, values.data(), FERRULE_ON_HOST, values.size() * 4, stream));
  EXPECT(!ferrule_stream_wait(stream));
}

inline Floats download(void const *address, size_t count, cudaStream_t stream = nullptr) {
  Floats values(count);
  EXPECT(!ferrule_device_copy(values.data(), FERRULE_ON_HOST, address, FERRULE_ON_DEVICE, count * 4, stream));
  EXPECT(!ferrule_stream_wait(stream));
  return values;
}
