#include "harness/entry/requests.h"

#include "cases/files/json.h"
#include "cases/files/vector_file.h"
#include "cases/recorded_case.h"
#include "harness/diagnose/diagnosis.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/layer/named_profiles.h"
#include "reference/ops/ops.h"
#include "reference/ops/request.h"
#include "reports/console.h"
#include "reports/results_json.h"

namespace moecheck {
namespace {

constexpr double kMostStageBytesLoaded = 1e9;

// A mismatch may cover only some rows. The others count as right.
void add_mismatch(const Mismatch& mismatch, const Tensor& whole, EntryMessage& answer) {
  answer.fields["stage"] = mismatch.stage;
  if (!mismatch.rows || !whole) {
    answer.tensors.insert({{"expected", mismatch.expected}, {"wrong", mismatch.wrong}});
    return;
  }
  const Tensor expected = f32_tensor(whole.shape(), to_floats(whole));
  const Tensor wrong(DType::U8, whole.shape());
  for (int64_t i = 0; i < std::ssize(*mismatch.rows); ++i) {
    std::ranges::copy(mismatch.expected[i].bytes(), expected[(*mismatch.rows)[i]].mutable_bytes().begin());
    std::ranges::copy(mismatch.wrong[i].bytes(), wrong[(*mismatch.rows)[i]].mutable_bytes().begin());
  }
  answer.tensors.insert({{"expected", expected}, {"wrong", wrong}});
}

EntryMessage judge_recording(const Case& test, const Params& profile, const std::string& arch) {
  declared_profile(profile, test.problem);  // a mistake in it is the caller's, and no failure of the kernel
  Examination examination =
      Examiner(std::make_shared<WeightCache>(), ProfileChoice("")).examine_recording(test, profile, arch);
  EntryMessage answer;
  if (examination.result.failed()) {
    diagnose(test, examination);
    name_known_fault(test, examination);
  }
  if (const std::optional<Mismatch>& mismatch = examination.judgement.mismatch)
    add_mismatch(*mismatch, find_tensor(examination.outputs, mismatch->stage), answer);
  answer.fields["result"] = result_json(examination.result);
  answer.fields["report"] = result_details(examination.result);
  return answer;
}

EntryMessage judge_tensors(const EntryMessage& request, const Params& profile) {
  TensorMap tensors = request.tensors;
  const Tensor out = require_tensor(tensors, "out");
  tensors.erase("out");
  const Case test{.problem = read_request(params_from_json(member(request.fields, "params")), tensors),
                  .recorded = {{"out", out}}};
  if (const TensorType wanted = output_types(test.problem).at("out");
      out.shape() != wanted.shape || out.dtype() != wanted.dtype)
    refuse("out must be {}, not {}", to_string(wanted), to_string(TensorType{out.dtype(), out.shape()}));
  return judge_recording(test, profile, scalar_members(request.fields).text("arch"));
}

void add_tensors(const std::string& prefix, const TensorMap& tensors, EntryMessage& answer) {
  for (const auto& [name, tensor] : tensors) answer.tensors[prefix + name] = tensor;
}

EntryMessage load_file(const std::string& path, Params profile) {
  const Case test = read_case_file(path);
  const Params judged = read_vector_file(path).metadata_params("judged");
  if (profile.empty()) profile = judged.under("profile.");
  EntryMessage answer = judge_recording(test, profile, judged.text("arch", ""));
  answer.fields["params"] = json_of(to_params(test.problem));
  answer.fields["shrunk_case"] = judged.text("shrunk_case", "");
  add_tensors("input.", all_tensors(test.problem), answer);
  add_tensors("output.", test.recorded, answer);
  const Profile arithmetic = declared_profile(profile, test.problem);
  if (op_of(test.problem) != Op::MoeLayer) {
    add_tensors("expected.", run_op(test.problem, arithmetic), answer);
    return answer;
  }
  LayerOptions options;
  if (const TensorTypes stages = stage_types(test.problem); byte_size(stages) <= kMostStageBytesLoaded) {
    for (const auto& [name, type] : stages) options.stages.insert(name);
  }
  add_tensors("expected.", run_layer(test.problem, arithmetic, options), answer);
  return answer;
}

}  // namespace

EntryMessage answer_request(const EntryMessage& request) {
  const Params scalars = scalar_members(request.fields);
  const Params profile = params_from_json(member(request.fields, "profile"));
  if (scalars.text("command") == "judge") return judge_tensors(request, profile);
  if (scalars.text("command") == "load") return load_file(scalars.text("file"), profile);
  return {Json::object(),
          run_request(params_from_json(member(request.fields, "params")), request.tensors, profile)};
}

}  // namespace moecheck
