#include "harness/device/cuda_memory.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "harness/device/gpu_code.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"

namespace attnfuzz {
namespace {

/// The driver is reached through the runtime, so that the program loads on a machine without one.
template <class Function>
Function* entry_point(const char* name) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, nullptr);
#endif
  if (status != cudaSuccess || address == nullptr) throw Error(fmt::format("the CUDA driver lacks {}", name));
  return reinterpret_cast<Function*>(address);
}

/// The gaps of a sparse region are tiled with a few blocks of zeros, each mapped many times.
constexpr std::array<std::int64_t, 3> kFillerBytes{64 * kGranule, 8 * kGranule, kGranule};

}  // namespace

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define ATTNFUZZ_DRIVER_CALL(name) decltype(::name)* name = entry_point<decltype(::name)>(#name)

void check_gpu_loads_any(const std::vector<std::string>& fat_binaries) {
  CUresult result = CUDA_SUCCESS;
  for (const std::string& image : fat_binaries) {
    CUmodule loaded = nullptr;
    result = entry_point<decltype(cuModuleLoadData)>("cuModuleLoadData")(&loaded, image.data());
    if (result == CUDA_SUCCESS) entry_point<decltype(cuModuleUnload)>("cuModuleUnload")(loaded);
    if (result != CUDA_ERROR_NO_BINARY_FOR_GPU && result != CUDA_ERROR_UNSUPPORTED_PTX_VERSION) return;
  }
  if (result == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  entry_point<decltype(cuGetErrorString)>("cuGetErrorString")(result, &text);
  throw Error(fmt::format("cannot load the library's device code: {}", text));
}

struct CudaMemory::Driver {
  ATTNFUZZ_DRIVER_CALL(cuGetErrorString);
  ATTNFUZZ_DRIVER_CALL(cuMemGetAllocationGranularity);
  ATTNFUZZ_DRIVER_CALL(cuMemAddressReserve);
  ATTNFUZZ_DRIVER_CALL(cuMemAddressFree);
  ATTNFUZZ_DRIVER_CALL(cuMemCreate);
  ATTNFUZZ_DRIVER_CALL(cuMemRelease);
  ATTNFUZZ_DRIVER_CALL(cuMemMap);
  ATTNFUZZ_DRIVER_CALL(cuMemUnmap);
  ATTNFUZZ_DRIVER_CALL(cuMemSetAccess);

  CUmemAllocationProp properties{};
  std::array<CUmemGenericAllocationHandle, kFillerBytes.size()> fillers{};

  void check(CUresult result, const char* action) const {
    if (result == CUDA_SUCCESS) return;
    const char* text = "unknown error";
    cuGetErrorString(result, &text);
    throw Error(fmt::format("cannot {} on the GPU: {}", action, text));
  }

  CUmemGenericAllocationHandle allocate(std::int64_t bytes) const {
    CUmemGenericAllocationHandle handle = 0;
    check(cuMemCreate(&handle, bytes, &properties, 0), "allocate memory");
    return handle;
  }
};

namespace {

class CudaRegion final : public Region {
 public:
  CudaRegion(CudaMemory::Driver& driver, std::int64_t bytes) : driver_(driver), bytes_(bytes) {
    driver_.check(driver_.cuMemAddressReserve(&start_, bytes + 2 * kGranule, kGranule, 0, 0),
                  "reserve addresses");
  }
  CudaRegion(const CudaRegion&) = delete;
  CudaRegion& operator=(const CudaRegion&) = delete;
  ~CudaRegion() override {
    // Unmapping does not wait for work that still uses the memory.
    cudaDeviceSynchronize();
    for (const Extent& extent : mapped_) driver_.cuMemUnmap(address(extent.begin), extent.size());
    driver_.cuMemAddressFree(start_, bytes_ + 2 * kGranule);
  }

  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver gives addresses as integers.
  std::byte* data() const override { return reinterpret_cast<std::byte*>(address(0)); }

  void populate(std::span<const Extent> live) {
    for (std::size_t i = 0; i < live.size();) {
      Extent run{live[i].begin / kGranule * kGranule, round_up(live[i].end, kGranule)};
      for (++i; i < live.size() && live[i].begin < run.end + kGranule; ++i)
        run.end = round_up(live[i].end, kGranule);
      map_fillers_up_to(run.begin);
      map_own(run);
    }
    map_fillers_up_to(bytes_);
    const CUmemAccessDesc access{driver_.properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    driver_.check(driver_.cuMemSetAccess(address(0), bytes_, &access, 1), "open memory for access");
    for (const Extent& extent : to_clear_) cudaMemsetAsync(data() + extent.begin, 0, extent.size(), nullptr);
    if (const cudaError_t status = cudaStreamSynchronize(nullptr); status != cudaSuccess) {
      throw Error(fmt::format("cannot clear memory on the GPU: {}", cudaGetErrorString(status)));
    }
  }

 private:
  CUdeviceptr address(std::int64_t offset) const { return start_ + kGranule + offset; }

  void map_own(Extent extent) {
    const CUmemGenericAllocationHandle handle = driver_.allocate(extent.end - extent.begin);
    const CUresult result = driver_.cuMemMap(address(extent.begin), extent.size(), 0, handle, 0);
    driver_.cuMemRelease(handle);  // The mapping keeps the memory alive.
    driver_.check(result, "map memory");
    mapped_.push_back(extent);
    to_clear_.push_back(extent);
  }

  void map_fillers_up_to(std::int64_t end) {
    std::int64_t at = mapped_.empty() ? 0 : mapped_.back().end;
    for (std::size_t i = 0; i < kFillerBytes.size(); ++i) {
      for (; end - at >= kFillerBytes[i]; at += kFillerBytes[i]) {
        if (driver_.fillers[i] == 0) driver_.fillers[i] = driver_.allocate(kFillerBytes[i]);
        driver_.check(driver_.cuMemMap(address(at), kFillerBytes[i], 0, driver_.fillers[i], 0), "map memory");
        mapped_.push_back({at, at + kFillerBytes[i]});
        if (!std::exchange(filler_cleared_[i], true)) to_clear_.push_back(mapped_.back());
      }
    }
  }

  CudaMemory::Driver& driver_;
  std::int64_t bytes_;
  CUdeviceptr start_ = 0;
  std::vector<Extent> mapped_;
  std::vector<Extent> to_clear_;
  std::array<bool, kFillerBytes.size()> filler_cleared_{};
};

}  // namespace

CudaMemory::CudaMemory() : driver_(std::make_unique<Driver>()) {
  driver_->properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  driver_->properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  cudaGetDevice(&driver_->properties.location.id);
  std::size_t granule = 0;
  driver_->check(driver_->cuMemGetAllocationGranularity(&granule, &driver_->properties,
                                                        CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                 "use virtual memory");
  if (kGranule % granule != 0)
    throw Error(fmt::format("this GPU maps memory in units of {} bytes, which is too coarse", granule));
}

CudaMemory::~CudaMemory() {
  for (const CUmemGenericAllocationHandle filler : driver_->fillers) {
    if (filler != 0) driver_->cuMemRelease(filler);
  }
}

std::unique_ptr<Region> CudaMemory::map(std::int64_t bytes, std::span<const Extent> live) {
  auto region = std::make_unique<CudaRegion>(*driver_, bytes);
  region->populate(live);
  return region;
}

}  // namespace attnfuzz
