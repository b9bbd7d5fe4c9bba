// judge_align() of ops.h.
#include <algorithm>

#include "harness/judge/ops.h"
#include "harness/verdicts/compare.h"
#include "reference/exchange/steps.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

// Takes the place of the expert of a route that stands in two places.
constexpr float kTwice = -2;

Tensor integers_as_values(const Tensor& tensor) {
  const std::span<const int32_t> integers = tensor.values<int32_t>();
  return f32_tensor(tensor.shape(), std::vector<float>(integers.begin(), integers.end()));
}

// Among the first `used` entries of that output. What is expected of one is the nearest value in range.
std::optional<Mismatch> out_of_range(const Submission& submission, const std::string& name, int64_t used,
                                     float least, float most) {
  const Tensor actual = integers_as_values(require_tensor(submission.outputs, name));
  std::vector<float> expected = to_floats(actual);
  for (float& value : std::span(expected).first(used)) value = std::clamp(value, least, most);
  return compare_bits({name, &kF32, f32_tensor(actual.shape(), expected), actual});
}

// Returns, for each route, the expert of the block in which it stands, or -1.
std::vector<float> experts_of_routes(const Submission& submission, const Tensor& wanted, int64_t used) {
  const std::span<const int32_t> sorted = submission.outputs.at("sorted_routes").values<int32_t>();
  const std::span<const int32_t> blocks = submission.outputs.at("block_experts").values<int32_t>();
  const int64_t alignment = std::get<AlignSpec>(submission.test_case.problem.op).alignment;
  std::vector<float> found(wanted.size(), -1);
  std::vector<uint8_t> seen(wanted.size());
  for (int64_t entry = 0; entry < used; ++entry) {
    const int32_t route = sorted[entry];
    if (route >= wanted.size()) continue;
    const int32_t expert = blocks[entry / alignment];
    const bool matters = expert >= 0 || wanted.values<int32_t>()[route] >= 0;
    if (matters) found[route] = std::exchange(seen[route], 1) != 0 ? kTwice : static_cast<float>(expert);
  }
  return found;
}

std::optional<Mismatch> first_misplaced(const Submission& submission, const Tensor& wanted) {
  const Problem& problem = submission.test_case.problem;
  const auto& [experts, alignment] = std::get<AlignSpec>(problem.op);
  const Tensor& count = require_tensor(submission.outputs, "padded_count");
  const int64_t used = count.values<int32_t>().front();
  if (used < 0 || used > require_tensor(submission.outputs, "sorted_routes").size() ||
      used % alignment != 0) {
    return mismatch_at({"padded_count", &kF32, integers_as_values(run_align(problem, {}).at("padded_count")),
                        integers_as_values(count)},
                       {1});
  }
  const Tensor map = problem.find("expert_map");
  const auto last_expert = static_cast<float>(map ? std::ranges::max(map.values<int32_t>()) : experts - 1);
  if (auto mismatch = out_of_range(submission, "block_experts", used / alignment, -1, last_expert))
    return mismatch;
  if (auto mismatch = out_of_range(submission, "sorted_routes", used, 0, HUGE_VALF)) return mismatch;
  return compare_bits({"route_experts", &kF32, integers_as_values(wanted),
                       f32_tensor(wanted.shape(), experts_of_routes(submission, wanted, used))});
}

}  // namespace

Judgement judge_align(const Submission& submission) {
  const Problem& problem = submission.test_case.problem;
  const Tensor wanted = local_ids(problem, std::get<AlignSpec>(problem.op).experts);
  const Evidence evidence{wanted.dim(0), wanted.size()};
  if (auto mismatch = first_misplaced(submission, wanted))
    return failed({cause::FailedTest::Test::Sorting, Verdict::ValidSet}, std::move(*mismatch), evidence);
  const bool is_blind = wanted.size() > 0 && std::ranges::max(wanted.values<int32_t>()) < 0;
  return is_blind ? without_signal(evidence) : passed(Verdict::ValidSet, evidence);
}

}  // namespace moecheck
