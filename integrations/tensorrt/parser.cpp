// The ONNX parser, and the refitter that reads ONNX.
#include <filesystem>
#include <numeric>

#include "NvOnnxParser.h"
#include "network.h"

namespace nvinfer1::ferrule_impl {

using nvonnxparser::IParserError;

class ParserError final : public IParserError {
public:
  ParserError(nvonnxparser::ErrorCode code, char const *description) : mCode(code), mDescription(description) {}
  nvonnxparser::ErrorCode code() const override { return mCode; }
  char const *desc() const override { return mDescription.c_str(); }

private:
  nvonnxparser::ErrorCode mCode;
  std::string mDescription;
};

template <typename Interface> class Reader : public Interface {
public:
  int getNbErrors() const noexcept override { return static_cast<int>(mErrors.size()); }
  IParserError const *getError(int index) const noexcept override {
    return index >= 0 && index < getNbErrors() ? &mErrors[index] : nullptr;
  }
  void clearErrors() noexcept override { mErrors.clear(); }

protected:
  // A failure is reported, and listed.
  template <typename Work> bool reads(Work work) noexcept {
    return succeeds(*this, [&] {
      try {
        work();
      } catch (Failure const &failure) {
        using Code = nvonnxparser::ErrorCode;
        mErrors.emplace_back(failure.status == FERRULE_UNSUPPORTED ? Code::kUNSUPPORTED_NODE
                             : failure.status == FERRULE_IO_ERROR  ? Code::kMODEL_DESERIALIZE_FAILED
                                                                   : Code::kINVALID_GRAPH,
                             failure.what());
        throw;
      }
    });
  }

  static void parseInto(ferrule_network *network, void const *bytes, size_t size, char const *path) {
    std::string const folder = std::filesystem::path(path ? path : "").parent_path().string();
    check(ferrule_network_parse(network, bytes, size, folder.empty() ? "." : folder.c_str()));
  }

private:
  std::deque<ParserError> mErrors;
};

class Parser final : public Reader<nvonnxparser::IParser> {
public:
  explicit Parser(INetworkDefinition &network) : mNetwork(static_cast<Network &>(network)) {}

  bool loadModelProto(void const *bytes, size_t size, char const *path) noexcept override {
    return reads([&] { parseInto(mNetwork.handle(), bytes, size, path); });
  }

  bool parseFromFile(char const *path, int) noexcept override {
    return reads([&] { check(ferrule_network_open(mNetwork.handle(), path)); }) && parseModelProto();
  }

  // Programs expect the parser to refuse what is not supported. Other failures may be the guessed shapes', and wait.
  bool parseModelProto() noexcept override {
    return reads([&] {
      if (getFlag(nvonnxparser::OnnxParserFlag::kENABLE_PLUGIN_OVERRIDE))
        throw Failure("kENABLE_PLUGIN_OVERRIDE is not supported", FERRULE_UNSUPPORTED);
      if (ferrule_network_check(mNetwork.handle(), nullptr) == FERRULE_UNSUPPORTED) check(FERRULE_UNSUPPORTED);
      for (ferrule_side side : {FERRULE_INPUT, FERRULE_OUTPUT})
        for (int32_t i = 0; i < ferrule_network_value_count(mNetwork.handle(), side); ++i)
          narrowDouble(ferrule_network_value(mNetwork.handle(), side, i));
    });
  }

  bool supportsOperator(char const *opType) const noexcept override {
    constexpr int32_t kOldestOpset = 7, kNewestOpset = 29;
    for (int32_t opset = kOldestOpset; opset <= kNewestOpset; ++opset)
      if (ferrule_supports_operator("", opType, opset)) return true;
    return false;
  }

  ITensor const *getLayerOutputTensor(char const *layerName, int64_t index) noexcept override {
    for (int32_t i = 0; layerName && i < mNetwork.getNbLayers(); ++i)
      if (ILayer const *layer = mNetwork.getLayer(i); layer && std::string(layerName) == layer->getName())
        return layer->getOutput(static_cast<int32_t>(index));
    return nullptr;
  }

  int64_t *getSubgraphNodes(int64_t index, int64_t &count) noexcept override {
    mNodes.resize(index ? 0 : mNetwork.getNbLayers());
    std::iota(mNodes.begin(), mNodes.end(), 0);
    count = static_cast<int64_t>(mNodes.size());
    return mNodes.data();
  }

private:
  // DataType has no float64, so such inputs and outputs are float32, as in TensorRT.
  static void narrowDouble(ferrule_value *value) {
    int64_t const single = FERRULE_FLOAT32;
    ferrule_attribute type{};
    if (ferrule_value_get(value, "type", &type) || *static_cast<int64_t const *>(type.values) != FERRULE_FLOAT64)
      return;
    type.values = &single;
    check(ferrule_value_set(value, &type));
  }

  Network &mNetwork;
  std::vector<int64_t> mNodes;
};

class ParserRefitter final : public Reader<nvonnxparser::IParserRefitter> {
public:
  explicit ParserRefitter(IRefitter &refitter) : mRefitter(refitter) {}

  bool loadModelProto(void const *bytes, size_t size, char const *path) noexcept override {
    return reads([&] { parseInto(newModel(), bytes, size, path); });
  }

  bool refitFromFile(char const *path) noexcept override {
    return reads([&] { check(ferrule_network_open(newModel(), path)); }) && refitModelProto();
  }

  // The model's memory need not outlast this, since the engine is refitted at once.
  bool refitModelProto() noexcept override {
    return reads([&] {
      std::vector<char const *> names(static_cast<size_t>(mRefitter.getAllWeights(0, nullptr)));
      mRefitter.getAllWeights(static_cast<int32_t>(names.size()), names.data());
      int found = 0;
      for (char const *name : names) found += give(name);
      if (!found) throw Failure("the model has none of the engine's weights");
      if (!mRefitter.refitCudaEngine()) throw Failure("the engine could not be refitted");
    });
  }

private:
  ferrule_network *newModel() {
    mModel.reset(created<ferrule_network>(ferrule_network_create));
    return mModel.get();
  }

  bool give(std::string const &name) {
    ferrule_attribute weights{};
    check(ferrule_network_get(mModel.get(), ("weights." + name).c_str(), &weights));
    auto const *tensor = static_cast<ferrule_tensor const *>(weights.values);
    if (tensor && !mRefitter.setNamedWeights(
                      name.c_str(), {fromFerrule(tensor->dtype), tensor->data, volume(tensor->rank, tensor->dims)}))
      throw Failure("the model's weights " + quoted(name) + " do not fit the engine");
    return tensor;
  }

  IRefitter &mRefitter;
  NetworkHandle mModel;
};

} // namespace nvinfer1::ferrule_impl

namespace nvonnxparser {

IParser *createParser(nvinfer1::INetworkDefinition &network, nvinfer1::ILogger &logger) noexcept {
  return nvinfer1::ferrule_impl::createWithLogger<nvinfer1::ferrule_impl::Parser>(logger, network);
}

IParserRefitter *createParserRefitter(nvinfer1::IRefitter &refitter, nvinfer1::ILogger &logger) noexcept {
  return nvinfer1::ferrule_impl::createWithLogger<nvinfer1::ferrule_impl::ParserRefitter>(logger, refitter);
}

} // namespace nvonnxparser
