#include "harness/check/examiner.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "cases/rank_split.h"
#include "harness/check/case_options.h"
#include "harness/check/loader_effect.h"
#include "harness/judge/judge.h"
#include "harness/properties/variants.h"
#include "harness/verdicts/bound/common_gain.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/core/error.h"
#include "reference/exchange/kernel_form.h"
#include "reference/formats/convert.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// Past these sizes, reading weights back after every call, or stages at all, would take most of the time.
constexpr double kMostWeightBytesToCheck = 256e6;
constexpr double kMostStageBytes = 1e9;

bool is_routing_stage(const std::string& stage) { return stage.starts_with("topk_"); }

std::vector<std::string> routing_stages(const Acceptance& acceptance) {
  std::vector<std::string> stages;
  std::ranges::copy_if(acceptance.stages, std::back_inserter(stages), is_routing_stage);
  return stages;
}

bool is_past_capacity(const Problem& problem) {
  const LayerSpec* layer = find_layer(problem);
  return layer != nullptr && layer->capacity && most_tokens_of_a_rank(problem) > *layer->capacity;
}

bool is_refusal(const Completion& completion) {
  return completion.is(Status::Unsupported) || completion.returned_error;
}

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

// In the types that a backend would have given them. Any of another shape is left out.
TensorMap recorded_outputs(const Case& test) {
  TensorTypes types = output_types(test.problem);
  types.merge(stage_types(test.problem));
  TensorMap outputs;
  for (const auto& [name, type] : types) {
    const Tensor recorded = find_tensor(test.recorded, name);
    if (!recorded || recorded.shape() != type.shape) continue;
    if (recorded.dtype() == type.dtype) {
      outputs[name] = recorded;
    } else if (holds_floats(recorded.dtype()) && holds_floats(type.dtype)) {
      outputs[name] = encode_all(float_format(type.dtype), type.shape, to_floats(recorded));
    } else if (recorded.dtype() == DType::I64 && type.dtype == DType::I32) {
      std::vector<int32_t> ids;
      for (const int64_t id : to_integers(recorded))
        ids.push_back(static_cast<int32_t>(std::clamp<int64_t>(id, INT32_MIN, INT32_MAX)));
      outputs[name] = Tensor::from_values(DType::I32, type.shape, ids);
    }
  }
  return outputs;
}

// The backend's profile may name a unit or a quantizer that cannot take this case.
Failure unusable_profile(const InputError& error) {
  return {.kind = FailureKind::BadProfile, .cause = cause::BadProfile{.objection = error.what()}};
}

void mark_as_capacity(Failure& failure, CallKind call) {
  failure.property = "capacity";
  failure.occasion = {call};
}

// A recording gets no probes, which would show a small gain.
std::optional<Judgement> gain_in_recording(const Case& test, const Examination& examination) {
  const Outcome& outcome = examination.judgement.outcome;
  const LayerSpec* layer = find_layer(test.problem);
  if (layer == nullptr || layer->collective || outcome.status() != Status::Pass) return std::nullopt;
  if (layer->router && !examination.outputs.contains("topk_weights")) return std::nullopt;
  return find_common_gain({.test_case = test,
                           .outputs = examination.outputs,
                           .profile = examination.profile,
                           .routing = routing_behind(test.problem, examination.outputs),
                           .arch = examination.arch},
                          outcome.evidence());
}

Judgement taken_on_trust() { return {Passed(Verdict::Property, {})}; }

// A call may show that the backend uses an accelerator that it did not declare.
void note_device(Examination& examination, const Backend& backend) {
  examination.result.device = backend.description().device.name;
  examination.arch = backend.description().device.arch;
}

}  // namespace

Result blank_result(const Case& test, const std::string& backend, const std::string& tactic,
                    const std::string& device) {
  const std::optional<Scheme> scheme = scheme_of(test.problem);
  output_types(test.problem);  // refuses tensors that do not fit
  return {.case_line = test.line,
          .backend = backend,
          .tactic = tactic,
          .device = device,
          .op = kernel_op_name(op_of(test.problem), packing_of(test.problem)),
          .scheme = scheme ? scheme_label(*scheme) : "",
          .options = options_of(test.problem),
          .rows = token_count(test.problem)};
}

void record_judgement(Result& result, const Judgement& judgement) {
  result.outcome = judgement.outcome;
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

Examination Examiner::examine(Backend& backend, const Case& test, const std::string& tactic,
                              Properties properties) {
  Examination examination = examine_first_call(backend, test, tactic);
  if (is_past_capacity(test.problem)) {
    if (examination.refused) return examine_refusal(std::move(examination), backend, test);
    if (!examination.outputs.empty()) examination.result.checks.emplace_back("capacity");
    if (Failure* failure = examination.result.outcome.failure())
      mark_as_capacity(*failure, CallKind::PastCapacity);
  }
  if (!examination.result.failed() && !examination.outputs.empty())
    add_properties(examination, backend, test, properties);
  return examination;
}

Status Examiner::rehearse(Backend& backend, const Case& test, const std::string& tactic,
                          Properties properties) const {
  Examiner trusting(weights_, profiles_);
  trusting.rehearses_ = true;
  return trusting.examine(backend, test, tactic, properties).result.status();
}

Examination Examiner::examine_first_call(Backend& backend, const Case& test, const std::string& tactic) {
  const BackendDescription& description = backend.description();
  Examination examination{.result = blank_result(test, description.name, tactic, description.device.name),
                          .acceptance = backend.accept(test, tactic)};
  note_device(examination, backend);
  if (!examination.acceptance.ok()) examination.result.outcome = *examination.acceptance.setback;
  examination.refused = is_refusal(examination.acceptance);
  if (!examination.acceptance.ok() || !choose_profile(examination, test)) return examination;
  examination.result.deterministic = examination.acceptance.claims.deterministic;
  run_and_judge(examination, backend, test);
  return examination;
}

// A backend that refuses everything must not pass, so the refusal counts once a full batch is right.
Examination Examiner::examine_refusal(Examination refusal, Backend& backend, const Case& test) {
  const std::vector<int64_t> tokens = count_up(layer_spec(test.problem).capacity.value());
  const Case full = with_tokens(test, tokens);
  const Examination at_capacity = examine_first_call(backend, full, refusal.result.tactic);
  const std::string reason = refusal.result.message();
  Result& result = refusal.result = at_capacity.result;
  result.rows = token_count(test.problem);
  if (result.status() == Status::Pass) {
    const Evidence full_batch = result.outcome.evidence();
    result.outcome = Passed(Verdict::Property, {full_batch.rows, full_batch.elements},
                            "it refused a call past its capacity: " + reason);
    result.checks.emplace_back("capacity");
  } else if (Failure* failure = result.outcome.failure()) {
    mark_as_capacity(*failure, CallKind::AtCapacity);
    refusal.breach = {*failure, full, at_capacity.outputs, at_capacity.judgement.mismatch};
  }
  return refusal;
}

void Examiner::add_properties(Examination& examination, Backend& backend, const Case& test,
                              Properties properties) {
  Result& result = examination.result;
  // A profile may depend on the batch, so each call is held to its own.
  const RowJudge judge_rows = [&](const Case& variant, const TensorMap& outputs,
                                  const std::vector<int64_t>& tokens) {
    Examination other{.acceptance = backend.accept(variant, result.tactic)};
    if (!other.acceptance.ok()) return Judgement{*other.acceptance.setback};
    if (choose_profile(other, variant)) {
      if (rehearses_) return taken_on_trust();
      try {
        // A profile is pinned for the batch that the user asked about, and the kernel may change with it.
        if (profiles_.pinned() && !examination.acceptance.claims.batch_invariant &&
            token_count(variant.problem) != token_count(test.problem)) {
          other.profile = required_declaration(other.profile, variant.problem, examination.arch);
        }
        return judge(weights_->reuse(variant), outputs, other.profile, examination.arch, tokens);
      } catch (const InputError& error) {
        other.result.outcome = unusable_profile(error);
      }
    }
    return Judgement{other.result.outcome};
  };
  PropertyReport report =
      check_properties({backend, weights_->reuse(test), result.tactic, examination.acceptance.claims,
                        routing_stages(examination.acceptance), examination.outputs, judge_rows, rehearses_},
                       properties);
  for (const std::string& check : report.checks) {
    if (std::ranges::count(result.checks, check) == 0) result.checks.push_back(check);
  }
  result.missed_checks = std::move(report.missed);
  examination.breach = std::move(report.breach);
  if (examination.breach) result.outcome = Failed{examination.breach->failure, result.outcome.evidence()};
}

Examination Examiner::examine_recording(const Case& test, const Params& declared, const std::string& arch) {
  Examination examination{.result = blank_result(test, "recorded", "default", "unknown"),
                          .acceptance = {.profile = declared},
                          .arch = arch,
                          .outputs = recorded_outputs(test)};
  for (const auto& [name, type] : output_types(test.problem)) {
    if (examination.outputs.contains(name)) continue;
    examination.result.outcome = Unsupported{"the case holds no recorded output"};
    return examination;
  }
  if (!choose_profile(examination, test)) return examination;
  Result& result = examination.result;
  result.output_hash = output_hash(test.problem, examination.outputs);
  try {
    result.declared = check_legal(examination.profile, test.problem, arch).extras;
    examination.judgement = judge_outputs(test, examination.outputs, examination.profile, arch);
    if (auto gain = gain_in_recording(test, examination)) examination.judgement = std::move(*gain);
    record_judgement(result, examination.judgement);
  } catch (const InputError& error) {
    result.outcome = unusable_profile(error);
  }
  return examination;
}

Judgement Examiner::judge_again(const Examination& examination, const Case& test, const TensorMap& outputs,
                                std::optional<std::vector<int64_t>> tokens) {
  return judge(weights_->reuse(test), outputs, examination.profile, examination.arch, std::move(tokens));
}

bool Examiner::choose_profile(Examination& examination, const Case& test) const {
  try {
    const std::optional<Profile> profile = profiles_.resolve(examination.acceptance.profile, test.problem);
    if (profile) {
      examination.profile = *profile;
      examination.result.profile = profile->name;
    } else {
      examination.result.outcome = Skipped{"the pinned profile does not cover " + examination.result.scheme};
    }
    return profile.has_value();
  } catch (const InputError& error) {
    examination.result.outcome = unusable_profile(error);
    return false;
  }
}

// A backend may take another path to show its stages, so the run that is judged asks for its routing alone.
// Stages come from a second run, where they can be compared bit for bit or can place a failure.
void Examiner::run_and_judge(Examination& examination, Backend& backend, const Case& test) {
  Result& result = examination.result;
  const std::string& arch = examination.arch;
  const RunOptions options{.stages = routing_stages(examination.acceptance),
                           .check_weights = expert_bytes(test.problem) <= kMostWeightBytesToCheck};
  const RunResult plain = backend.run(test, result.tactic, options);
  result.checks = plain.checks;
  result.implementation = plain.implementation;
  result.config = plain.config;
  note_device(examination, backend);
  examination.refused = is_refusal(plain);
  examination.outputs = plain.outputs;
  if (!plain.ok()) {
    result.outcome = *plain.setback;
    return;
  }
  result.output_hash = output_hash(test.problem, plain.outputs);

  const bool more_stages = has_more_stages(examination.acceptance, test.problem);
  std::optional<RunResult> staged;
  const auto run_staged = [&] {
    staged = backend.run(test, result.tactic, {.stages = examination.acceptance.stages});
  };
  if (more_stages && is_complete(examination.profile, test.problem)) {
    run_staged();
    if (staged->failure() != nullptr) {
      result.outcome = *staged->setback;
      result.outcome.failure()->occasion = {CallKind::WithStages};
      return;
    }
    if (staged->ok() && agrees_with(staged->outputs, plain.outputs)) examination.outputs = staged->outputs;
  }
  if (rehearses_) return record_judgement(result, taken_on_trust());
  try {
    result.declared = check_legal(examination.profile, test.problem, arch).extras;
    examination.judgement = judge_outputs(test, examination.outputs, examination.profile, arch);
    if (examination.judgement.status() == Status::Fail && more_stages) {
      if (!staged) run_staged();
      const Judgement placed =
          staged->ok() ? judge_outputs(test, staged->outputs, examination.profile, arch) : Judgement();
      if (placed.status() == Status::Fail) {
        examination.judgement = placed;
        examination.outputs = staged->outputs;
      }
    }
    record_judgement(result, examination.judgement);
    if (result.outcome.is_proof())
      result.loader = measure_loader(weights_->reuse(test), examination.outputs, examination.profile);
  } catch (const InputError& error) {
    result.outcome = unusable_profile(error);
  }
}

Judgement Examiner::judge_outputs(const Case& test, const TensorMap& outputs, const Profile& profile,
                                  const std::string& arch) {
  const bool known = last_judged_ && last_judged_->case_line == test.line &&
                     last_judged_->profile == profile && last_judged_->arch == arch &&
                     last_judged_->outputs == outputs && last_judged_->inputs == test.problem.inputs &&
                     last_judged_->weights_id == test.weights_id;
  if (!known) {
    last_judged_ = {test.line,
                    test.weights_id,
                    test.problem.inputs,
                    profile,
                    arch,
                    outputs,
                    judge(weights_->reuse(test), outputs, profile, arch)};
  }
  return last_judged_->judgement;
}

}  // namespace moecheck
