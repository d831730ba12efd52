// How much enqueueV3 adds to ferrule_context_enqueue, in host time. It fails if that is more than 2 µs.
//
//   c++ -O2 -Iinclude -Ibuild/tensorrt/include bench/tensorrt_overhead.cpp -Lbuild -Lbuild/tensorrt/lib -lnvinfer
//   -lferrule && LD_LIBRARY_PATH=build ./a.out
#include <NvInfer.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "ferrule_device.h"

using namespace nvinfer1;

constexpr double kLimitMicroseconds = 2;
constexpr int kElements = 1000, kBursts = 201, kCalls = 100; // the bursts are short, so that the queue never fills

struct Logger : ILogger {
  void log(Severity severity, char const *message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
};

static void require(bool holds) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", ferrule_last_error());
  std::exit(2);
}

static IHostMemory *buildRelu(ILogger &logger) {
  std::unique_ptr<IBuilder> const builder(createInferBuilder(logger));
  std::unique_ptr<INetworkDefinition> const network(builder->createNetworkV2(0));
  std::unique_ptr<IBuilderConfig> const config(builder->createBuilderConfig());
  ITensor *x = network->addInput("x", DataType::kFLOAT, Dims2(1, kElements));
  ITensor *y = network->addActivation(*x, ActivationType::kRELU)->getOutput(0);
  y->setName("y");
  network->markOutput(*y);
  return builder->buildSerializedNetwork(*network, *config);
}

template <typename Call> static double microseconds(Call call, void *stream) {
  auto const start = std::chrono::steady_clock::now();
  for (int i = 0; i < kCalls; ++i) require(call());
  std::chrono::duration<double, std::micro> const taken = std::chrono::steady_clock::now() - start;
  require(!ferrule_stream_wait(stream));
  return taken.count() / kCalls;
}

static double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

int main() {
  Logger logger;
  void *stream, *x, *y;
  require(!ferrule_device_enter(0) && !ferrule_stream_create(&stream));
  require(!ferrule_device_allocate(kElements * sizeof(float), &x));
  require(!ferrule_device_allocate(kElements * sizeof(float), &y));
  std::vector<float> const zeros(kElements);
  require(!ferrule_device_copy(x, FERRULE_ON_DEVICE, zeros.data(), FERRULE_ON_HOST, kElements * sizeof(float), stream));
  std::unique_ptr<IHostMemory> const plan(buildRelu(logger));
  require(plan != nullptr);

  std::unique_ptr<IRuntime> const runtime(createInferRuntime(logger));
  std::unique_ptr<ICudaEngine> const engine(runtime->deserializeCudaEngine(plan->data(), plan->size()));
  require(engine != nullptr);
  std::unique_ptr<IExecutionContext> const context(engine->createExecutionContext());
  require(context && context->setTensorAddress("x", x) && context->setTensorAddress("y", y));

  ferrule_engine *ownEngine;
  ferrule_context *own;
  require(!ferrule_engine_deserialize(plan->data(), plan->size(), nullptr, &ownEngine));
  require(!ferrule_context_create(ownEngine, &own));
  require(!ferrule_context_set_address(own, "x", x) && !ferrule_context_set_address(own, "y", y));

  std::vector<double> bare, wrapped;
  for (int burst = 0; burst < kBursts; ++burst) {
    bare.push_back(microseconds([&] { return !ferrule_context_enqueue(own, stream); }, stream));
    wrapped.push_back(microseconds([&] { return context->enqueueV3(static_cast<cudaStream_t>(stream)); }, stream));
  }
  ferrule_context_destroy(own);
  ferrule_engine_destroy(ownEngine);
  double const added = median(wrapped) - median(bare);
  std::printf("ferrule_context_enqueue %.2f µs, enqueueV3 %+.2f µs\n", median(bare), added);
  return added > kLimitMicroseconds;
}
