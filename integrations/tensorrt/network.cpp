#include "network.h"

#include <cstring>

namespace nvinfer1::ferrule_impl {

// ---- The kinds of layer ----

struct LayerClass {
  LayerType type;
  char const *kind; // the C API's
  std::shared_ptr<ILayer> (*create)();
};

template <typename Layer> static std::shared_ptr<ILayer> createLayer() { return std::make_shared<Layer>(); }

#define ROW(type, kind, Layer)                                                                                         \
  { LayerType::type, kind, createLayer<Layer> }
static LayerClass const layerClasses[] = {
    ROW(kCONVOLUTION, "convolution", IConvolutionLayer),
    ROW(kCAST, "cast", ICastLayer),
    ROW(kACTIVATION, "activation", IActivationLayer),
    ROW(kPOOLING, "pooling", IPoolingLayer),
    ROW(kLRN, "lrn", ILRNLayer),
    ROW(kSCALE, "scale", IScaleLayer),
    ROW(kSOFTMAX, "softmax", ISoftMaxLayer),
    ROW(kDECONVOLUTION, "deconvolution", IDeconvolutionLayer),
    ROW(kCONCATENATION, "concatenation", IConcatenationLayer),
    ROW(kELEMENTWISE, "elementwise", IElementWiseLayer),
    ROW(kPLUGIN, "plugin_v3", ILayer), // an ONNX node that is like no layer
    ROW(kUNARY, "unary", IUnaryLayer),
    ROW(kPADDING, "padding", IPaddingLayer),
    ROW(kSHUFFLE, "shuffle", IShuffleLayer),
    ROW(kREDUCE, "reduce", IReduceLayer),
    ROW(kTOPK, "topk", ITopKLayer),
    ROW(kGATHER, "gather", IGatherLayer),
    ROW(kMATRIX_MULTIPLY, "matrix_multiply", IMatrixMultiplyLayer),
    ROW(kRAGGED_SOFTMAX, "ragged_softmax", IRaggedSoftMaxLayer),
    ROW(kCONSTANT, "constant", IConstantLayer),
    ROW(kIDENTITY, "identity", IIdentityLayer),
    ROW(kPLUGIN_V2, "", IPluginV2Layer),
    ROW(kSLICE, "slice", ISliceLayer),
    ROW(kSHAPE, "shape", IShapeLayer),
    ROW(kPARAMETRIC_RELU, "parametric_relu", IParametricReLULayer),
    ROW(kRESIZE, "resize", IResizeLayer),
    ROW(kTRIP_LIMIT, "trip_limit", ITripLimitLayer),
    ROW(kRECURRENCE, "recurrence", IRecurrenceLayer),
    ROW(kITERATOR, "iterator", IIteratorLayer),
    ROW(kLOOP_OUTPUT, "loop_output", ILoopOutputLayer),
    ROW(kSELECT, "select", ISelectLayer),
    ROW(kFILL, "fill", IFillLayer),
    ROW(kQUANTIZE, "quantize", IQuantizeLayer),
    ROW(kDEQUANTIZE, "dequantize", IDequantizeLayer),
    ROW(kCONDITION, "condition", IConditionLayer),
    ROW(kCONDITIONAL_INPUT, "conditional_input", IIfConditionalInputLayer),
    ROW(kCONDITIONAL_OUTPUT, "conditional_output", IIfConditionalOutputLayer),
    ROW(kSCATTER, "scatter", IScatterLayer),
    ROW(kEINSUM, "einsum", IEinsumLayer),
    ROW(kASSERTION, "assertion", IAssertionLayer),
    ROW(kONE_HOT, "one_hot", IOneHotLayer),
    ROW(kNON_ZERO, "non_zero", INonZeroLayer),
    ROW(kGRID_SAMPLE, "grid_sample", IGridSampleLayer),
    ROW(kNMS, "nms", INMSLayer),
    ROW(kREVERSE_SEQUENCE, "reverse_sequence", IReverseSequenceLayer),
    ROW(kNORMALIZATION, "normalization", INormalizationLayer),
    ROW(kPLUGIN_V3, "", IPluginV3Layer),
    ROW(kSQUEEZE, "squeeze", ISqueezeLayer),
    ROW(kUNSQUEEZE, "unsqueeze", IUnsqueezeLayer),
    ROW(kCUMULATIVE, "cumulative", ICumulativeLayer),
    ROW(kDYNAMIC_QUANTIZE, "dynamic_quantize", IDynamicQuantizeLayer),
    ROW(kATTENTION_OUTPUT, "attention", IAttention),
    ROW(kROTARY_EMBEDDING, "rotary_embedding", IRotaryEmbeddingLayer),
    ROW(kKVCACHE_UPDATE, "kv_cache_update", IKVCacheUpdateLayer),
    ROW(kMOE, "moe", IMoELayer),
    ROW(kDIST_COLLECTIVE, "dist_collective", IDistCollectiveLayer),
    ROW(kFULLY_CONNECTED, "fully_connected", IFullyConnectedLayer),
    ROW(kRNN_V2, "rnn_v2", IRNNv2Layer),
};
#undef ROW

static LayerClass const &classOf(LayerType type) {
  for (LayerClass const &row : layerClasses)
    if (row.type == type) return row;
  throw Failure("the LayerType is not valid");
}

static LayerType typeOfKind(char const *kind) {
  for (LayerClass const &row : layerClasses)
    if (!std::strcmp(row.kind, kind)) return row.type;
  return LayerType::kPLUGIN;
}

// ---- Networks ----

Network::Network(IBuilder &builder, NetworkDefinitionCreationFlags flags, std::shared_ptr<int32_t> maxBatch)
    : mHandle(created<ferrule_network>(ferrule_network_create)), mBuilder(builder), mFlags(flags),
      mMaxBatch(std::move(maxBatch)) {
  bool const isExplicit = getFlag(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH) ||
                          getFlag(NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
  ferrule_attribute const batch{"batch", FERRULE_TEXT, 1,
                                isExplicit               ? "explicit"
                                : NV_TENSORRT_MAJOR < 10 ? "implicit"
                                                         : "either"};
  check(ferrule_network_set(handle(), &batch));
  set("narrow_integers", NV_TENSORRT_MAJOR < 10);
  set("max_batch", *mMaxBatch);
}

void Network::set(char const *name, int64_t value) const {
  ferrule_attribute const attribute{name, FERRULE_INTEGER, 1, &value};
  check(ferrule_network_set(handle(), &attribute));
}

void Network::prepare(ferrule_options const *options) {
  if (!mFirstFailure.empty()) throw Failure("an earlier call on the network failed: " + mFirstFailure);
  if (mPlugins.empty()) return;
  check(ferrule_network_check(handle(), options));
  for (auto const &[layer, plugin] : mPlugins) {
    std::vector<char> const bytes = plugin->serialize();
    auto const count = static_cast<int64_t>(bytes.size());
    ferrule_tensor const tensor{"", FERRULE_UINT8, 1, &count, bytes.data()};
    ferrule_attribute const attribute{"onnx." SERIALIZED_ATTRIBUTE, FERRULE_WEIGHTS, 1, &tensor};
    check(ferrule_layer_set(layer, &attribute));
  }
}

void Network::setName(char const *name) noexcept {
  ferrule_attribute const attribute{"name", FERRULE_TEXT, 1, name};
  changes([&] { check(ferrule_network_set(handle(), &attribute)); });
}

char const *Network::getName() const noexcept {
  ferrule_attribute name{};
  return ferrule_network_get(handle(), "name", &name) ? "" : static_cast<char const *>(name.values);
}

bool Network::hasImplicitBatchDimension() const noexcept {
  return guarded(*this, false, [&] {
    ferrule_attribute answer{};
    set("max_batch", *mMaxBatch);
    check(ferrule_network_get(handle(), "has_implicit_batch", &answer));
    return *static_cast<int64_t const *>(answer.values) != 0;
  });
}

bool Network::refuse(char const *call) const noexcept {
  return changes([&] { throw Failure(std::string(call) + " is not supported", FERRULE_UNSUPPORTED); });
}

ITensor *Network::tensorFor(ferrule_value *value) const noexcept {
  if (!value) return nullptr;
  ITensor &tensor = mTensors[value];
  tensor.mNetwork = const_cast<Network *>(this);
  tensor.mValue = value;
  return &tensor;
}

ILayer *Network::adopt(ferrule_layer *handle, LayerType type, void *companion) const {
  ILayer *layer = (mLayers[handle] = classOf(type).create()).get();
  layer->mNetwork = const_cast<Network *>(this);
  layer->mLayer = handle;
  layer->mType = type;
  layer->mCompanion = companion;
  return layer;
}

ILayer *Network::getLayer(int32_t index) const noexcept {
  return guarded<ILayer *>(*this, nullptr, [&] {
    ferrule_layer *layer = ferrule_network_layer(handle(), index);
    if (!layer) throw Failure("the network has no layer " + std::to_string(index));
    if (mLayers.count(layer)) return mLayers[layer].get();
    ferrule_attribute kind{};
    check(ferrule_layer_get(layer, "kind", &kind));
    return adopt(layer, typeOfKind(static_cast<char const *>(kind.values)));
  });
}

ITensor *Network::addInput(char const *name, DataType type, Dims const &dimensions) noexcept {
  ferrule_value *value = nullptr;
  changes([&] {
    ferrule_shape const shape = toFerrule(dimensions);
    check(ferrule_network_add_input(handle(), name, toFerrule(type), shape.rank, shape.dims, &value));
  });
  return tensorFor(value);
}

void Network::removeTensor(ITensor &tensor) noexcept {
  changes([&] { check(ferrule_network_remove_input(handle(), valueOf(tensor))); });
}

void Network::markOutput(ITensor &tensor) noexcept {
  changes([&] { check(ferrule_network_mark_output(handle(), valueOf(tensor), 1)); });
}

void Network::unmarkOutput(ITensor &tensor) noexcept {
  changes([&] { check(ferrule_network_mark_output(handle(), valueOf(tensor), 0)); });
}

bool Network::setWeightsName(Weights weights, char const *name) noexcept {
  return succeeds(*this, [&] { check(ferrule_network_name_weights(handle(), weights.values, name)); });
}

// ---- Adding layers ----

static std::vector<ferrule_value *> valuesOf(ITensor *const *tensors, int32_t count) {
  std::vector<ferrule_value *> values;
  for (int32_t i = 0; i < count; ++i) {
    if (!tensors || !tensors[i]) throw Failure("input " + std::to_string(i) + " of a new layer is null");
    values.push_back(Network::valueOf(*tensors[i]));
  }
  return values;
}

ILayer *Network::addLayer(LayerType type, ITensor *const *inputs, int32_t count, Givens attributes) noexcept {
  ILayer *layer = nullptr;
  changes([&] {
    layer = adopt(created<ferrule_layer>(ferrule_network_add_layer, handle(), classOf(type).kind,
                                         valuesOf(inputs, count).data(), count),
                  type);
  });
  for (Given const &given : attributes)
    if (layer && !layer->put(given)) return nullptr;
  return layer;
}

ILayer *Network::addBoundary(Block &block, LayerType type, Tensors inputs, Givens attributes) noexcept {
  ILayer *layer = INetworkDefinition::addLayer(type, inputs, attributes);
  if (!layer || !layer->put({"block", block.mNumber})) return nullptr;
  layer->mCompanion = &block;
  return layer;
}

ILayer *Block::addBoundary(LayerType type, Tensors inputs, Givens attributes) noexcept {
  return mNetwork->addBoundary(*this, type, inputs, attributes);
}

static ferrule_layer *addPlugin(ferrule_network *network, std::string const &name,
                                std::vector<ferrule_tensor> const &fields, std::vector<ferrule_value *> const &inputs,
                                int32_t outputs) {
  return created<ferrule_layer>(ferrule_network_add_plugin, network, name.c_str(), fields.data(),
                                static_cast<int32_t>(fields.size()), inputs.data(), static_cast<int32_t>(inputs.size()),
                                outputs);
}

ferrule_layer *Network::addLivePlugin(std::vector<ferrule_value *> const &inputs, int32_t shapeCount,
                                      std::unique_ptr<Plugin> plugin) {
  Identity const identity = plugin->identity();
  int32_t const outputs = plugin->outputCount();
  if (outputs < 1) throw Failure("the plugin " + identity.name + " has no outputs");
  if (!findCreator(identity))
    throw Failure("the plugin " + identity.name + ", version " + identity.version +
                  ", has no creator in the registry, which an engine needs");
  auto live = std::make_unique<LivePlugin>(std::move(plugin));
  std::vector<int64_t> shapeInputs;
  for (size_t i = inputs.size() - shapeCount; i < inputs.size(); ++i) shapeInputs.push_back(static_cast<int64_t>(i));
  int64_t const sizes[] = {static_cast<int64_t>(identity.version.size()), static_cast<int64_t>(identity.space.size()),
                           shapeCount};
  ferrule_layer *layer = addPlugin(handle(), identity.name,
                                   {{"plugin_version", FERRULE_UINT8, 1, &sizes[0], identity.version.data()},
                                    {"plugin_namespace", FERRULE_UINT8, 1, &sizes[1], identity.space.data()},
                                    {SHAPE_INPUTS_ATTRIBUTE, FERRULE_INT64, 1, &sizes[2], shapeInputs.data()},
                                    {LIVE_ATTRIBUTE, FERRULE_INT64, 0, nullptr, &live->key}},
                                   inputs, outputs);
  mPlugins.emplace_back(layer, std::move(live));
  return layer;
}

IPluginV2Layer *Network::addPluginV2(ITensor *const *inputs, int32_t count, IPluginV2 &plugin) noexcept {
  ILayer *layer = nullptr;
  changes([&] {
    Owned<IPluginV2, destroyPlugin> clone(plugin.clone());
    IPluginV2 *const kept = clone.get();
    if (!kept) throw Failure(std::string("the plugin ") + plugin.getPluginType() + " gives no clone");
    std::optional<std::vector<ferrule_tensor>> const fields = builtInFields(*kept);
    layer = adopt(fields ? addPlugin(handle(), kept->getPluginType(), *fields, valuesOf(inputs, count), 0)
                         : addLivePlugin(valuesOf(inputs, count), 0, wrapPlugin(clone.release())),
                  LayerType::kPLUGIN_V2, kept);
    if (fields) mBuiltIns.push_back(std::move(clone));
  });
  return static_cast<IPluginV2Layer *>(layer);
}

IPluginV3Layer *Network::addPluginV3(ITensor *const *inputs, int32_t count, ITensor *const *shapeInputs,
                                     int32_t shapeCount, IPluginV3 &plugin) noexcept {
  ILayer *layer = nullptr;
  changes([&] {
    std::vector<ferrule_value *> values = valuesOf(inputs, count);
    for (ferrule_value *value : valuesOf(shapeInputs, shapeCount)) values.push_back(value);
    IPluginV3 *const clone = plugin.clone();
    layer = adopt(addLivePlugin(values, std::max(shapeCount, 0), wrapPlugin(clone)), LayerType::kPLUGIN_V3, clone);
  });
  return static_cast<IPluginV3Layer *>(layer);
}

} // namespace nvinfer1::ferrule_impl
