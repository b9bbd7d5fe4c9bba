#include "harness/identify/inference.h"

#include "cases/files/json.h"
#include "harness/backend/limits.h"
#include "harness/identify/black_box.h"
#include "harness/identify/case_fit.h"
#include "harness/judge/judge.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/layer/gemm_fields.h"
#include "reference/layer/layer_plan.h"
#include "reference/layer/loader.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// Kernels change their tiles with the batch. Each class is probed at its first size here that is not below
// the case's.
constexpr auto kBatchClasses = std::to_array<int64_t>({16, 128, 1024});
// A layer with so many bytes of weights is worth probes of its own shape and batch.
constexpr double kLeastBytesOfLargeLayer = 32e6;
// Under a scale for the whole call, each trial of the search runs all its products.
constexpr double kMostProductsOfATrial = 1e9;

struct NotProbed : std::exception {};

bool is_large(const Problem& problem) { return expert_bytes(problem) >= kLeastBytesOfLargeLayer; }

bool is_identified(const std::optional<Identification>& found) {
  return found && found->finding == Finding::Identified;
}

bool is_worth_strengthening(const Case& test, const Examination& examination) {
  const LayerSpec* spec = find_layer(test.problem);
  const Outcome& outcome = examination.result.outcome;
  if (spec == nullptr || spec->collective || examination.refused || examination.outputs.empty()) return false;
  if (!takes_plain_tokens(*spec)) return false;
  return outcome.status() == Status::Pass
             ? outcome.verdict() == Verdict::Bounded
             : outcome.status() == Status::Skipped && outcome.evidence().is_too_loose();
}

// All that decides which choices a layer leaves. It is not generated.
CaseLine outline_of(const Problem& problem) {
  const LayerSpec& spec = layer_spec(problem);
  CaseLine line = parse_case_line("bf16");
  line.scheme = spec.scheme;
  line.router.top_k = spec.top_k;
  line.experts = std::max(problem.experts->count(), spec.top_k);
  line.hidden = spec.hidden;
  line.intermediate = spec.intermediate;
  line.tokens = problem.find("x").dim(0);
  line.activation = spec.activation;
  line.weight_on = spec.weight_on;
  line.routed_scale = spec.routed_scale;
  line.expert_bias = problem.experts->types().contains("b2");
  line.static_scales = static_cast<bool>(problem.find("x_scale"));
  line.zero_points = problem.experts->types().contains("w13_zero");
  line.unsummed = spec.unsummed;
  line.int64_ids = problem.find("topk_ids") && problem.find("topk_ids").dtype() == DType::I64;
  if (spec.shared_scheme && !spec.shared_fused)
    line.shared = problem.find("shared_gate") ? SharedExpert::Gated : SharedExpert::Separate;
  return line;
}

CaseLine own_shape(CaseLine outline) {
  outline.shared = SharedExpert::None;
  return shape_to_identify(outline);
}

// A plain layer, which stands for all the small ones of its scheme and class of batch.
CaseLine plain_shape(const CaseLine& outline, int64_t tokens, const BackendDescription& backend) {
  CaseLine line = parse_case_line("bf16 experts=8 top_k=4 hidden=256 intermediate=256");
  line.scheme = outline.scheme;
  line.static_scales = outline.static_scales;
  line.tokens = tokens;
  return round_up_sizes(within_limits(line, backend.limits), multiples_of(backend));
}

// Probes stand for calls that are filled up with other tokens, so no split that depends on the batch can be
// predicted.
Profile without_stream_k(Profile declared) {
  for (GemmArithmetic* gemm : {&declared.gemm1, &declared.gemm2}) {
    if (gemm->stream_k) *gemm = with_splits_of(*gemm, {});
  }
  return declared;
}

Profile with_open(Profile profile, std::initializer_list<ProfileField> fields) {
  profile.open.insert(fields);
  // What an open field holds must not pass for a declaration.
  for (const auto& [field, gemm] :
       {std::pair(ProfileField::Gemm1, &profile.gemm1), {ProfileField::Gemm2, &profile.gemm2}}) {
    if (profile.is_open(field)) *gemm = {};
  }
  return profile_from_params(to_params(profile));
}

std::string profile_text(const Profile& profile) {
  Params fields = to_params(profile);
  fields.erase("name");
  return to_json_text(fields, false);
}

}  // namespace

// Holds one case's output to what was found.
class ProfileInference::Retrial {
 public:
  Retrial(const Case& test, Examination& examination)
      : test_(test),
        examination_(examination),
        declared_(examination.profile),
        out_{{"out", examination.outputs.at("out")}} {
    for (const char* stage : {"topk_ids", "topk_weights"}) {
      if (examination.outputs.contains(stage)) out_[stage] = examination.outputs.at(stage);
    }
  }

  // Not without the backend's own routing, or with a step that no profile states.
  bool could_be_exact() const {
    const bool hides_routing = layer_spec(test_.problem).router && !out_.contains("topk_weights");
    return !hides_routing &&
           is_complete({.gemm1 = {"f32_fma"}, .routed_scale = ScaledValue::Sum}, test_.problem);
  }

  bool affords_full_size() const {
    return expert_bytes(test_.problem) <= kMostFullSizeBytes && could_be_exact();
  }

  bool proves_exact(const std::optional<Identification>& found) {
    if (!found) return false;
    const Problem& problem = test_.problem;
    const CaseLine outline = outline_of(problem);
    Profile start = found->profile;
    start.exact_shared_gate = outline.shared == SharedExpert::Gated;
    if (outline.routed_scale != 1) start.routed_scale = ScaledValue::Sum;
    start = overlaid(start, declared_);
    // A small case can agree with a wrong profile by chance, and its verdict would then come and go.
    const bool is_grounded = is_identified(found) || is_large(problem);
    if (!is_grounded || !could_be_exact() || !is_complete(start, problem)) return false;
    const std::vector<int64_t> tokens = compared_tokens(test_, out_, start, examination_.arch);
    const Observation whole{ProbeKind::Checked, as_loaded(problem, declared_), tokens,
                            to_floats(out_.at("out").gather(tokens)), routing_behind(problem, out_)};
    const double products =
        layer_spec(problem).route_products() * static_cast<double>(outline.tokens * outline.top_k());
    if (plan_layer(problem, start).needs_tensor_amax(Half::Second) && products > kMostProductsOfATrial)
      return adopts(start);
    std::optional<Profile> fitted =
        fit_to_case(whole, {outline, examination_.arch, after_loading(declared_)}, after_loading(start),
                    is_large(problem) ? Breadth::Near : Breadth::All);
    if (!fitted) return false;
    fitted->w_quant = declared_.w_quant;
    return adopts(*fitted);
  }

  // The fields that are likeliest to change with the shape, and that cost the bound least, are opened first.
  void narrow(const Identification& found) {
    using enum ProfileField;
    if (found.finding != Finding::Identified && !found.shown) return;
    Profile shown = found.shown.value_or(found.profile);
    shown.weighs_act = found.profile.weighs_act;
    const Profile most = overlaid(with_open(shown, {Gemm2}), declared_);
    const Profile least = overlaid(with_open(shown, {Gemm2, Gemm1, Combine, Epilogue, ActMath}), declared_);
    const auto gains = [&](const Profile& profile) {
      return std::ranges::any_of(std::array{Round, XQuant, ActQuant, Gemm1}, [&](ProfileField field) {
        return declared_.is_open(field) && !profile.is_open(field) &&
               (field == Round || field == Gemm1 || layer_spec(test_.problem).scheme.activations.scaled());
      });
    };
    if (gains(most) && !adopts(most) && least.open != most.open && gains(least)) adopts(least);
  }

 private:
  // The router weight on h is as exact as on the output, and the case has passed without its declaration.
  bool needs_no_declaration(Profile profile) const {
    const Legality legality = check_legal(profile, test_.problem, examination_.arch);
    profile.weighs_act = declared_.weighs_act;
    const std::vector<std::string>& allowed = examination_.result.declared;
    return !legality.objection &&
           std::ranges::all_of(
               check_legal(profile, test_.problem, examination_.arch).extras,
               [&](const std::string& extra) { return std::ranges::count(allowed, extra) > 0; });
  }

  bool adopts(const Profile& profile) {
    if (!needs_no_declaration(profile)) return false;
    const Outcome outcome = judge(test_, out_, profile, examination_.arch).outcome;
    Result& result = examination_.result;
    const Evidence before = result.outcome.evidence();
    const Evidence now = outcome.evidence();
    if (outcome.status() != Status::Pass || now.rows < before.rows || now.bound_width >= before.bound_width)
      return false;
    result.outcome = outcome;
    result.identified = {.profile = profile_text(profile), .bound_before = before.bound_width};
    result.profile = identified_profile_name(result.identified->profile);
    return true;
  }

  const Case& test_;
  Examination& examination_;
  const Profile& declared_;
  TensorMap out_;  // with the routing, but no other stage
};

const ProfileInference::Sketch* ProfileInference::fit_small_layer(const Subject& subject,
                                                                  const CaseLine& outline, Retrial& retrial) {
  const Sketch* last = nullptr;
  for (const int64_t tokens : kBatchClasses) {
    const bool is_own_class = outline.tokens <= tokens || tokens == kBatchClasses.back();
    if (!is_own_class && tokens != kBatchClasses.front()) continue;
    last = &sketch(subject, plain_shape(outline, tokens, subject.description), false);
    if (retrial.proves_exact(last->found)) return nullptr;
    // What fits no probe of a small batch will hardly fit those of a larger one.
    if (is_own_class || !is_identified(last->found)) break;
  }
  if (!last->refused) return last;
  last = &sketch(subject, own_shape(outline), false);
  return retrial.proves_exact(last->found) ? nullptr : last;
}

const ProfileInference::Sketch* ProfileInference::fit_large_layer(const Subject& subject,
                                                                  const CaseLine& outline, Retrial& retrial) {
  const CaseLine shape = own_shape(outline);
  const Sketch& smaller = sketch(subject, shape, false);
  if (retrial.proves_exact(smaller.found)) return nullptr;
  // A kernel may split only a deep sum, which then takes probes of the layer's own size.
  if (!retrial.affords_full_size() || !smaller.found || smaller.found->probed == shape) return &smaller;
  const Sketch& full = sketch(subject, shape, true);
  if (retrial.proves_exact(full.found)) return nullptr;
  return is_identified(full.found) || full.broke ? &full : &smaller;
}

void ProfileInference::strengthen(Backend& backend, const Case& test, const ProfileChoice& profiles,
                                  Examination& examination) {
  strengthen({backend, backend.description(), examination.result.tactic, profiles, true}, test, examination);
}

bool ProfileInference::strengthen_if_probed(Backend& backend, const BackendDescription& description,
                                            const Case& test, const ProfileChoice& profiles,
                                            Examination& examination) {
  try {
    strengthen({backend, description, examination.result.tactic, profiles, false}, test, examination);
    return true;
  } catch (const NotProbed&) {
    return false;
  }
}

void ProfileInference::strengthen(const Subject& subject, const Case& test, Examination& examination) {
  if (!is_worth_strengthening(test, examination)) return;
  const CaseLine outline = outline_of(test.problem);
  Retrial retrial(test, examination);
  const Sketch* last = nullptr;
  try {
    last = is_large(test.problem) ? fit_large_layer(subject, outline, retrial)
                                  : fit_small_layer(subject, outline, retrial);
    if (last == nullptr) return;
    if (last->found) retrial.narrow(*last->found);
  } catch (const InputError& error) {
    examination.result.identified = {.problem = error.what()};
    return;
  }
  std::optional<Identified>& identified = examination.result.identified;
  if (!identified) identified.emplace();
  identified->problem = last->problem;
  identified->broke = last->broke;
  if (last->found) identified->nearest = profile_text(last->found->profile);
}

const ProfileInference::Sketch& ProfileInference::sketch(const Subject& subject, const CaseLine& shape,
                                                         bool full_size) {
  const std::tuple<const Backend*, std::string, std::string, bool> key{&subject.backend, subject.tactic,
                                                                       to_string(shape), full_size};
  std::unique_lock lock(mutex_);
  if (const auto broken = breakdowns_.find({&subject.backend, subject.tactic}); broken != breakdowns_.end())
    return broken->second;
  if (const auto known = sketches_.find(key); known != sketches_.end()) return known->second;
  if (!subject.may_probe) throw NotProbed();
  lock.unlock();
  Sketch made = probe(subject, shape, full_size);
  lock.lock();
  if (made.broke) breakdowns_[{&subject.backend, subject.tactic}] = made;
  return sketches_[key] = std::move(made);
}

ProfileInference::Sketch ProfileInference::probe(const Subject& subject, const CaseLine& shape,
                                                 bool full_size) {
  Backend& backend = subject.backend;
  Sketch made;
  try {
    const Case plain = generate(shape);
    const Acceptance acceptance = backend.accept(plain, subject.tactic);
    if (!acceptance.ok()) throw ProbeFailed(acceptance);
    const Profile declared =
        subject.profiles.resolve(acceptance.profile, plain.problem).value_or(open_profile());
    Identification found =
        identify_backend(backend, subject.tactic, shape, without_stream_k(declared), full_size);
    if (found.finding == Finding::NotDeterministic) {
      made.problem = "the same call gives different bits";
    } else {
      made.found = std::move(found);
    }
  } catch (const ProbeFailed& failure) {
    made.refused = !is_failure(failure.status) || failure.returned_error;
    made.problem =
        fmt::format("{} '{}': {}", made.refused ? "it refused the probes of" : "it FAILED on a probe of",
                    to_string(shape), failure.what());
    made.broke = !made.refused;
  } catch (const InputError& error) {
    made.problem = error.what();
  }
  return made;
}

}  // namespace moecheck
