// Execution contexts.
#include <algorithm>
#include <cstring>
#include <optional>

#include "engine.h"

namespace nvinfer1::ferrule_impl {

class Context final : public IExecutionContext {
public:
  Context(std::shared_ptr<Loaded> loaded, bool usesAllocator)
      : mLoaded(std::move(loaded)), mView(createView(mLoaded)), mBindings(mLoaded->ports.size()),
        mAllocator(usesAllocator ? mLoaded->allocator : nullptr) {
    for (size_t i = 0; i < mBindings.size(); ++i) {
      mBindings[i].port = &mLoaded->ports[i];
      mHasShapeInputs |= mLoaded->ports[i].holdsShape;
    }
    open();
    if (mLoaded->maxBatch) setBatch(1);
  }

  ~Context() override {
    mHandle.reset();
    if (mAllocated) mAllocator->deallocate(mAllocated);
  }

  ICudaEngine const &getEngine() const noexcept override { return mLoaded->owner ? *mLoaded->owner : *mView; }
  int32_t getOptimizationProfile() const noexcept override { return mProfile; }

  bool setOptimizationProfile(int32_t profile) noexcept override {
    return profile == mProfile || succeeds(*this, [&] {
             check(ferrule_context_set_profile(handle(), profile));
             mProfile = profile;
             for (Binding &binding : mBindings) binding.shape.reset();
           });
  }

  // ---- Shapes ----

  bool setInputShape(char const *name, Dims const &dims) noexcept override {
    return succeeds(*this, [&] {
      Binding &binding = find(name);
      ferrule_shape const shape = toFerrule(dims), &own = binding.port->shape;
      if (!binding.port->holdsShape)
        setShape(binding, shape);
      else if (!std::equal(shape.dims, shape.dims + shape.rank, own.dims, own.dims + own.rank))
        throw Failure("the shape of " + quoted(name) + " cannot change, as it is a shape tensor");
    });
  }

  Dims getTensorShape(char const *name) const noexcept override {
    return guarded(*this, kNoDims, [&] {
      Binding const &binding = find(name);
      std::optional<ferrule_shape> shape = binding.port->holdsShape ? std::nullopt : engineShape(binding);
      for (int32_t axis = 0; shape && axis < shape->rank; ++axis)
        if (binding.lateAxes >> axis & 1) shape->dims[axis] = -1; // as in TensorRT, only its allocator is told
      return toDims(shape ? mLoaded->converted(*binding.port, FERRULE_TO_NETWORK, *shape) : binding.port->shape);
    });
  }

  Dims getTensorStrides(char const *name) const noexcept override {
    return guarded(*this, kNoDims, [&] {
      Binding const &binding = find(name);
      if (binding.port->holdsShape) return Dims{binding.port->shape.rank, {1}};
      return toDims(mLoaded->converted(*binding.port, FERRULE_TO_STRIDES, requireShape(binding)));
    });
  }

  int64_t getMaxOutputSize(char const *name) const noexcept override {
    return guarded<int64_t>(*this, -1, [&] {
      size_t bytes = 0;
      readShapeInputs();
      check(ferrule_context_output_bound(handle(), find(name).port->name.c_str(), &bytes));
      return static_cast<int64_t>(bytes);
    });
  }

  int32_t inferShapes(int32_t room, char const **missing) noexcept override {
    return guarded(*this, -1, [&] {
      int32_t count = 0;
      readShapeInputs();
      for (Binding const &binding : mBindings)
        if (lacksShape(binding) && count++ < room && missing) missing[count - 1] = binding.port->name.c_str();
      size_t bytes;
      if (!count) check(ferrule_context_memory_size(handle(), &bytes)); // which fails if the shapes do not fit together
      return count;
    });
  }

  bool allInputDimensionsSpecified() const noexcept override {
    return std::none_of(mBindings.begin(), mBindings.end(),
                        [&](Binding const &b) { return !b.port->holdsShape && lacksShape(b); });
  }

  bool allInputShapesSpecified() const noexcept override {
    return std::none_of(mBindings.begin(), mBindings.end(),
                        [&](Binding const &b) { return b.port->holdsShape && !b.address && !b.shape; });
  }

  // ---- Memory ----

  bool setTensorAddress(char const *name, void *address) noexcept override {
    return succeeds(*this, [&] { setAddress(find(name), address); });
  }

  void *getOutputTensorAddress(char const *name) const noexcept override {
    return guarded<void *>(*this, nullptr, [&] { return find(name).address; });
  }

  bool setOutputAllocator(char const *name, IOutputAllocator *allocator) noexcept override {
    return succeeds(*this, [&] {
      Binding &binding = find(name);
      if (binding.port->isInput) throw Failure(quoted(name) + " is not an output");
      mAllocators += !!allocator - !!binding.allocator;
      binding.allocator = allocator;
      setAddress(binding, binding.address);
    });
  }

  IOutputAllocator *getOutputAllocator(char const *name) const noexcept override {
    return guarded<IOutputAllocator *>(*this, nullptr, [&] { return find(name).allocator; });
  }

  size_t updateDeviceMemorySizeForShapes() noexcept override {
    return guarded<size_t>(*this, 0, [&] { return activationBytes(); });
  }

  void setDeviceMemoryV2(void *memory, int64_t size) noexcept override {
    succeeds(*this, [&] { setMemory(memory, static_cast<size_t>(size)); });
  }

  // ---- Running ----

  bool enqueueV3(cudaStream_t stream) noexcept override {
    return succeeds(*this, [&] { run(stream, mConsumed); });
  }

  bool executeV2(void *const *bindings) noexcept override {
    return succeeds(*this, [&] {
      bind(bindings, mUsesBindings);
      runAndWait();
    });
  }

  bool setInputConsumedEvent(cudaEvent_t event) noexcept override { return mConsumed = event, true; }
  cudaEvent_t getInputConsumedEvent() const noexcept override { return mConsumed; }
  void setProfiler(IProfiler *profiler) noexcept override { mProfiler = profiler; }
  IProfiler *getProfiler() const noexcept override { return mProfiler; }

  bool reportToProfiler() const noexcept override {
    return succeeds(*this, [&] {
      if (!mProfiler || mTimes.empty())
        throw Failure("no inference has been timed; one that is captured in a graph is not");
      for (auto const &[name, milliseconds] : mTimes) mProfiler->reportLayerTime(name.c_str(), milliseconds);
    });
  }

  // ---- TensorRT 8's bindings ----

  bool enqueueV2(void *const *bindings, cudaStream_t stream, cudaEvent_t *consumed) noexcept override {
    return enqueue(mBatch, bindings, stream, consumed);
  }

  bool enqueue(int32_t batch, void *const *bindings, cudaStream_t stream, cudaEvent_t *consumed) noexcept override {
    return succeeds(*this, [&] {
      bindBatch(batch, bindings);
      run(stream, consumed ? *consumed : nullptr);
    });
  }

  bool execute(int32_t batch, void *const *bindings) noexcept override {
    return succeeds(*this, [&] {
      bindBatch(batch, bindings);
      runAndWait();
    });
  }

  bool setBindingDimensions(int32_t binding, Dims dims) noexcept override {
    mUsesBindings = true;
    return setInputShape(mView->getTensorOfBinding(binding), dims);
  }
  Dims getBindingDimensions(int32_t binding) const noexcept override {
    return getTensorShape(mView->getTensorOfBinding(binding));
  }
  Dims getStrides(int32_t binding) const noexcept override {
    return getTensorStrides(mView->getTensorOfBinding(binding));
  }

  bool setInputShapeBinding(int32_t index, int32_t const *values) noexcept override {
    return succeeds(*this, [&] {
      Binding &binding = shapeBinding(index, values);
      binding.address = nullptr;
      setValues(binding, values);
    });
  }

  bool getShapeBinding(int32_t index, int32_t *values) const noexcept override {
    return succeeds(*this, [&] {
      Binding const &binding = shapeBinding(index, values);
      ferrule_shape const numbers = mLoaded->converted(*binding.port, FERRULE_TO_NETWORK, requireShape(binding));
      std::copy(numbers.dims, numbers.dims + numbers.rank, values);
    });
  }

private:
  struct Binding {
    Port const *port = nullptr;
    void *address = nullptr; // in host memory, for a shape tensor
    IOutputAllocator *allocator = nullptr;
    std::optional<ferrule_shape> shape; // the engine's, once it has been set
    uint32_t lateAxes = 0;              // those that data decides, if it has an allocator
  };
  static constexpr uint64_t kAlignment = 256;

  Binding &find(char const *name) const {
    mLoaded->port(name);
    return mBindings[mLoaded->indexOf(name)];
  }

  Binding &shapeBinding(int32_t index, void const *values) const {
    Binding &binding = find(mView->getTensorOfBinding(index));
    if (!values || !binding.port->holdsShape)
      throw Failure(quoted(binding.port->name) +
                    " is not an input whose values a profile gives, or the values are null");
    return binding;
  }

  // ---- The C API's context, which is made again after a refit ----

  static void reportFault(void *context, ferrule_log_level, char const *message) {
    auto const *self = static_cast<Context *>(context);
    if (!self->mHandle) self->ferruleReporter().error(Failure(message, FERRULE_VALUE_FAULT)); // else a call reports it
  }

  void open() const {
    int const refits = mLoaded->refits;
    Owned<ferrule_context, ferrule_context_destroy> made(
        created<ferrule_context>(ferrule_context_create, mLoaded->handle.get()));
    ferrule_context_set_log(made.get(), reportFault, const_cast<Context *>(this));
    ferrule_context_set_allocator(made.get(), allocateLate, const_cast<Context *>(this));
    check(ferrule_context_set_profile(made.get(), mProfile));
    check(ferrule_context_set_memory(made.get(), mMemory, mMemoryBytes));
    for (Binding const &b : mBindings) {
      if (b.shape) check(ferrule_context_set_shape(made.get(), b.port->name.c_str(), b.shape->rank, b.shape->dims));
      if (!b.port->holdsShape) check(ferrule_context_set_address(made.get(), b.port->name.c_str(), b.address));
    }
    mHandle.reset();
    mHandle = std::move(made);
    mRefits = refits;
  }

  ferrule_context *handle() const {
    if (mRefits != mLoaded->refits) open();
    return mHandle.get();
  }

  // ---- Shapes ----

  void setShape(Binding &binding, ferrule_shape const &declared) const {
    ferrule_shape const shape = mLoaded->converted(*binding.port, FERRULE_TO_ENGINE, declared, mBatch);
    check(ferrule_context_set_shape(handle(), binding.port->name.c_str(), shape.rank, shape.dims));
    binding.shape = shape;
  }

  template <typename T> void setValues(Binding &binding, T const *values) const {
    ferrule_shape numbers{binding.port->rank - 1, {}};
    std::copy(values, values + numbers.rank, numbers.dims);
    try {
      setShape(binding, numbers);
    } catch (Failure const &) {
      throw Failure("the values of shape tensor " + quoted(binding.port->name) + " lie outside the profile");
    }
  }

  void readShapeInputs() const {
    for (size_t i = 0; mHasShapeInputs && i < mBindings.size(); ++i) {
      Binding &binding = mBindings[i];
      if (!binding.port->holdsShape || !binding.address) continue;
      if (binding.port->type == FERRULE_INT64)
        setValues(binding, static_cast<int64_t const *>(binding.address));
      else if (binding.port->type == FERRULE_INT32)
        setValues(binding, static_cast<int32_t const *>(binding.address));
      else
        throw Failure("shape tensor " + quoted(binding.port->name) + " must be int32 or int64");
    }
  }

  void setBatch(int32_t batch) {
    if (batch < 1 || batch > mLoaded->maxBatch)
      throw Failure("the batch size is " + std::to_string(batch) + ", and the engine takes 1 to " +
                    std::to_string(mLoaded->maxBatch));
    mBatch = batch;
    for (Binding &binding : mBindings)
      if (binding.port->isInput) setShape(binding, binding.port->shape);
  }

  bool lacksShape(Binding const &binding) const {
    if (!binding.port->isInput || binding.shape) return false;
    int64_t least[std::size(ferrule_shape{}.dims)], most[std::size(least)];
    return !ferrule_engine_shape_range(mLoaded->handle.get(), mProfile, binding.port->name.c_str(), least, nullptr,
                                       most) &&
           !std::equal(least, least + binding.port->rank, most);
  }

  ferrule_shape requireShape(Binding const &binding) const {
    ferrule_shape shape{binding.port->rank, {}};
    readShapeInputs();
    check(ferrule_context_get_shape(handle(), binding.port->name.c_str(), shape.dims));
    return shape;
  }

  // Nothing while an input that it may depend on has no shape.
  std::optional<ferrule_shape> engineShape(Binding const &binding) const {
    readShapeInputs();
    auto const lacks = [&](Binding const &other) { return lacksShape(other); };
    if (binding.port->isInput ? lacks(binding) : std::any_of(mBindings.begin(), mBindings.end(), lacks))
      return std::nullopt;
    return requireShape(binding);
  }

  // ---- Memory ----

  void setAddress(Binding &binding, void *address) {
    if (!binding.port->holdsShape) check(ferrule_context_set_address(handle(), binding.port->name.c_str(), address));
    binding.address = address;
  }

  void setMemory(void *memory, size_t bytes) {
    check(ferrule_context_set_memory(handle(), memory, bytes));
    mMemory = memory;
    mMemoryBytes = bytes;
  }

  size_t activationBytes() const {
    size_t bytes = 0;
    readShapeInputs();
    check(ferrule_context_memory_size(handle(), &bytes));
    return bytes;
  }

  // The program's allocator is asked for enough for any shapes, so that the memory seldom moves.
  void allocateActivations(cudaStream_t stream) {
    size_t const needed = activationBytes();
    if (mMemory != mAllocated || needed <= mMemoryBytes) return;
    size_t const bytes = std::max(needed, static_cast<size_t>(mView->getDeviceMemorySizeV2()));
    void *memory = mAllocator->allocateAsync(bytes, kAlignment, 0, stream);
    if (!memory) throw Failure("the GPU allocator gave no memory for the activations", FERRULE_OUT_OF_MEMORY);
    void *old = std::exchange(mAllocated, memory);
    setMemory(memory, bytes);
    if (old) mAllocator->deallocateAsync(old, stream);
  }

  void *allocateOutput(Binding &binding, size_t bytes) {
    if (!binding.allocator) return nullptr;
    return binding.address = binding.allocator->reallocateOutputAsync(binding.port->name.c_str(), binding.address,
                                                                      std::max<size_t>(bytes, 1), kAlignment, mStream);
  }

  static void *allocateLate(void *context, char const *name, size_t bytes) {
    auto *self = static_cast<Context *>(context);
    return guarded<void *>(*self, nullptr, [&] { return self->allocateOutput(self->find(name), bytes); });
  }

  void allocateOutputs() {
    for (Binding &binding : mBindings) {
      if (!binding.allocator) continue;
      ferrule_shape const shape = requireShape(binding);
      int64_t const count = volume(shape.rank, shape.dims);
      for (int32_t axis = 0; axis < shape.rank; ++axis) binding.lateAxes |= uint32_t{shape.dims[axis] < 0} << axis;
      void *address =
          binding.lateAxes ? nullptr : allocateOutput(binding, count * ferrule_dtype_size(binding.port->type));
      if (!binding.lateAxes && !address)
        throw Failure("the allocator of output " + quoted(binding.port->name) + " gave no memory",
                      FERRULE_OUT_OF_MEMORY);
      check(ferrule_context_set_address(handle(), binding.port->name.c_str(), address));
    }
  }

  // ---- Running ----

  // In TensorRT 8 each profile has its own stretch of the bindings.
  void bind(void *const *bindings, bool byProfile) {
    if (!bindings) throw Failure("the bindings are null");
    if (byProfile) bindings += mProfile * mBindings.size();
    for (size_t i = 0; i < mBindings.size(); ++i)
      if (bindings[i] != mBindings[i].address && !(byProfile && mBindings[i].port->holdsShape))
        setAddress(mBindings[i], bindings[i]);
  }

  // TensorRT 8 has no int64, so a program for it that never asked would exchange int32 with such a tensor.
  void bindBatch(int32_t batch, void *const *bindings) {
    for (Binding const &binding : mBindings)
      if (binding.port->type == FERRULE_INT64 && !binding.port->typeWasAsked && !binding.port->holdsShape)
        throw Failure(quoted(binding.port->name) +
                      " is int64, where TensorRT 8 had int32. Build the engine with the headers "
                      "in tensorrt-8 or with an int32 I/O format, or ask for the binding's data type");
    if (mLoaded->maxBatch && batch != mBatch) setBatch(batch);
    bind(bindings, true);
  }

  static void noteTime(void *context, char const *nodes, double milliseconds) {
    static_cast<Context *>(context)->mTimes.emplace_back(nodes, static_cast<float>(milliseconds));
  }

  void run(cudaStream_t stream, cudaEvent_t consumed) {
    mStream = stream;
    readShapeInputs();
    if (mAllocators) allocateOutputs();
    if (mAllocator) allocateActivations(stream);
    if (mProfiler) {
      mTimes.clear();
      check(ferrule_context_profile(handle(), stream, noteTime, this));
      if (getEnqueueEmitsProfile() && !mTimes.empty()) reportToProfiler();
    } else {
      check(ferrule_context_enqueue(handle(), stream));
    }
    for (size_t i = 0; mAllocators && i < mBindings.size(); ++i)
      if (Binding const &b = mBindings[i]; b.allocator)
        b.allocator->notifyShape(b.port->name.c_str(),
                                 toDims(mLoaded->converted(*b.port, FERRULE_TO_NETWORK, requireShape(b))));
    if (!consumed) return;
    DeviceScope const scope;
    check(ferrule_stream_record(stream, consumed));
  }

  void runAndWait() {
    DeviceScope const scope;
    run(nullptr, nullptr);
    check(ferrule_stream_wait(nullptr));
    check(ferrule_context_status(handle()));
  }

  std::shared_ptr<Loaded> const mLoaded;
  std::unique_ptr<ICudaEngine> const mView;
  mutable std::vector<Binding> mBindings;
  mutable Owned<ferrule_context, ferrule_context_destroy> mHandle;
  mutable int mRefits = 0;
  int32_t mProfile = 0, mBatch = 1, mAllocators = 0;
  bool mHasShapeInputs = false, mUsesBindings = NV_TENSORRT_MAJOR < 10;
  IGpuAllocator *const mAllocator;
  void *mMemory = nullptr, *mAllocated = nullptr; // the second is the allocator's
  size_t mMemoryBytes = 0;
  cudaStream_t mStream = nullptr;
  cudaEvent_t mConsumed = nullptr;
  IProfiler *mProfiler = nullptr;
  std::vector<std::pair<std::string, float>> mTimes;
};

IExecutionContext *createContext(ICudaEngine const &engine, ExecutionContextAllocationStrategy strategy) {
  return madeBy(engine, new Context(loadedOf(engine), strategy != ExecutionContextAllocationStrategy::kUSER_MANAGED));
}

} // namespace nvinfer1::ferrule_impl
