#include "harness/diagnose/stage_finder.h"

#include <functional>

#include "cases/generate/probes.h"
#include "harness/backend/limits.h"
#include "harness/diagnose/probe_reading.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

// Past these, a case's own sizes get the plain probe alone, or none.
constexpr double kMostBytesForAllProbes = 4e6;
constexpr double kMostBytesForPlainProbe = 3e8;
constexpr int64_t kRowsOfLargeProbe = 128;

// Returns the probes that exist at sizes that the backend takes.
std::vector<CaseLine> probes_from(const Backend& backend, Data last,
                                  const std::function<CaseLine(Data)>& line_for) {
  const BackendDescription& description = backend.description();
  std::vector<CaseLine> lines;
  for (auto data = static_cast<int>(Data::ProbePlain); data <= static_cast<int>(last); ++data) {
    try {
      lines.push_back(round_up_sizes(within_limits(line_for(static_cast<Data>(data)), description.limits),
                                     multiples_of(description)));
    } catch (const InputError&) {
      continue;
    }
  }
  return lines;
}

// The case with given routes, and the batch of the call that failed.
CaseLine without_router(CaseLine line, const Failure& failure) {
  if (failure.occasion.call == CallKind::OtherBatch) line.tokens = failure.occasion.count;
  line.nan_rows = std::min(line.nan_rows, line.tokens);
  line.route = RouteFrom::Given;
  line.logits = LogitData::Separated;
  return line;
}

std::vector<CaseLine> probes_like(const Backend& backend, CaseLine line) {
  const CaseCost cost = estimate_cost(line);
  const double bytes = cost.weight_bytes + cost.token_bytes;
  if (bytes > kMostBytesForPlainProbe) return {};
  line.shared = SharedExpert::None;
  line.shared_intermediate = 0;
  line.shared_scheme.clear();
  line.x_std = line.w13_std = line.w2_std = 0;
  if (line.tokens > 8 * kRowsOfLargeProbe) line.sample = kRowsOfLargeProbe;
  return probes_from(backend, bytes > kMostBytesForAllProbes ? Data::ProbePlain : Data::ProbeSum,
                     [&](Data data) {
                       line.data = data;
                       return line;
                     });
}

bool passes_with_given_routes(Examiner& examiner, Backend& backend, const std::string& tactic,
                              const CaseLine& given) {
  try {
    return examiner.examine(backend, generate(given), tactic, Properties::None).result.outcome.is_proof();
  } catch (const InputError&) {
    return false;  // its data may need the router's weights
  }
}

}  // namespace

Culprit exposed_culprit(const Result& failed) {
  const std::string& stage = failed.failure()->stage;
  if (!is_about_values(failed.failure()->kind)) return Culprit::Unknown;
  if (failed.op == "route" || stage == "logits" || stage.starts_with("topk_")) return Culprit::Routing;
  if (failed.op == "activation" || stage == "act") return Culprit::Activation;
  if (stage.starts_with("x_q")) return Culprit::X;
  return stage.starts_with("act_q") ? Culprit::H : Culprit::Unknown;
}

Culprit StageFinder::probe(Examiner& examiner, Backend& backend, const std::string& tactic,
                           const std::vector<CaseLine>& probes) {
  if (probes.empty()) return Culprit::Unknown;
  const auto [known, is_new] =
      known_.try_emplace(join({backend.description().name, tactic, to_string(probes.front())}, "\n"));
  if (!is_new) return known->second;
  FailedProbes failed;
  for (const CaseLine& line : probes) {
    Case test = generate(line);
    Examination examination = examiner.examine(backend, test, tactic, Properties::None);
    const Failure* failure = examination.result.failure();
    if (failure == nullptr) continue;
    if (!is_about_values(failure->kind)) return Culprit::Unknown;
    failed.emplace(line.data, FailedProbe{std::move(test), std::move(examination)});
  }
  return known->second = culprit_from(failed);
}

Culprit StageFinder::find(Examiner& examiner, Backend& backend, const CaseLine& line, const Result& failed) {
  const Failure& failure = *failed.failure();
  const Culprit exposed = exposed_culprit(failed);
  const bool has_wrong_values =
      is_about_values(failure.kind) && failure.kind != FailureKind::ChangedBits && !failure.size.within_bound;
  if (exposed != Culprit::Unknown || line.op != Op::MoeLayer || !has_wrong_values) return exposed;
  const CaseLine given = without_router(line, failure);
  const auto standard = [&](Data data) { return standard_probe(line, data); };
  Culprit culprit = probe(examiner, backend, failed.tactic, probes_from(backend, Data::ProbeSum, standard));
  // The fault may need the case's sizes or options.
  if (culprit == Culprit::Unknown)
    culprit = probe(examiner, backend, failed.tactic, probes_like(backend, given));
  const bool is_first_call = failure.property.empty();
  if (culprit == Culprit::Unknown && line.route != RouteFrom::Given && is_first_call &&
      passes_with_given_routes(examiner, backend, failed.tactic, given))
    return Culprit::Routing;
  return culprit;
}

}  // namespace moecheck
