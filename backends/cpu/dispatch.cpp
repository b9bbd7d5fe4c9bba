#include "dispatch.h"

#include <algorithm>

#include "quantizer.h"
#include "scheme.h"

namespace cpu_backend {
namespace {

constexpr int64_t kSentGroup = 128;

}  // namespace

int64_t physical_experts(const Call& call) {
  return moecheck_int(&call, "experts", 0) + moecheck_int(&call, "redundant", 0);
}

Choices physical_choices(const Call& call, Choices choices) {
  const int64_t experts = moecheck_int(&call, "experts", 0);
  const DLTensor* replicas = moecheck_input(&call, "replicas");
  const bool hashes = choice(call, "replica_choice", {"hash", "cycle"}) == 0;
  for (int64_t position = 0; position < std::ssize(choices.ids); ++position) {
    int32_t& id = choices.ids[position];
    if (id >= experts) id = -1;
    if (id < 0 || replicas == nullptr) continue;
    const int64_t token = position / choices.slots;
    const int64_t key = hashes ? token * 2654435769 % (int64_t{1} << 32) : token;
    id = static_cast<int32_t>(
        load_integer(*replicas, id, key % load_integer(required_input(call, "replica_counts"), id)));
  }
  return choices;
}

bool travels_in_fp8(const Call& call) { return choice(call, "dispatch", {"plain", "fp8"}) == 1; }

bool takes_sent_codes(const Call& call) {
  if (moecheck_input(&call, "x_q") != nullptr) return true;
  const Storage wanted = read_scheme(call).activations;
  return travels_in_fp8(call) && wanted.element == Type::E4m3 && wanted.scale == Type::F32 &&
         wanted.coverage == Coverage::Block && wanted.block_columns == kSentGroup;
}

int64_t Fp8Rows::groups() const { return blocks_in(width, kSentGroup); }

Fp8Rows send_in_fp8(const Rows& x) {
  Fp8Rows sent{x.width, std::vector<uint8_t>(x.values.size())};
  Rows scaled = x;
  for (int64_t row = 0; row < x.count; ++row) {
    for (int64_t first = 0; first < x.width; first += kSentGroup) {
      const std::span<float> group = scaled[row].subspan(first, std::min(kSentGroup, x.width - first));
      const float amax = std::max(largest_magnitude(group), 1e-4F);
      sent.scales.push_back(amax * (1.0F / 448));
      for (float& value : group) value *= 448 / amax;
    }
  }
  store(Type::E4m3, scaled.values, sent.codes.data(), 0);
  return sent;
}

Rows receive_fp8(const Call& call, const Fp8Rows& sent) {
  Rows x(std::ssize(sent.codes) / sent.width, sent.width);
  load(Type::E4m3, sent.codes.data(), 0, x.values);
  for (int64_t row = 0; row < x.count; ++row) {
    for (int64_t c = 0; c < x.width; ++c) x[row][c] *= sent.scales[row * sent.groups() + c / kSentGroup];
  }
  if (!takes_sent_codes(call)) round_each(read_scheme(call).dtype, x.values);
  return x;
}

}  // namespace cpu_backend
