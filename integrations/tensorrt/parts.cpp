// Tensors and layers: between their attributes in TensorRT's types and in the C API's.
#include <algorithm>
#include <cstdio>

#include "network.h"

namespace nvinfer1 {
namespace ferrule_impl {

Key::Key(char const *stem, int32_t index) noexcept : text{} { std::snprintf(text, sizeof text, "%s%d", stem, index); }

Key::Key(char const *stem, int32_t layer, RNNGateType gate, bool isW) noexcept : text{} {
  static char const *const gates[] = {"input", "output", "forget", "update", "reset", "cell", "hidden"};
  std::snprintf(text, sizeof text, "%s.%d.%s.%c", stem, layer, gates[static_cast<size_t>(gate) % std::size(gates)],
                isW ? 'w' : 'r');
}

// ---- Setting ----

// An attribute in the C API's form, with the memory that it points to.
struct Attribute : ferrule_attribute {
  std::vector<int64_t> integers;
  std::vector<double> reals;
  ferrule_tensor tensor{};

  template <typename T> void setIntegers(ferrule_attribute_kind which, T const *first, int64_t number) {
    integers.assign(first, first + number);
    static_cast<ferrule_attribute &>(*this) = {name, which, number, integers.data()};
  }

  template <typename T> void setReals(ferrule_attribute_kind which, T const *first, int64_t number) {
    if (number < 0 || (number && !first)) throw Failure(quoted(name) + " is given no valid numbers");
    reals.assign(first, first + number);
    static_cast<ferrule_attribute &>(*this) = {name, which, number, reals.data()};
  }

  // Programs leave the type of empty weights unset.
  void setWeights(Weights const &weights) {
    integers = {weights.count};
    tensor = {"", weights.count ? toFerrule(weights.type) : FERRULE_FLOAT32, 1, integers.data(), weights.values};
    static_cast<ferrule_attribute &>(*this) = {name, FERRULE_WEIGHTS, 1, &tensor};
  }

  explicit Attribute(Given const &given) : ferrule_attribute{given.name, FERRULE_UNSET, 0, nullptr} {
    auto const *dims = static_cast<Dims const *>(given.address);
    int64_t const type = given.sort == Given::kType ? toFerrule(static_cast<DataType>(given.integer)) : 0;
    switch (given.sort) {
    case Given::kUnset: break;
    case Given::kInteger: setIntegers(FERRULE_INTEGER, &given.integer, 1); break;
    case Given::kType: setIntegers(FERRULE_INTEGER, &type, 1); break;
    case Given::kReal: setReals(FERRULE_REAL, &given.real, 1); break;
    case Given::kReals: setReals(FERRULE_REALS, static_cast<float const *>(given.address), given.integer); break;
    case Given::kText: static_cast<ferrule_attribute &>(*this) = {name, FERRULE_TEXT, 1, given.address}; break;
    case Given::kOrder:
      setIntegers(FERRULE_INTEGERS, static_cast<Permutation const *>(given.address)->order, Dims::MAX_DIMS);
      break;
    case Given::kWeights: setWeights(*static_cast<Weights const *>(given.address)); break;
    case Given::kDims:
      if (dims->nbDims >= 0) setIntegers(FERRULE_INTEGERS, dims->d, toFerrule(*dims).rank);
      break;
    }
  }
};

bool Part::put(Given const &given) noexcept {
  return mNetwork->changes([&] {
    Attribute const attribute(given);
    check(mLayer ? ferrule_layer_set(static_cast<ferrule_layer *>(mLayer), &attribute)
                 : ferrule_value_set(static_cast<ferrule_value *>(mValue), &attribute));
  });
}

bool Part::refuse(char const *call) noexcept { return mNetwork->refuse(call); }

// ---- Getting. What fails is reported, and reads as unset. ----

static ferrule_attribute fetch(Network const &network, void *layer, void *value, char const *name) noexcept {
  ferrule_attribute attribute{};
  succeeds(network, [&] {
    check(layer ? ferrule_layer_get(static_cast<ferrule_layer *>(layer), name, &attribute)
                : ferrule_value_get(static_cast<ferrule_value *>(value), name, &attribute));
  });
  return attribute;
}

template <typename T> static T numberIn(ferrule_attribute const &a, int64_t index) {
  if (index >= a.count) return 0;
  if (a.kind == FERRULE_REAL || a.kind == FERRULE_REALS)
    return static_cast<T>(static_cast<double const *>(a.values)[index]);
  return a.kind == FERRULE_INTEGER || a.kind == FERRULE_INTEGERS
             ? static_cast<T>(static_cast<int64_t const *>(a.values)[index])
             : 0;
}

#define FETCH(name) fetch(*mNetwork, mLayer, mValue, name)

bool Part::has(char const *name) const noexcept { return FETCH(name).kind; }
int32_t Part::count(char const *name) const noexcept { return static_cast<int32_t>(FETCH(name).count); }
int64_t Part::integer(char const *name) const noexcept { return numberIn<int64_t>(FETCH(name), 0); }
double Part::real(char const *name, int32_t index) const noexcept { return numberIn<double>(FETCH(name), index); }

char const *Part::text(char const *name) const noexcept {
  ferrule_attribute const a = FETCH(name);
  return a.kind == FERRULE_TEXT ? static_cast<char const *>(a.values) : "";
}

Dims Part::dims(char const *name) const noexcept {
  ferrule_attribute const a = FETCH(name);
  return guarded(*mNetwork, kNoDims,
                 [&] { return a.kind ? toDims(a.count, static_cast<int64_t const *>(a.values)) : kNoDims; });
}

Permutation Part::order(char const *name) const noexcept {
  ferrule_attribute const a = FETCH(name);
  Permutation permutation{};
  for (int32_t axis = 0; axis < Dims::MAX_DIMS; ++axis)
    permutation.order[axis] = axis < a.count ? numberIn<int32_t>(a, axis) : axis;
  return permutation;
}

Weights Part::weights(char const *name) const noexcept {
  auto const *tensor = static_cast<ferrule_tensor const *>(FETCH(name).values);
  int64_t const number = tensor ? volume(tensor->rank, tensor->dims) : 0;
  return guarded(*mNetwork, Weights{}, [&] {
    return number ? Weights{fromFerrule(tensor->dtype), tensor->data, number} : Weights{};
  });
}

DataType Part::dataType(char const *name) const noexcept {
  auto const type = static_cast<ferrule_dtype>(integer(name));
  return guarded(*mNetwork, DataType::kFLOAT, [&] { return type ? fromFerrule(type) : DataType::kFLOAT; });
}

} // namespace ferrule_impl

using ferrule_impl::check;
using ferrule_impl::fetch;

// ---- Tensors ----

void ITensor::setDimensions(Dims const &dimensions) noexcept {
  if (isNetworkInput())
    put({"shape", dimensions});
  else
    refuse("setDimensions on a tensor that is not an input");
}

void ITensor::setDimensionName(int32_t axis, char const *name) noexcept {
  mNetwork->changes([&] {
    if (axis < 0 || axis >= getDimensions().nbDims)
      throw ferrule_impl::Failure("the tensor has no axis " + std::to_string(axis));
    char const *names[Dims::MAX_DIMS];
    for (int32_t i = 0; i < Dims::MAX_DIMS; ++i) names[i] = i == axis ? name : getDimensionName(i);
    ferrule_attribute const attribute{"axis_names", FERRULE_TEXTS, Dims::MAX_DIMS, names};
    check(ferrule_value_set(ferrule_impl::Network::valueOf(*this), &attribute));
  });
}

char const *ITensor::getDimensionName(int32_t axis) const noexcept {
  ferrule_attribute const names = FETCH("axis_names");
  char const *name = axis >= 0 && axis < names.count ? static_cast<char const *const *>(names.values)[axis] : "";
  return *name ? name : nullptr;
}

// TensorRT 10 decides a tensor's location by itself too.
void ITensor::setLocation(TensorLocation location) noexcept {
  if (location == TensorLocation::kHOST)
    mNetwork->ferruleReporter().log(ILogger::Severity::kWARNING,
                                    ferrule_impl::quoted(getName()) +
                                        " is in host memory only if a profile gives its values");
}

// ---- Layers ----

int32_t ILayer::getNbInputs() const noexcept {
  return ferrule_layer_value_count(static_cast<ferrule_layer *>(mLayer), FERRULE_INPUT);
}
int32_t ILayer::getNbOutputs() const noexcept {
  return ferrule_layer_value_count(static_cast<ferrule_layer *>(mLayer), FERRULE_OUTPUT);
}

ITensor *ILayer::getInput(int32_t index) const noexcept {
  return mNetwork->tensorFor(ferrule_layer_value(static_cast<ferrule_layer *>(mLayer), FERRULE_INPUT, index));
}

ITensor *ILayer::getOutput(int32_t index) const noexcept {
  return mNetwork->tensorFor(ferrule_layer_value(static_cast<ferrule_layer *>(mLayer), FERRULE_OUTPUT, index));
}

void ILayer::setInput(int32_t index, ITensor &tensor) noexcept {
  mNetwork->changes([&] {
    check(ferrule_layer_set_input(static_cast<ferrule_layer *>(mLayer), index, ferrule_impl::Network::valueOf(tensor)));
  });
}

bool IFillLayer::isAlphaBetaInt64() const noexcept { return FETCH("alpha").kind == FERRULE_INTEGER; }

#undef FETCH

} // namespace nvinfer1
