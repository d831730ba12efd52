// Reading ONNX models into networks, and their weights into refitters.
#ifndef NV_ONNX_PARSER_H
#define NV_ONNX_PARSER_H

#include <stddef.h>
#include <string>
#include <utility>
#include <vector>

#include "NvInfer.h"

#define NV_ONNX_PARSER_MAJOR 0
#define NV_ONNX_PARSER_MINOR 1
#define NV_ONNX_PARSER_PATCH 0
static constexpr int32_t NV_ONNX_PARSER_VERSION = 100;
inline int getNvOnnxParserVersion() noexcept { return NV_ONNX_PARSER_VERSION; }

// The indices of some nodes, and whether they are supported.
using SubGraph_t = std::pair<std::vector<size_t>, bool>;
using SubGraphCollection_t = std::vector<SubGraph_t>;

#pragma GCC visibility push(default)
namespace nvonnxparser {

// clang-format off
enum class ErrorCode : int {
  kSUCCESS, kINTERNAL_ERROR, kMEM_ALLOC_FAILED, kMODEL_DESERIALIZE_FAILED, kINVALID_VALUE, kINVALID_GRAPH,
  kINVALID_NODE, kUNSUPPORTED_GRAPH, kUNSUPPORTED_NODE, kUNSUPPORTED_NODE_ATTR, kUNSUPPORTED_NODE_INPUT,
  kUNSUPPORTED_NODE_DATATYPE, kUNSUPPORTED_NODE_DYNAMIC, kUNSUPPORTED_NODE_SHAPE, kREFIT_FAILED
};
enum class OnnxParserFlag : int32_t {
  kNATIVE_INSTANCENORM, kENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA, kREPORT_CAPABILITY_DLA, kENABLE_PLUGIN_OVERRIDE,
  kADJUST_FOR_DLA
};
// clang-format on
using OnnxParserFlags = uint32_t;

// The description names the nodes at fault.
class IParserError {
public:
  virtual ~IParserError() = default;
  virtual ErrorCode code() const = 0;
  virtual char const *desc() const = 0;
  char const *file() const { return ""; }
  char const *func() const { return ""; }
  int line() const { return 0; }
  int node() const { return -1; }
  char const *nodeName() const { return ""; }
  char const *nodeOperator() const { return ""; }
  char const *const *localFunctionStack() const { return nullptr; }
  int32_t localFunctionStackSize() const { return 0; }
};

// What the parser and the refitter share. `path` is the model's, whose folder holds its external data.
class IModelReader : public nvinfer1::ferrule_impl::Object {
public:
  virtual int getNbErrors() const noexcept = 0;
  virtual IParserError const *getError(int index) const noexcept = 0;
  virtual void clearErrors() noexcept = 0;
  virtual bool loadModelProto(void const *bytes, size_t size, char const *path = nullptr) noexcept = 0;
  bool loadInitializer(char const *, void const *, size_t) noexcept { return refuse("loadInitializer"); }
};

class IParser : public IModelReader {
public:
  virtual bool parseFromFile(char const *path, int verbosity) noexcept = 0;
  virtual bool parseModelProto() noexcept = 0;
  bool parse(void const *bytes, size_t size, char const *path = nullptr) noexcept {
    return loadModelProto(bytes, size, path) && parseModelProto();
  }
  bool parseWithWeightDescriptors(void const *bytes, size_t size) noexcept { return parse(bytes, size); }
  virtual bool supportsOperator(char const *opType) const noexcept = 0;
  virtual nvinfer1::ITensor const *getLayerOutputTensor(char const *layerName, int64_t index) noexcept = 0;

  // These parse the model. It counts as one subgraph, which is supported if all of it is.
  bool supportsModelV2(void const *bytes, size_t size, char const *path = nullptr) noexcept {
    return parse(bytes, size, path);
  }
  bool supportsModel(void const *bytes, size_t size, SubGraphCollection_t &subgraphs,
                     char const *path = nullptr) noexcept {
    bool const supported = parse(bytes, size, path);
    int64_t count = 0;
    int64_t const *nodes = getSubgraphNodes(0, count);
    subgraphs.emplace_back(std::vector<size_t>(nodes, nodes + count), supported);
    return supported;
  }
  int64_t getNbSubgraphs() noexcept { return 1; }
  bool isSubgraphSupported(int64_t index) noexcept { return !index && !getNbErrors(); }
  virtual int64_t *getSubgraphNodes(int64_t index, int64_t &count) noexcept = 0;

  // A parse is refused under kENABLE_PLUGIN_OVERRIDE. The other flags have no effect.
  FERRULE_FLAGS(void, OnnxParserFlag, , 1)
  bool setBuilderConfig(nvinfer1::IBuilderConfig const *) noexcept { return true; }
  char const *const *getUsedVCPluginLibraries(int64_t &count) const noexcept {
    count = 0;
    return nullptr;
  }
};

// It refits the engine with those of the model's weights that the engine has.
class IParserRefitter : public IModelReader {
public:
  virtual bool refitFromFile(char const *path) noexcept = 0;
  virtual bool refitModelProto() noexcept = 0;
  bool refitFromBytes(void const *bytes, size_t size, char const *path = nullptr) noexcept {
    return loadModelProto(bytes, size, path) && refitModelProto();
  }
};

IParser *createParser(nvinfer1::INetworkDefinition &network, nvinfer1::ILogger &logger) noexcept;
IParserRefitter *createParserRefitter(nvinfer1::IRefitter &refitter, nvinfer1::ILogger &logger) noexcept;

} // namespace nvonnxparser
#pragma GCC visibility pop

#endif
