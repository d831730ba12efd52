// Engines, as their contexts, inspectors and refitters share them.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "common.h"

namespace nvinfer1::ferrule_impl {

// An input or an output, as its network declared it.
struct Port {
  std::string name, formatText;
  bool isInput = false, holdsShape = false;
  ferrule_dtype type = FERRULE_FLOAT32;
  int32_t rank = 0; // of the engine's own tensor
  ferrule_shape shape{};
  TensorFormat format = TensorFormat::kLINEAR;
  int32_t vectorAxis = -1, components = 1;
  mutable std::atomic<bool> typeWasAsked{false};
};

struct Loaded {
  Owned<ferrule_engine, ferrule_engine_destroy> handle;
  std::atomic<int> refits{0};
  Json description;
  std::deque<Port> ports; // the inputs, and then the outputs
  int32_t maxBatch = 0;   // 0 unless the batch is implicit
  IGpuAllocator *allocator = nullptr;
  ICudaEngine const *owner = nullptr; // null once the program has deleted it

  int indexOf(char const *name) const noexcept; // -1 if there is none
  Port const &port(char const *name) const;
  ferrule_shape converted(Port const &port, ferrule_conversion conversion, ferrule_shape shape,
                          int64_t batch = 1) const;
};

// Takes the handle.
ICudaEngine *createEngine(Object const &maker, ferrule_engine *handle, IGpuAllocator *allocator);
// Another object for the same engine.
std::unique_ptr<ICudaEngine> createView(std::shared_ptr<Loaded> loaded);
std::shared_ptr<Loaded> loadedOf(ICudaEngine const &engine);

IExecutionContext *createContext(ICudaEngine const &engine, ExecutionContextAllocationStrategy strategy);

} // namespace nvinfer1::ferrule_impl
