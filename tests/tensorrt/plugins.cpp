// A plugin library with one plugin for each of TensorRT's interfaces. Each repeats the rows of its input, times a gain.
#include <cstring>

#include "support.h"

using namespace nvinfer1;

namespace {

int32_t repeatRows(float gain, int64_t rows, int64_t width, void const *input, void *output, cudaStream_t stream) {
  Floats const x = download(input, static_cast<size_t>(rows * width), stream);
  Floats y;
  for (int64_t i = 0; i < 2 * rows * width; ++i) y.push_back(gain * x[i / (2 * width) * width + i % width]);
  upload(output, y, stream);
  return 0;
}

DimsExprs repeated(DimsExprs shape, IExprBuilder &builder) {
  shape.d[1] = builder.operation(DimensionOperation::kPROD, *shape.d[1], *builder.constant(2));
  return shape;
}

bool isPlain(PluginTensorDesc const &desc) {
  return desc.type == DataType::kFLOAT && desc.format == TensorFormat::kLINEAR;
}

float gainIn(PluginFieldCollection const *fields) {
  EXPECT(fields->nbFields == 1 && fields->fields[0].type == PluginFieldType::kFLOAT32);
  return *static_cast<float const *>(fields->fields[0].data);
}

template <typename Self, typename Interface> struct Version2 : Interface {
  float gain = 0;
  char const *getPluginType() const noexcept override { return Self::kName; }
  char const *getPluginVersion() const noexcept override { return "1"; }
  void setPluginNamespace(char const *) noexcept override {}
  char const *getPluginNamespace() const noexcept override { return ""; }
  int32_t getNbOutputs() const noexcept override { return 1; }
  DataType getOutputDataType(int32_t, DataType const *, int32_t) const noexcept override { return DataType::kFLOAT; }
  int32_t initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  size_t getSerializationSize() const noexcept override { return sizeof gain; }
  void serialize(void *buffer) const noexcept override { std::memcpy(buffer, &gain, sizeof gain); }
  Interface *clone() const noexcept override { return new Self(static_cast<Self const &>(*this)); }
  void destroy() noexcept override { delete this; }
};

// It learns its width when it is configured, and stores that.
struct Batched : Version2<Batched, IPluginV2IOExt> {
  static constexpr char const *kName = "Batched";
  float width = 0;
  Dims getOutputDimensions(int32_t, Dims const *inputs, int32_t) noexcept override { return {1, {2 * inputs->d[0]}}; }
  bool supportsFormatCombination(int32_t at, PluginTensorDesc const *all, int32_t, int32_t) const noexcept override {
    return isPlain(all[at]);
  }
  void configurePlugin(PluginTensorDesc const *in, int32_t, PluginTensorDesc const *, int32_t) noexcept override {
    width = static_cast<float>(in->dims.d[0]);
  }
  size_t getWorkspaceSize(int32_t) const noexcept override { return 0; }
  size_t getSerializationSize() const noexcept override { return 2 * sizeof gain; }
  void serialize(void *buffer) const noexcept override { std::memcpy(buffer, Floats{gain, width}.data(), 8); }
  void restore(float const *stored) { gain = stored[0], width = stored[1]; }
  int32_t enqueue(int32_t batch, void const *const *inputs, void *const *outputs, void *,
                  cudaStream_t stream) noexcept override {
    return repeatRows(gain, batch, static_cast<int64_t>(width), inputs[0], outputs[0], stream);
  }
};

struct Dynamic : Version2<Dynamic, IPluginV2DynamicExt> {
  static constexpr char const *kName = "Dynamic";
  DimsExprs getOutputDimensions(int32_t, DimsExprs const *inputs, int32_t, IExprBuilder &builder) noexcept override {
    return repeated(inputs[0], builder);
  }
  bool supportsFormatCombination(int32_t at, PluginTensorDesc const *all, int32_t, int32_t) noexcept override {
    return isPlain(all[at]);
  }
  void configurePlugin(DynamicPluginTensorDesc const *, int32_t, DynamicPluginTensorDesc const *,
                       int32_t) noexcept override {}
  size_t getWorkspaceSize(PluginTensorDesc const *in, int32_t, PluginTensorDesc const *,
                          int32_t) const noexcept override {
    return static_cast<size_t>(4 * in->dims.d[0]);
  }
  void restore(float const *stored) { gain = stored[0]; }
  int32_t enqueue(PluginTensorDesc const *in, PluginTensorDesc const *, void const *const *inputs, void *const *outputs,
                  void *workspace, cudaStream_t stream) noexcept override {
    upload(workspace, Floats(static_cast<size_t>(in->dims.d[0])), stream);
    return repeatRows(gain, in->dims.d[0], in->dims.d[1], inputs[0], outputs[0], stream);
  }
};

struct Third : IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime {
  static constexpr char const *kName = "Third";
  float gain = 0;
  PluginField field;
  PluginFieldCollection fields{};

  IPluginCapability *getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild *>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime *>(this);
    return static_cast<IPluginV3OneCore *>(this);
  }
  IPluginV3 *clone() noexcept override { return new Third(*this); }
  IPluginV3 *attachToContext(IPluginResourceContext *) noexcept override { return clone(); }
  char const *getPluginName() const noexcept override { return kName; }
  char const *getPluginVersion() const noexcept override { return "1"; }
  char const *getPluginNamespace() const noexcept override { return ""; }
  int32_t getNbOutputs() const noexcept override { return 1; }
  int32_t getOutputDataTypes(DataType *types, int32_t, DataType const *, int32_t) const noexcept override {
    return *types = DataType::kFLOAT, 0;
  }
  int32_t getOutputShapes(DimsExprs const *inputs, int32_t, DimsExprs const *, int32_t, DimsExprs *outputs, int32_t,
                          IExprBuilder &builder) noexcept override {
    return *outputs = repeated(inputs[0], builder), 0;
  }
  bool supportsFormatCombination(int32_t at, DynamicPluginTensorDesc const *all, int32_t, int32_t) noexcept override {
    return isPlain(all[at].desc);
  }
  int32_t configurePlugin(DynamicPluginTensorDesc const *, int32_t, DynamicPluginTensorDesc const *,
                          int32_t) noexcept override {
    return 0;
  }
  int32_t onShapeChange(PluginTensorDesc const *, int32_t, PluginTensorDesc const *, int32_t) noexcept override {
    return 0;
  }
  PluginFieldCollection const *getFieldsToSerialize() noexcept override {
    field = {"gain", &gain, PluginFieldType::kFLOAT32, 1};
    return &(fields = {1, &field});
  }
  int32_t enqueue(PluginTensorDesc const *in, PluginTensorDesc const *, void const *const *inputs, void *const *outputs,
                  void *, cudaStream_t stream) noexcept override {
    return repeatRows(gain, in->dims.d[0], in->dims.d[1], inputs[0], outputs[0], stream);
  }
};

template <typename Plugin, typename Interface> struct Creator : Interface {
  PluginField field{"gain", nullptr, PluginFieldType::kFLOAT32, 1};
  PluginFieldCollection fields{1, &field};
  char const *getPluginName() const noexcept override { return Plugin::kName; }
  char const *getPluginVersion() const noexcept override { return "1"; }
  char const *getPluginNamespace() const noexcept override { return ""; }
  PluginFieldCollection const *getFieldNames() noexcept override { return &fields; }
  static Plugin *create(PluginFieldCollection const *given) {
    auto *plugin = new Plugin;
    plugin->gain = gainIn(given);
    return plugin;
  }
};

template <typename Plugin> struct Creator2 : Creator<Plugin, IPluginCreator> {
  void setPluginNamespace(char const *) noexcept override {}
  IPluginV2 *createPlugin(char const *, PluginFieldCollection const *given) noexcept override {
    return this->create(given);
  }
  IPluginV2 *deserializePlugin(char const *, void const *data, size_t) noexcept override {
    auto *plugin = new Plugin;
    plugin->restore(static_cast<float const *>(data));
    return plugin;
  }
};

struct ThirdCreator : Creator<Third, IPluginCreatorV3One> {
  IPluginV3 *createPlugin(char const *, PluginFieldCollection const *given, TensorRTPhase) noexcept override {
    return create(given);
  }
};

using BatchedCreator = Creator2<Batched>;
using DynamicCreator = Creator2<Dynamic>;
REGISTER_TENSORRT_PLUGIN(BatchedCreator);
REGISTER_TENSORRT_PLUGIN(DynamicCreator);
REGISTER_TENSORRT_PLUGIN(ThirdCreator);

} // namespace
