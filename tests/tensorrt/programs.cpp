// Programs in each of TensorRT's styles, which test_tensorrt_cpp.py runs: programs NAME [FILE]. This is compiled with
// the headers of TensorRT 8 and with those of 10.
#include <NvInferPlugin.h>
#include <NvOnnxParser.h>

#include <cstring>
#include <memory>
#include <string>

#include "support.h"

using namespace nvinfer1;

namespace {

template <typename T> std::unique_ptr<T> own(T *object) {
  EXPECT(object);
  return std::unique_ptr<T>(object);
}

struct Logger : ILogger {
  std::string errors;
  void log(Severity severity, char const *message) noexcept override {
    if (severity > Severity::kERROR) return;
    std::fprintf(stderr, "%s\n", message);
    errors += message;
  }
  bool said(char const *words) {
    bool const found = errors.find(words) != std::string::npos;
    errors.clear();
    return found;
  }
} logger;

struct Buffer {
  void *address = nullptr;
  explicit Buffer(Floats const &values) {
    EXPECT(!ferrule_device_allocate(values.size() * 4, &address));
    upload(address, values);
  }
  Buffer(Buffer const &) = delete;
  ~Buffer() { ferrule_device_free(address); }
};

bool isShape(Dims const &dims, std::vector<int64_t> const &extents) {
  return dims.nbDims >= 0 && std::vector<int64_t>(dims.d, dims.d + dims.nbDims) == extents;
}

Weights weightsOf(Floats const &values) {
  return {DataType::kFLOAT, values.data(), static_cast<int64_t>(values.size())};
}

struct Build {
  std::unique_ptr<IBuilder> builder = own(createInferBuilder(logger));
  std::unique_ptr<INetworkDefinition> network;
  std::unique_ptr<IBuilderConfig> config = own(builder->createBuilderConfig());

  explicit Build(NetworkDefinitionCreationFlags flags = 1) : network(own(builder->createNetworkV2(flags))) {
    config->setBuilderOptimizationLevel(0);
  }

  // The input is "x", of 1 to 4 rows.
  void addProfile(int32_t width) {
    IOptimizationProfile *profile = builder->createOptimizationProfile();
    profile->setDimensions("x", OptProfileSelector::kMIN, Dims2(1, width));
    profile->setDimensions("x", OptProfileSelector::kOPT, Dims2(2, width));
    profile->setDimensions("x", OptProfileSelector::kMAX, Dims2(4, width));
    config->addOptimizationProfile(profile);
  }

  void parse(char const *path) {
    EXPECT(own(nvonnxparser::createParser(*network, logger))->parseFromFile(path, 0));
    addProfile(2);
  }

  void finish(ILayer *last) {
    last->getOutput(0)->setName("y");
    network->markOutput(*last->getOutput(0));
  }

  // Through its bytes.
  std::unique_ptr<ICudaEngine> engine() {
    auto const plan = own(builder->buildSerializedNetwork(*network, *config));
    network.reset();
    return own(own(createInferRuntime(logger))->deserializeCudaEngine(plan->data(), plan->size()));
  }
};

Floats inferRows(IExecutionContext &context, Floats const &rows, int32_t width) {
  EXPECT(context.setInputShape("x", Dims2(static_cast<int32_t>(rows.size()) / width, width)));
  Dims const shape = context.getTensorShape("y");
  size_t const count = static_cast<size_t>(shape.d[0]) * static_cast<size_t>(shape.d[1]);
  Buffer const x(rows), y{Floats(count)};
  EXPECT(context.setTensorAddress("x", x.address) && context.setTensorAddress("y", y.address));
  EXPECT(context.enqueueV3(nullptr));
  return download(y.address, count);
}

// ---- These parse y = relu(x) * w, where x has two columns and w is [2, 3]. ----

struct Hooks : IProfiler, IOutputAllocator {
  std::string layers;
  Buffer output{Floats(8)};
  Dims shape{};
  void reportLayerTime(char const *name, float) noexcept override { layers += name; }
  void *reallocateOutput(char const *, void *, uint64_t, uint64_t) noexcept override { return output.address; }
  void notifyShape(char const *, Dims const &dims) noexcept override { shape = dims; }
};

void namedTensors(char const *model) {
  Build build;
  build.parse(model);
  build.config->setFlag(BuilderFlag::kREFIT);
  auto const cache = own(build.config->createTimingCache(nullptr, 0));
  EXPECT(build.config->setTimingCache(*cache, false));
  auto const engine = build.engine();
  EXPECT(engine->getNbIOTensors() == 2 && engine->getTensorIOMode("y") == TensorIOMode::kOUTPUT);
  EXPECT(isShape(engine->getTensorShape("x"), {-1, 2}));
  EXPECT(isShape(engine->getProfileShape("x", 0, OptProfileSelector::kMAX), {4, 2}));
  EXPECT(std::strstr(own(engine->createEngineInspector())->getEngineInformation(LayerInformationFormat::kJSON), "mul"));

  auto const context = own(engine->createExecutionContext());
  EXPECT(inferRows(*context, {1, -1, 2, 3, 4, 5}, 2) == Floats({2, 0, 4, 9, 8, 15}));
  EXPECT(!context->setInputShape("x", Dims2(5, 2)) && logger.said("'x'"));
  EXPECT(!context->setTensorAddress("z", nullptr) && logger.said("no tensor 'z'"));

  auto const refitter = own(createInferRefitter(*engine, logger));
  Buffer const w({-1, 10});
  EXPECT(refitter->getWeightsPrototype("w").count == 2);
  EXPECT(refitter->setNamedWeights("w", {DataType::kFLOAT, w.address, 2}, TensorLocation::kDEVICE));
  EXPECT(refitter->refitCudaEngine());
  EXPECT(inferRows(*context, {1, 2}, 2) == Floats({-1, 20}));

  Hooks hooks;
  Buffer const x({3, 4});
  context->setProfiler(&hooks);
  EXPECT(context->setTensorAddress("x", x.address) && context->setOutputAllocator("y", &hooks));
  EXPECT(context->enqueueV3(nullptr) && download(hooks.output.address, 2) == Floats({-3, 40}));
  EXPECT(isShape(hooks.shape, {1, 2}) && hooks.layers.find("mul") != std::string::npos);
}

// It also adds a layer to the parsed network.
void bindings(char const *model) {
  Build build;
  build.parse(model);
  build.config->setMaxWorkspaceSize(1 << 20);
  EXPECT(static_cast<IElementWiseLayer *>(build.network->getLayer(1))->getOperation() == ElementWiseOperation::kPROD);
  ITensor &product = *build.network->getOutput(0);
  build.network->unmarkOutput(product);
  product.setName("product");
  build.finish(build.network->addUnary(product, UnaryOperation::kNEG));
  ICudaEngine *engine = build.builder->buildEngineWithConfig(*build.network, *build.config);
  EXPECT(engine && engine->getNbBindings() == 2 && engine->bindingIsInput(0) && engine->getBindingIndex("y") == 1);
  IExecutionContext *context = engine->createExecutionContext();
  EXPECT(!context->allInputDimensionsSpecified() && context->setBindingDimensions(0, Dims2(2, 2)));
  EXPECT(isShape(context->getBindingDimensions(1), {2, 2}));
  Buffer const x({1, -1, 2, 3}), y{Floats(4)};
  void *const addresses[] = {x.address, y.address};
  EXPECT(context->enqueueV2(addresses, nullptr, nullptr) && download(y.address, 4) == Floats({-2, 0, -4, -9}));
  engine->destroy(); // before its context, as programs do
  context->destroy();
}

void refusals(char const *model) {
  Build build;
  EXPECT(!own(nvonnxparser::createParser(*build.network, logger))->parse("text", 4) && logger.said("ONNX"));
  Build dla;
  dla.parse(model);
  dla.config->setDefaultDeviceType(DeviceType::kDLA);
  EXPECT(!dla.builder->buildSerializedNetwork(*dla.network, *dla.config) && logger.said("DLA"));
  EXPECT(!dla.network->markDebug(*dla.network->getInput(0)) && logger.said("markDebug is not supported"));
  EXPECT(!own(createInferRuntime(logger))->deserializeCudaEngine("ftrt0000", 8) && logger.said("TensorRT plan"));
}

// ---- These add their own layers. ----

void implicitBatch(char const *) {
  Build build(0);
  Floats const kernel{1, 2}, bias{0.5};
  ITensor *x = build.network->addInput("x", DataType::kFLOAT, Dims3(2, 1, 1));
  build.finish(build.network->addFullyConnected(*x, 1, weightsOf(kernel), weightsOf(bias)));
  build.builder->setMaxBatchSize(3);
  auto const engine = build.engine();
  EXPECT(engine->hasImplicitBatchDimension() && isShape(engine->getBindingDimensions(1), {1, 1, 1}));
  auto const context = own(engine->createExecutionContext());
  Buffer const input({1, 2, 3, 4}), output{Floats(2)};
  void *const addresses[] = {input.address, output.address};
  EXPECT(context->execute(2, addresses) && download(output.address, 2) == Floats({5.5, 11.5}));
  EXPECT(!context->execute(4, addresses) && logger.said("1 to 3"));
}

struct Calibrator : IInt8MinMaxCalibrator {
  Buffer batch{Floats{1, -3, 127, 50}};
  int batches = 0;
  std::string cache;
  int32_t getBatchSize() const noexcept override { return 1; }
  bool getBatch(void *addresses[], char const *names[], int32_t count) noexcept override {
    EXPECT(count == 1 && !std::strcmp(names[0], "x"));
    addresses[0] = batch.address;
    return ++batches < 3;
  }
  void const *readCalibrationCache(size_t &length) noexcept override { return length = cache.size(), cache.data(); }
  void writeCalibrationCache(void const *bytes, size_t length) noexcept override {
    cache.assign(static_cast<char const *>(bytes), length);
  }
};

void calibration(char const *model) {
  Calibrator calibrator;
  for (int round = 0; round < 2; ++round) {
    Build build;
    build.parse(model);
    build.config->setFlag(BuilderFlag::kINT8);
    build.config->setInt8Calibrator(&calibrator);
    EXPECT(inferRows(*own(build.engine()->createExecutionContext()), {1, 2}, 2) == Floats({2, 6}));
    EXPECT(calibrator.batches == 3 && calibrator.cache.find("\nx: 3f800000\n") != std::string::npos);
  }
  calibrator.cache.clear();
  Build spent;
  spent.parse(model);
  spent.config->setFlag(BuilderFlag::kINT8);
  spent.config->setInt8Calibrator(&calibrator);
  EXPECT(!spent.builder->buildSerializedNetwork(*spent.network, *spent.config) && logger.said("neither a cache nor"));
}

// The results of the layers are tested through Python. This shows that each call reaches its layer.
void layers(char const *) {
  Build build;
  INetworkDefinition &n = *build.network;
  Floats const ones(144, 1);
  auto const some = [&](int64_t count) { return Weights{DataType::kFLOAT, count ? ones.data() : nullptr, count}; };
  auto const floats = [&](Dims const &dims, int64_t count) -> ITensor & {
    return *n.addConstant(dims, some(count))->getOutput(0);
  };
  auto const integers = [&](Dims const &dims, std::vector<int32_t> const &values) -> ITensor & {
    return *n.addConstant(dims, {DataType::kINT32, values.data(), static_cast<int64_t>(values.size())})->getOutput(0);
  };
#define GIVES(layer, ...) EXPECT(isShape((layer)->getOutput(0)->getDimensions(), {__VA_ARGS__}))
  ITensor &x = *n.addInput("x", DataType::kFLOAT, Dims4(1, 4, 6, 6)), &unit = floats(Dims4(1, 1, 1, 1), 1);
  ITensor &pair = integers(Dims{1, {2}}, {0, 1}), &one = integers(Dims{}, {1}), &scale = floats(Dims{}, 1);
  ITensor &less = *n.addElementWise(x, unit, ElementWiseOperation::kLESS)->getOutput(0);
  ITensor &yes = *n.addElementWise(one, one, ElementWiseOperation::kEQUAL)->getOutput(0);
  ITensor *const twice[] = {&x, &x};

  IConvolutionLayer *conv = n.addConvolutionNd(x, 8, DimsHW(3, 3), some(144), some(8));
  conv->setNbGroups(2), conv->setStrideNd(DimsHW(2, 1)), conv->setPaddingNd(DimsHW(1, 0));
  GIVES(conv, 1, 8, 3, 4);
  GIVES(n.addDeconvolutionNd(x, 4, DimsHW(3, 3), some(144), some(0)), 1, 4, 8, 8);
  GIVES(n.addPoolingNd(x, PoolingType::kMAX, DimsHW(3, 3)), 1, 4, 4, 4);
  GIVES(n.addLRN(x, 3, 1, 1, 1), 1, 4, 6, 6);
  GIVES(n.addPaddingNd(x, DimsHW(1, 0), DimsHW(0, 2)), 1, 4, 7, 8);
  IResizeLayer *resize = n.addResize(x);
  resize->setScales(Floats{1, 1, 2, 2}.data(), 4), resize->setResizeMode(InterpolationMode::kLINEAR);
  GIVES(resize, 1, 4, 12, 12);
  GIVES(n.addGridSample(x, floats(Dims4(1, 3, 3, 2), 18)), 1, 4, 3, 3);
  GIVES(n.addActivation(x, ActivationType::kSIGMOID), 1, 4, 6, 6);
  GIVES(n.addParametricReLU(x, unit), 1, 4, 6, 6);
  GIVES(n.addSelect(less, x, unit), 1, 4, 6, 6);
  GIVES(n.addScaleNd(x, ScaleMode::kCHANNEL, some(6), some(6), some(0), 2), 1, 4, 6, 6);
  EXPECT(n.addCast(*n.addIdentity(x)->getOutput(0), DataType::kHALF)->getOutput(0)->getType() == DataType::kHALF);
  EXPECT(n.addAssertion(yes, "holds"));
  GIVES(n.addDequantize(*n.addQuantize(x, scale, DataType::kINT8)->getOutput(0), scale, DataType::kFLOAT), 1, 4, 6, 6);
  GIVES(n.addShape(x), 4);
  GIVES(n.addFill(Dims{1, {5}}, FillOperation::kLINSPACE), 5);
  GIVES(n.addOneHot(pair, floats(Dims{1, {2}}, 2), integers(Dims{}, {3}), 1), 2, 3);
  IShuffleLayer *shuffle = n.addShuffle(x);
  shuffle->setReshapeDimensions(Dims3(0, 4, -1)), shuffle->setSecondTranspose({{2, 0, 1}});
  GIVES(shuffle, 36, 1, 4);
  GIVES(n.addSqueeze(x, integers(Dims{1, {1}}, {0})), 4, 6, 6);
  GIVES(n.addUnsqueeze(x, pair), 1, 1, 1, 4, 6, 6);
  GIVES(n.addSlice(x, Dims4(0, 0, 0, 0), Dims4(1, 2, 3, 3), Dims4(1, 1, 2, 2)), 1, 2, 3, 3);
  GIVES(n.addConcatenation(twice, 2), 1, 8, 6, 6);
  GIVES(n.addReverseSequence(x, integers(Dims{1, {4}}, {1, 1, 1, 1})), 1, 4, 6, 6);
  GIVES(n.addGather(x, pair, 2), 1, 4, 2, 6);
  GIVES(n.addScatter(x, integers(Dims4(1, 1, 1, 1), {0}), unit, ScatterMode::kELEMENT), 1, 4, 6, 6);
  GIVES(n.addNonZero(x), 4, -1);
  GIVES(n.addReduce(x, ReduceOperation::kAVG, 12, false), 1, 4);
  GIVES(n.addSoftMax(x), 1, 4, 6, 6);
  GIVES(n.addCumulative(x, one, CumulativeOperation::kSUM, true, false), 1, 4, 6, 6);
  GIVES(n.addNormalization(x, floats(Dims4(1, 1, 1, 6), 6), floats(Dims4(1, 1, 1, 6), 6), 8), 1, 4, 6, 6);
  GIVES(n.addTopK(x, TopKOperation::kMAX, 2, 2), 1, 2, 6, 6);
  GIVES(n.addNMS(floats(Dims3(1, 3, 4), 12), floats(Dims3(1, 3, 2), 6), one), -1, 3);
  GIVES(n.addMatrixMultiply(x, MatrixOperation::kNONE, floats(Dims4(1, 1, 2, 6), 12), MatrixOperation::kTRANSPOSE), 1,
        4, 6, 2);
  GIVES(n.addEinsum(twice, 2, "abcd,abcd->ab"), 1, 4);
  GIVES(n.addAttention(x, x, x, AttentionNormalizationOp::kSOFTMAX, true), 1, 4, 6, 6);
  GIVES(n.addRotaryEmbedding(x, floats(Dims3(1, 6, 3), 18), floats(Dims3(1, 6, 3), 18), false, 0), 1, 4, 6, 6);
  GIVES(n.addKVCacheUpdate(x, floats(Dims4(1, 4, 1, 6), 24), integers(Dims{1, {1}}, {2}), KVCacheMode::kLINEAR), 1, 4,
        6, 6);

  ITensor &size = *n.addInput("size", DataType::kINT32, Dims{1, {2}}),
          &other = *n.addInput("other", DataType::kINT32, Dims{1, {2}});
  ITensor &shifted = *n.addElementWise(size, pair, ElementWiseOperation::kSUM)->getOutput(0);
  n.addShuffle(x)->setInput(1, shifted);
  n.addShuffle(other)->setInput(1, *n.addShape(other)->getOutput(0));
  EXPECT(size.isShapeTensor() && !other.isShapeTensor() && !x.isShapeTensor());

  ILoop *loop = n.addLoop();
  loop->addTripLimit(integers(Dims{}, {4}), TripLimit::kCOUNT);
  IRecurrenceLayer *sum = loop->addRecurrence(floats(Dims3(1, 6, 6), 36));
  ITensor &slice = *loop->addIterator(x, 1)->getOutput(0);
  sum->setInput(1, *n.addElementWise(*sum->getOutput(0), slice, ElementWiseOperation::kSUM)->getOutput(0));
  GIVES(loop->addLoopOutput(*sum->getOutput(0), LoopOutput::kLAST_VALUE), 1, 6, 6);
  IIfConditional *choice = n.addIfConditional();
  choice->setCondition(yes);
  ITensor &inside = *choice->addInput(x)->getOutput(0);
  GIVES(choice->addOutput(inside, *n.addUnary(inside, UnaryOperation::kNEG)->getOutput(0)), 1, 4, 6, 6);

  EXPECT(initLibNvInferPlugins(&logger, ""));
  int32_t const most = 5;
  PluginField const field("max_output_boxes", &most, PluginFieldType::kINT32, 1);
  PluginFieldCollection const fields{1, &field};
  IPluginV2 *nms = getPluginRegistry()->getPluginCreator("EfficientNMS_TRT", "1")->createPlugin("nms", &fields);
  ITensor *const detections[] = {&floats(Dims3(1, 3, 4), 12), &floats(Dims3(1, 3, 2), 6)};
  EXPECT(isShape(n.addPluginV2(detections, 2, *nms)->getOutput(1)->getDimensions(), {1, 5, 4}));
  nms->destroy();
#undef GIVES
}

#if NV_TENSORRT_MAJOR >= 10
// Those of plugins.cpp, one after another.
void plugins(char const *library) {
  EXPECT(getPluginRegistry()->loadLibrary(library));
  Build build;
  build.addProfile(1);
  ITensor *x = build.network->addInput("x", DataType::kFLOAT, Dims2(-1, 1));
  float gain = 2;
  PluginField const field("gain", &gain, PluginFieldType::kFLOAT32, 1);
  PluginFieldCollection const fields{1, &field};
  for (char const *name : {"Batched", "Dynamic"}) {
    IPluginV2 *plugin = getPluginRegistry()->getPluginCreator(name, "1")->createPlugin(name, &fields);
    x = build.network->addPluginV2(&x, 1, *plugin)->getOutput(0);
    plugin->destroy();
    ++gain;
  }
  auto *creator = static_cast<IPluginCreatorV3One *>(getPluginRegistry()->getCreator("Third", "1"));
  build.finish(
      build.network->addPluginV3(&x, 1, nullptr, 0, *own(creator->createPlugin("", &fields, TensorRTPhase::kBUILD))));
  EXPECT(isShape(build.network->getOutput(0)->getDimensions(), {-1, 8}));
  auto const context = own(build.engine()->createExecutionContext());
  EXPECT(inferRows(*context, {1}, 1) == Floats(8, 24));
  Floats const y = inferRows(*context, {1, 2, 3}, 1);
  EXPECT(y.size() == 24 && y[7] == 24 && y[8] == 48 && y[23] == 72);
}
#endif

} // namespace

int main(int count, char **arguments) {
  struct Program {
    char const *name;
    void (*run)(char const *);
  };
  Program const programs[] = {
    {"named_tensors", namedTensors},
    {"bindings", bindings},
    {"refusals", refusals},
    {"implicit_batch", implicitBatch},
    {"calibration", calibration},
    {"layers", layers},
#if NV_TENSORRT_MAJOR >= 10
    {"plugins", plugins},
#endif
  };
  EXPECT(count > 1 && !ferrule_device_enter(0));
  for (Program const &program : programs) {
    if (std::strcmp(program.name, arguments[1]) != 0) continue;
    program.run(arguments[2]);
    ferrule_device_leave();
    return !logger.errors.empty();
  }
  return 2;
}
