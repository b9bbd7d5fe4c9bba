#include "harness/check/examiner.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "harness/check/judge.h"
#include "harness/verdicts/legal_profiles.h"
#include "reference/core/error.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// Past these sizes, reading weights back after every call, or stages at all, would take most of the time.
constexpr double kMostWeightBytesToCheck = 256e6;
constexpr double kMostStageBytes = 1e9;

bool is_routing_stage(const std::string& stage) { return stage.starts_with("topk_"); }

// Whether the backend offers stages besides its routing, and they fit in memory.
bool has_more_stages(const Acceptance& acceptance, const Problem& problem) {
  TensorTypes types = stage_types(problem);
  std::erase_if(types, [&](const auto& entry) {
    return is_routing_stage(entry.first) || std::ranges::count(acceptance.stages, entry.first) == 0;
  });
  const double bytes = byte_size(types);
  return bytes > 0 && bytes <= kMostStageBytes;
}

bool agrees_with(const TensorMap& staged, const TensorMap& plain) {
  return std::ranges::all_of(
      plain, [&](const auto& entry) { return find_tensor(staged, entry.first) == entry.second; });
}

void record_completion(Result& result, const Completion& completion) {
  result.status = completion.status;
  result.message = completion.message;
  result.verdict = completion.status == Status::Fail ? std::optional(Verdict::Property) : std::nullopt;
}

// The backend's profile may name a unit or a quantizer that cannot take this case.
void record_bad_profile(Result& result, const InputError& error) {
  record_completion(result, {Status::Fail, std::string("the profile cannot be used: ") + error.what()});
}

}  // namespace

Result blank_result(const Case& test, const std::string& backend, const std::string& tactic,
                    const std::string& device) {
  const Params& params = test.problem.params;
  const TensorTypes outputs = output_types(test.problem);
  const Shape& shape = outputs.begin()->second.shape;
  return {.case_line = test.line,
          .backend = backend,
          .tactic = tactic,
          .device = device,
          .op = kOpNames.name(op_of(test.problem)),
          .scheme = params.text("scheme", "") + (params.flag("fnuz", false) ? "_fnuz" : ""),
          .rows = shape.empty() || op_of(test.problem) == Op::Layout ? 0 : shape[0]};
}

void record_judgement(Result& result, const Judgement& judgement) {
  result.status = judgement.status;
  result.verdict = judgement.status == Status::Skipped ? std::nullopt : std::optional(judgement.verdict);
  result.message = judgement.message;
  result.rows_checked = judgement.rows_checked;
  result.elements_checked = judgement.elements_checked;
  result.bound_width = judgement.bound_width;
  result.quantizers = judgement.fitting_quantizers;
}

std::string output_hash(const Problem& problem, const TensorMap& outputs) {
  uint64_t hash = 0;
  for (const auto& [name, type] : output_types(problem)) {
    const std::span<const std::byte> bytes = require_tensor(outputs, name).bytes();
    if (!bytes.empty()) hash = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
  }
  return fmt::format("{:016x}", hash);
}

Examination Examiner::examine(Backend& backend, const Case& test, const std::string& tactic) {
  const BackendDescription& description = backend.description();
  Examination examination{.result = blank_result(test, description.name, tactic, description.device.name),
                          .acceptance = backend.accept(test, tactic)};
  record_completion(examination.result, examination.acceptance);
  if (!examination.acceptance.ok() || !choose_profile(examination, test)) return examination;
  examination.result.deterministic = examination.acceptance.claims.deterministic;
  examination.result.declared =
      check_legal(examination.profile, test.problem, description.device.arch).extras;
  run_and_judge(examination, backend, test);
  return examination;
}

Examination Examiner::examine_recording(const Case& test) {
  Examination examination{.result = blank_result(test, "recorded", "default", "unknown"),
                          .outputs = test.recorded};
  for (const auto& [name, type] : output_types(test.problem)) {
    if (find_tensor(test.recorded, name).shape() == type.shape) continue;
    record_completion(examination.result, {Status::Unsupported, "the case holds no recorded output"});
    return examination;
  }
  if (!choose_profile(examination, test)) return examination;
  examination.judgement = judge_outputs(test, test.recorded, examination.profile, "");
  examination.result.output_hash = output_hash(test.problem, test.recorded);
  record_judgement(examination.result, examination.judgement);
  return examination;
}

Judgement Examiner::judge_again(const Examination& examination, const Backend& backend, const Case& test,
                                TensorMap outputs) {
  for (const auto& [name, tensor] : examination.outputs) {
    if (is_routing_stage(name)) outputs.try_emplace(name, tensor);
  }
  return judge_outputs(test, outputs, examination.profile, backend.description().device.arch);
}

bool Examiner::choose_profile(Examination& examination, const Case& test) const {
  try {
    const std::optional<Profile> profile = profiles_.resolve(examination.acceptance.profile, test.problem);
    if (profile) {
      examination.profile = *profile;
      examination.result.profile = profile->name;
    } else {
      record_completion(examination.result,
                        {Status::Skipped, "the pinned profile does not cover " + examination.result.scheme});
    }
    return profile.has_value();
  } catch (const InputError& error) {
    record_bad_profile(examination.result, error);
    return false;
  }
}

// A backend may take another path to show its stages, so the run that is judged asks for its routing alone.
// Stages come from a second run, where they can be compared bit for bit or can place a failure.
void Examiner::run_and_judge(Examination& examination, Backend& backend, const Case& test) {
  Result& result = examination.result;
  const std::string& arch = backend.description().device.arch;
  RunOptions options{.check_weights = expert_bytes(test.problem) <= kMostWeightBytesToCheck};
  std::ranges::copy_if(examination.acceptance.stages, std::back_inserter(options.stages), is_routing_stage);
  const RunResult plain = backend.run(test, result.tactic, options);
  result.checks = plain.checks;
  record_completion(result, plain);
  examination.outputs = plain.outputs;
  if (!plain.ok()) return;
  result.output_hash = output_hash(test.problem, plain.outputs);

  const bool more_stages = has_more_stages(examination.acceptance, test.problem);
  std::optional<RunResult> staged;
  const auto run_staged = [&] {
    staged = backend.run(test, result.tactic, {.stages = examination.acceptance.stages});
  };
  if (more_stages && is_complete(examination.profile, test.problem)) {
    run_staged();
    if (is_failure(staged->status)) {
      record_completion(result, {staged->status, "when asked for its stages: " + staged->message});
      return;
    }
    if (staged->ok() && agrees_with(staged->outputs, plain.outputs)) examination.outputs = staged->outputs;
  }
  try {
    examination.judgement = judge_outputs(test, examination.outputs, examination.profile, arch);
    if (examination.judgement.status == Status::Fail && more_stages) {
      if (!staged) run_staged();
      const Judgement placed =
          staged->ok() ? judge_outputs(test, staged->outputs, examination.profile, arch) : Judgement();
      if (placed.status == Status::Fail) {
        examination.judgement = placed;
        examination.outputs = staged->outputs;
      }
    }
    record_judgement(result, examination.judgement);
  } catch (const InputError& error) {
    record_bad_profile(result, error);
  }
}

Judgement Examiner::judge_outputs(const Case& test, const TensorMap& outputs, const Profile& profile,
                                  const std::string& arch) {
  const bool known = precedent_ && precedent_->case_line == test.line && precedent_->profile == profile &&
                     precedent_->arch == arch && precedent_->outputs == outputs &&
                     precedent_->inputs == test.problem.inputs && precedent_->weights_id == test.weights_id;
  if (!known) {
    precedent_ = {test.line,
                  test.weights_id,
                  test.problem.inputs,
                  profile,
                  arch,
                  outputs,
                  judge(weights_->reuse(test), outputs, profile, arch)};
  }
  return precedent_->judgement;
}

}  // namespace moecheck
