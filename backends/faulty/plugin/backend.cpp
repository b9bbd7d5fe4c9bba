// The backend `faulty`: the model kernel behind the ABI, with a tactic for each fault.
#include <moecheck/backend.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "backends/faulty/kernel.h"
#include "backends/faulty/plugin/device.h"
#include "reference/core/error.h"
#include "reference/exchange/received_call.h"

namespace moecheck::faulty {
namespace {

// The worker's guards are at least this long.
constexpr size_t kBytesPastOutput = 4096;

DType dtype_of(DLDataType type) {
  if (type.code == kDLBfloat) return DType::BF16;
  const char* kind = type.code == kDLFloat ? "F" : type.code == kDLInt ? "I" : "U";
  return parse_dtype(kind + std::to_string(type.bits));
}

// A tensor in the caller's memory, whose rows may be padded.
struct Argument {
  explicit Argument(const DLTensor& given)
      : flat(Tensor::view(dtype_of(given.dtype), Shape(given.shape, given.shape + given.ndim), given.data,
                          {})),
        padded(given.ndim == 2 && flat.dim(0) > 1 && given.strides[0] != flat.dim(1)),
        row_bytes(padded ? given.strides[0] * byte_width(flat.dtype()) : 0) {}

  Tensor read() const {
    if (!padded) return flat;
    Tensor rows = Tensor::uninitialized(flat.dtype(), flat.shape());
    for (int64_t row = 0; row < rows.dim(0); ++row) {
      const std::span<std::byte> to = rows[row].mutable_bytes();
      std::memcpy(to.data(), flat.bytes().data() + row * row_bytes, to.size());
    }
    return rows;
  }

  Tensor flat;  // as if they were not
  bool padded;
  size_t row_bytes;
};

Params::Value value_of(const moecheck_param& param) {
  if (param.type == MOECHECK_BOOL) return param.integer != 0;
  if (param.type == MOECHECK_INT) return param.integer;
  if (param.type == MOECHECK_REAL) return param.real;
  return std::string(param.text);
}

const std::vector<Fault>& tactics() {
  static const std::vector<Fault> table = [] {
    std::vector<Fault> all = controls();
    all.insert(all.end(), all_faults().begin(), all_faults().end());
    all.insert(all.end(), mutations().begin(), mutations().end());
    return all;
  }();
  return table;
}

// A call with its addresses, which outlives the ABI's description of it, as a graph's node does.
class Launch {
 public:
  explicit Launch(const moecheck_call& call) : fault_(&find_by_name(tactics(), call.tactic, "fault")) {
    for (const moecheck_param& param : std::span(call.params, call.param_count))
      params_.set(param.key, value_of(param));
    for (const moecheck_tensor& input : std::span(call.inputs, call.input_count))
      inputs_.emplace(input.name, Argument(input.tensor));
    for (const moecheck_tensor& output : std::span(call.outputs, call.output_count))
      outputs_[output.name] = Argument(output.tensor).flat;
  }

  const Fault& fault() const { return *fault_; }
  // Touches no data.
  Call outline() const { return make_call(receive(CallPart::Shapes)); }

  void run(std::span<std::byte> workspace, uint64_t earlier_calls) {
    static std::map<const Fault*, Caches> caches;
    const ReceivedCall received = receive(CallPart::Data);
    Call call = make_call(received);
    while (fault_->hangs && fault_->applies(call)) std::this_thread::sleep_for(std::chrono::hours(1));
    Surroundings& around = call.surroundings;
    around.workspace = {reinterpret_cast<float*>(workspace.data()), workspace.size() / sizeof(float)};
    around.earlier_calls = earlier_calls;
    around.caches = &caches[fault_];
    if (Tensor out = find_tensor(outputs_, "out"))
      around.past_out = {out.mutable_bytes().data() + out.bytes().size(), kBytesPastOutput};
    const TensorMap results = received.reply(run_kernel(*fault_, std::move(call)));
    for (auto& [name, output] : outputs_) {
      const std::span<const std::byte> bytes = require_tensor(results, name).bytes();
      if (bytes.size() != output.bytes().size()) refuse("'{}' has another size than the op gives it", name);
      std::ranges::copy(bytes, output.mutable_bytes().begin());
    }
  }

 private:
  ReceivedCall receive(CallPart part) const {
    TensorMap tensors;
    for (const auto& [name, input] : inputs_)
      tensors[name] = part == CallPart::Data ? input.read() : input.flat;
    if (part == CallPart::Data && fault_->receive != nullptr) {
      if (const Call call = outline(); fault_->applies(call)) fault_->receive(call, tensors);
    }
    return receive_call(params_, tensors, part);
  }

  Call make_call(const ReceivedCall& received) const {
    Surroundings around;
    if (const auto logits = inputs_.find("logits"); logits != inputs_.end() && logits->second.padded)
      around.unstrided_logits = logits->second.flat;
    Call call(received.problem, around);
    call.quantized_x = received.quantized_x;
    call.mutation = fault_->mutation;
    return call;
  }

  const Fault* fault_;
  Params params_;
  std::map<std::string, Argument> inputs_;
  TensorMap outputs_;
};

// No exception may cross the ABI.
moecheck_status with_launch(const moecheck_call* call, const moecheck_reply* reply,
                            const std::function<void(Launch&)>& body) {
  try {
    Launch launch(*call);
    body(launch);
    return MOECHECK_OK;
  } catch (const std::exception& error) {
    return moecheck_refuse(reply, MOECHECK_ERROR, error.what());
  }
}

bool makes(const Fault& fault, Claim claim) { return fault.claim == claim || fault.claim == Claim::All; }

void describe(const moecheck_reply* reply) {
  std::vector<std::string> names;
  for (const Fault& tactic : tactics()) names.emplace_back(tactic.name);
  moecheck_put_text(reply, "name", "faulty");
  moecheck_put_text(reply, "version", BACKEND_VERSION);
  moecheck_put_text(reply, "tactics", join(names).c_str());
  moecheck_put_text(reply, "features", (join(all_features()) + "," + kSimulatedRanksFeature).c_str());
}

moecheck_status open_device(int32_t device_index, void** instance, const moecheck_reply* reply) {
  if (device_index != 0) return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "the only device is 0");
  *instance = new (std::nothrow) FakeDevice;
  if (*instance == nullptr) return moecheck_refuse(reply, MOECHECK_ERROR, "out of memory");
  // It names no architecture, so a verdict must allow for the narrowest accumulator of any.
  moecheck_put_text(reply, "device", "simulated");
  return MOECHECK_OK;
}

moecheck_status accept_call(void* /*instance*/, const moecheck_call* call, const moecheck_reply* reply) {
  bool applies = false;
  const moecheck_status status = with_launch(call, reply, [&](const Launch& launch) {
    const Call outline = launch.outline();
    const bool scales_by_batch = outline.scheme.activations.per_tensor() && !outline.has("x_scale");
    applies = launch.fault().applies(outline);
    moecheck_put_bool(reply, "deterministic", makes(launch.fault(), Claim::Deterministic));
    moecheck_put_bool(reply, "batch_invariant",
                      makes(launch.fault(), Claim::BatchInvariant) && !scales_by_batch);
  });
  if (status != MOECHECK_OK || applies) return status;
  return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "the fault cannot touch this case");
}

moecheck_status declare(void* /*instance*/, const moecheck_call* call, const moecheck_reply* reply) {
  return with_launch(call, reply, [&](const Launch& launch) {
    if (makes(launch.fault(), Claim::Fp32Sum)) moecheck_put_text(reply, "combine", "f32");
    if (launch.fault().claim != Claim::Deterministic) return;
    moecheck_put_int(reply, "gemm2.splits", kAtomicSplits);
    moecheck_put_bool(reply, "gemm2.narrow_splits", 1);
  });
}

size_t workspace_bytes(const Launch& launch) { return launch.outline().workspace_floats() * sizeof(float); }

moecheck_status size_workspace(void* /*instance*/, void* /*prepared*/, const moecheck_call* call,
                               size_t* bytes, const moecheck_reply* reply) {
  return with_launch(call, reply, [&](const Launch& launch) {
    *bytes = launch.fault().caches_workspace ? 0 : workspace_bytes(launch);
  });
}

moecheck_status run(void* instance, void* /*prepared*/, const moecheck_call* call,
                    const moecheck_reply* reply) {
  FakeDevice& device = *static_cast<FakeDevice*>(instance);
  return with_launch(call, reply, [&](Launch& launch) {
    const std::span<std::byte> workspace =
        launch.fault().caches_workspace
            ? device.cached_workspace(workspace_bytes(launch))
            : std::span(static_cast<std::byte*>(call->workspace), call->workspace_size);
    device.launch([&device, launch, workspace]() mutable { launch.run(workspace, device.count_launch()); },
                  launch.fault().on_default_stream);
  });
}

constexpr moecheck_backend kBackend{
    .size = sizeof(moecheck_backend),
    .abi_version = MOECHECK_ABI_VERSION,
    .describe = describe,
    .open = open_device,
    .close = [](void* instance) { delete static_cast<FakeDevice*>(instance); },
    .accept = accept_call,
    .profile = declare,
    .workspace_size = size_workspace,
    .run = run,
    .device = &FakeDevice::services};

}  // namespace
}  // namespace moecheck::faulty

const moecheck_backend* moecheck_get_backend() { return &moecheck::faulty::kBackend; }
