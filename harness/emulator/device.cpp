// A PyTorch device whose memory is host memory. This file allocates and makes views.
// Every other operator goes to Python; see npu_emulator/stream.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

// Python reads and writes these through ctypes; see npu_emulator/native.py.
extern "C" {
int current_device = 0;
std::atomic<size_t> bytes_used{0};
size_t bytes_peak = 0;
void* (*pool_allocate)(size_t) = nullptr;  // while set, the sleep pool owns new memory
}

namespace {

using std::optional;
constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr size_t kHeader = 64;  // before each block: its size. It keeps the CPU's alignment.

c10::Device device() { return {kNpu, static_cast<c10::DeviceIndex>(current_device)}; }

c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, device()); }

void free_block(void* block) {
  bytes_used -= *static_cast<size_t*>(block);
  c10::free_cpu(block);
}

// The pool keeps the memory. The byte before it tells the pool whether a tensor still uses it.
void leave_pool(void* data) { static_cast<char*>(data)[-1] = 0; }

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (pool_allocate && size) {
      void* data = pool_allocate(size);
      return {data, data, leave_pool, device()};
    }
    void* block = c10::alloc_cpu(kHeader + size);
    *static_cast<size_t*>(block) = size;
    bytes_peak = std::max(bytes_peak, bytes_used += size);
    return {static_cast<char*>(block) + kHeader, block, free_block, device()};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
} allocator;

// There is one stream, and its work is always done.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::Device getDevice() const override { return device(); }
  c10::Device exchangeDevice(c10::Device) const override { return device(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 16; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), size);
  }
};

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
                 optional<at::Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype,
                         optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

// Returns a CPU tensor over the same bytes, which keeps them alive.
at::Tensor on_host(const at::Tensor& tensor) {
  auto options = at::TensorOptions(tensor.dtype()).device(at::kCPU);
  auto keep = [storage = tensor.storage()](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep, options);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(npu_emulator, library) {
  c10::SetAllocator(kNpu, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("on_host", on_host);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  using SetStorage = at::Tensor& (*)(at::Tensor&, at::Storage);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("resize_", at::native::resize_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<SetStorage>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}
