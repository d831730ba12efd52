// Caffe models are not supported: convert them to ONNX. Many programs for TensorRT 8 name this parser beside the one
// that they use, so it is here for them to compile.
#ifndef NV_CAFFE_PARSER_H
#define NV_CAFFE_PARSER_H

#include "NvInfer.h"

namespace nvcaffeparser1 {

class IBlobNameToTensor {
public:
  nvinfer1::ITensor *find(char const *) const noexcept { return nullptr; }
};

class IBinaryProtoBlob : public nvinfer1::ferrule_impl::Object {
public:
  void const *getData() noexcept { return nullptr; }
  nvinfer1::Dims4 getDimensions() noexcept { return {}; }
  nvinfer1::DataType getDataType() noexcept { return nvinfer1::DataType::kFLOAT; }
};

class IPluginFactoryV2 {
public:
  virtual ~IPluginFactoryV2() = default;
  virtual bool isPluginV2(char const *layerName) = 0;
  virtual nvinfer1::IPluginV2 *createPlugin(char const *layerName, nvinfer1::Weights const *weights, int32_t count,
                                            char const *space = "") = 0;
};

class ICaffeParser : public nvinfer1::ferrule_impl::Object {
public:
  template <typename... Arguments> IBlobNameToTensor const *parse(Arguments &&...) noexcept { return refused(); }
  template <typename... Arguments> IBlobNameToTensor const *parseBuffers(Arguments &&...) noexcept { return refused(); }
  IBinaryProtoBlob *parseBinaryProto(char const *) noexcept { return refused(); }
  void setProtobufBufferSize(std::size_t) noexcept {}
  void setPluginFactoryV2(IPluginFactoryV2 *) noexcept {}
  void setPluginNamespace(char const *) noexcept {}

private:
  std::nullptr_t refused() const noexcept { return refuse("reading Caffe models"), nullptr; }
};

inline ICaffeParser *createCaffeParser() noexcept { return new ICaffeParser; }
inline void shutdownProtobufLibrary() noexcept {}

} // namespace nvcaffeparser1

#endif
