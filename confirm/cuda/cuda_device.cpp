#include "confirm/cuda/cuda_device.h"

#include <cuda_runtime_api.h>

#include <stdexcept>

#include "confirm/cuda/kernels.h"

namespace moecheck::confirm {
namespace {

void require(cudaError_t status, const std::string& what = "the device failed") {
  if (status != cudaSuccess) throw std::runtime_error(what + ": " + cudaGetErrorString(status));
}

// Device memory that grows as needed, since allocating it anew would cost more than most calls.
class Buffer {
 public:
  template <typename Element>
  Element* upload(const std::vector<Element>& values) {
    const size_t bytes = values.size() * sizeof(Element);
    if (bytes > capacity_) {
      void* memory = nullptr;
      require(cudaMalloc(&memory, bytes));
      memory_.reset(memory);
      capacity_ = bytes;
    }
    require(cudaMemcpy(memory_.get(), values.data(), bytes, cudaMemcpyHostToDevice));
    return static_cast<Element*>(memory_.get());
  }

  // Waits for the last launch, and reports its failure.
  template <typename Element>
  std::vector<Element> download(size_t count) const {
    require(cudaGetLastError());
    std::vector<Element> values(count);
    require(cudaMemcpy(values.data(), memory_.get(), count * sizeof(Element), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  std::unique_ptr<void, decltype(&cudaFree)> memory_{nullptr, cudaFree};
  size_t capacity_ = 0;
};

// Each call selects the device again, because that choice belongs to the calling thread.
class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index) {
    require(cudaGetDeviceProperties(&properties_, index), "cannot open CUDA device " + std::to_string(index));
  }

  std::string name() const override { return properties_.name; }
  int capability() const override { return 10 * properties_.major + properties_.minor; }

  std::vector<uint32_t> evaluate(Function function, const std::vector<uint32_t>& x,
                                 const std::vector<uint32_t>& y) override {
    require(cudaSetDevice(index_));
    launch_function(function, results_.upload(x), operands_.upload(y), x.size());
    return results_.download<uint32_t>(x.size());
  }

  std::vector<uint64_t> checksums(Function function, const std::vector<uint32_t>& blocks) override {
    require(cudaSetDevice(index_));
    launch_checksums(function, operands_.upload(blocks),
                     results_.upload(std::vector<uint64_t>(blocks.size())), blocks.size());
    return results_.download<uint64_t>(blocks.size());
  }

  std::vector<Tile> multiply(Instruction instruction, const std::vector<Tile>& tiles) override {
    require(cudaSetDevice(index_));
    const auto launch = instruction >= Instruction::WgmmaBf16 ? launch_wgmma : launch_mma;
    launch(instruction, results_.upload(tiles), tiles.size());
    return results_.download<Tile>(tiles.size());
  }

 private:
  int index_;
  cudaDeviceProp properties_{};
  Buffer operands_;
  Buffer results_;
};

}  // namespace

std::unique_ptr<Device> open_cuda_device(int index) { return std::make_unique<CudaDevice>(index); }

}  // namespace moecheck::confirm
