// The C entry point that backends/python/moecheck/_entry.py calls. Both come from one build, so it has no
// version.
#include <moecheck/backend.h>

#include <cfenv>
#include <future>

#include "harness/entry/requests.h"
#include "json/reader.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

enum class EntryStatus : uint8_t { Answered, BadInput, NoMemory, Broken };

// The tensor is contiguous and on the host, and outlives the request.
Tensor borrowed(const DLTensor& tensor) {
  const std::string kind = tensor.dtype.code == kDLBfloat  ? "BF"
                           : tensor.dtype.code == kDLFloat ? "F"
                           : tensor.dtype.code == kDLInt   ? "I"
                                                           : "U";
  const DType dtype = parse_dtype(kind + std::to_string(tensor.dtype.bits));
  const Shape shape(tensor.shape, tensor.shape + tensor.ndim);
  if (element_count(shape) == 0) return {dtype, shape};
  return Tensor::view(dtype, shape, static_cast<const std::byte*>(tensor.data) + tensor.byte_offset, nullptr);
}

// The caller's threads, and the OpenMP team that it shares with torch, may be set to flush subnormals. A new
// thread gets a team of its own.
EntryMessage answer_in_own_thread(const EntryMessage& request) {
  return std::async(std::launch::async,
                    [&] {
                      std::fesetenv(FE_DFL_ENV);
                      return answer_request(request);
                    })
      .get();
}

}  // namespace
}  // namespace moecheck

// Gives each tensor of the answer to `take_tensor`, which copies it, and then the answer's JSON, or the
// message of an error, to `take_text`. Returns an EntryStatus.
extern "C" [[gnu::visibility("default")]] int moecheck_entry(
    const char* json, size_t count, const char* const* names, const DLTensor* const* tensors,
    void (*take_tensor)(const char* name, const char* dtype, int rank, const int64_t* shape,
                        const void* data),
    void (*take_text)(const char* text)) {
  using namespace moecheck;
  const auto end = [&](EntryStatus status, const char* text) {
    take_text(text);
    return static_cast<int>(status);
  };
  try {
    EntryMessage request{parse_json(json, "the request")};
    for (size_t i = 0; i < count; ++i) request.tensors[names[i]] = borrowed(*tensors[i]);
    const EntryMessage answer = answer_in_own_thread(request);
    for (const auto& [name, tensor] : answer.tensors) {
      if (tensor)
        take_tensor(name.c_str(), to_string(tensor.dtype()).c_str(), tensor.rank(), tensor.shape().data(),
                    tensor.bytes().data());
    }
    return end(EntryStatus::Answered, to_json_text(answer.fields).c_str());
  } catch (const InputError& error) {
    return end(EntryStatus::BadInput, error.what());
  } catch (const std::bad_alloc&) {
    return end(EntryStatus::NoMemory, "the reference ran out of memory");
  } catch (const std::exception& error) {
    return end(EntryStatus::Broken, error.what());
  }
}
