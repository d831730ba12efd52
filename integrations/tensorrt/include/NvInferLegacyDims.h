// Shapes of two, three and four axes.
#ifndef NV_INFER_LEGACY_DIMS_H
#define NV_INFER_LEGACY_DIMS_H

#include "NvInferRuntimeBase.h"

namespace nvinfer1 {

class Dims2 : public Dims {
public:
  Dims2() : Dims2(0, 0) {}
  Dims2(ferrule_impl::Extent d0, ferrule_impl::Extent d1) : Dims{2, {d0, d1}} {}
};

class DimsHW : public Dims2 {
public:
  DimsHW() = default;
  DimsHW(ferrule_impl::Extent height, ferrule_impl::Extent width) : Dims2(height, width) {}
  ferrule_impl::Extent &h() { return d[0]; }
  ferrule_impl::Extent &w() { return d[1]; }
  ferrule_impl::Extent h() const { return d[0]; }
  ferrule_impl::Extent w() const { return d[1]; }
};

class Dims3 : public Dims2 {
public:
  Dims3() : Dims3(0, 0, 0) {}
  Dims3(ferrule_impl::Extent d0, ferrule_impl::Extent d1, ferrule_impl::Extent d2) : Dims2(d0, d1) { d[nbDims++] = d2; }
};

class Dims4 : public Dims3 {
public:
  Dims4() : Dims4(0, 0, 0, 0) {}
  Dims4(ferrule_impl::Extent d0, ferrule_impl::Extent d1, ferrule_impl::Extent d2, ferrule_impl::Extent d3)
      : Dims3(d0, d1, d2) {
    d[nbDims++] = d3;
  }
};

} // namespace nvinfer1

#endif
