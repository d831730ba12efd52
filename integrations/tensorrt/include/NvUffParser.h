// UFF models are not supported: convert them to ONNX. Many programs for TensorRT 8 name this parser beside the one that
// they use, so it is here for them to compile.
#ifndef NV_UFF_PARSER_H
#define NV_UFF_PARSER_H

#include "NvInfer.h"

namespace nvuffparser {

enum class UffInputOrder : int32_t { kNCHW, kNHWC, kNC };

class IUffParser : public nvinfer1::ferrule_impl::Object {
public:
  template <typename... Arguments> bool parse(Arguments &&...) noexcept { return refused(); }
  template <typename... Arguments> bool parseBuffer(Arguments &&...) noexcept { return refused(); }
  bool registerInput(char const *, nvinfer1::Dims, UffInputOrder) noexcept { return refused(); }
  bool registerOutput(char const *) noexcept { return refused(); }
  void setPluginNamespace(char const *) noexcept {}

private:
  bool refused() const noexcept { return refuse("reading UFF models"); }
};

inline IUffParser *createUffParser() noexcept { return new IUffParser; }
inline void shutdownProtobufLibrary() noexcept {}

} // namespace nvuffparser

#endif
