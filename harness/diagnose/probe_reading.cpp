#include "harness/diagnose/probe_reading.h"

#include <cmath>

#include "harness/diagnose/wrong_elements.h"
#include "harness/verdicts/probe/probe.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"

namespace moecheck {
namespace {

// No rounding makes an error of this share of the output.
constexpr double kGrossError = 0.03;
constexpr double kLeastGain = 0.004;
constexpr int64_t kTokensPerTried = 4;
// What roundings leave unknown of a gain that is fitted to the outputs.
constexpr float kGainDoubt = 0.002F;
// h grows about as this power of a factor on both gate and up.
constexpr double kPowerOfGain = 2.1;

Culprit stage_of(Data probe) {
  return static_cast<Culprit>(static_cast<int>(Culprit::X) + static_cast<int>(probe) -
                              static_cast<int>(Data::ProbeX));
}

// Compares with the values that legal arithmetic gives, whichever verdict found the failure.
std::optional<Mismatch> mismatch_of(const FailedProbe& probe) {
  const Examination& examination = probe.examination;
  if (!examination.outputs.contains("out")) return std::nullopt;
  if (examination.result.outcome.verdict() == Verdict::Probe) return examination.judgement.mismatch;
  return judge_probe({.test_case = probe.test,
                      .outputs = examination.outputs,
                      .profile = examination.profile,
                      .arch = examination.arch})
      .mismatch;
}

bool is_gross(const FailedProbe& probe) {
  std::optional<Mismatch> mismatch = mismatch_of(probe);
  if (!mismatch) return false;
  return error_size(WrongElements(probe.test.problem, {}, std::move(*mismatch))).relative.value_or(1) >
         kGrossError;
}

// A factor before the activation moves the gate along the curve, and one after it does not.
Culprit constant_factor(const FailedProbe& curve) {
  const Examination& examination = curve.examination;
  if (!examination.outputs.contains("out")) return Culprit::Unknown;
  const std::vector<float> expected = to_floats(run_layer(curve.test.problem, examination.profile).at("out"));
  const std::vector<float> actual = to_floats(examination.outputs.at("out"));
  double mixed = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    mixed += double{expected[i]} * actual[i];
    squares += double{expected[i]} * expected[i];
  }
  const double gain = mixed / squares;
  if (!std::isfinite(gain) || gain == 0 || std::fabs(gain - 1) < kLeastGain) return Culprit::Unknown;
  std::vector<int64_t> tokens = count_up(examination.outputs.at("out").dim(0));
  std::erase_if(tokens, [](int64_t token) { return token % kTokensPerTried != 0; });
  const Submission submission{.test_case = curve.test,
                              .outputs = examination.outputs,
                              .profile = examination.profile,
                              .tokens = tokens,
                              .arch = examination.arch};
  const auto fits = [&](Stage stage, double factor) {
    const auto centre = static_cast<float>(factor);
    return judge_probe(submission,
                       TrialGain{stage, ValueRange{centre, centre}.widened(kGainDoubt * std::fabs(centre))})
               .status() != Status::Fail;
  };
  // Behind a coarse quantizer the fitted gain is rough, so a few are tried.
  for (const double share : {1.0, 0.8, 1.25, 0.6, 1.6}) {
    const double trial = gain > 0 ? std::pow(gain, share) : gain;
    if (fits(Stage::Gemm2, trial) || fits(Stage::Act, trial)) return Culprit::GainAfterActivation;
    if (gain > 0 && fits(Stage::Gemm1, std::pow(trial, 1 / kPowerOfGain)))
      return Culprit::GainBeforeActivation;
  }
  return Culprit::Unknown;
}

// Several outputs of the plain probe copy one value of h. If they agree on it, h was wrong before GEMM2 read
// it.
bool outputs_agree_on_h(const Problem& problem, const WrongElements& wrong) {
  int64_t agreements = 0;
  int64_t disagreements = 0;
  std::map<int64_t, std::vector<float>> second_weights;
  for (const WrongRow& row : wrong.rows()) {
    if (row.experts.size() != 1 || problem.find("expert_map") || problem.find("replicas")) continue;
    std::vector<float>& w2 = second_weights[row.experts.front()];
    if (w2.empty())
      w2 = to_floats(dequantize(load_expert(layer_spec(problem), problem, row.experts.front()).w2));
    const auto channels = static_cast<size_t>(layer_spec(problem).intermediate);
    std::map<int64_t, std::pair<float, bool>> seen;  // the h that an output shows, and whether it was wrong
    for (int64_t column = 0; column < wrong.width(); ++column) {
      const std::span<const float> weights = std::span(w2).subspan(column * channels, channels);
      const auto weight = std::ranges::find_if(weights, [](float value) { return value != 0; });
      const std::pair own(wrong.actual(row.index)[column] / *weight, wrong.flags(row.index)[column] != 0);
      const auto [other, is_new] = seen.try_emplace(weight - weights.begin(), own);
      if (!is_new && (own.second || other->second.second))
        ++(own.first == other->second.first ? agreements : disagreements);
    }
  }
  return agreements >= 9 * disagreements;
}

// Some rows, or a band of columns.
bool is_confined(const WrongElements& wrong) {
  const int64_t span = *wrong.columns().rbegin() - *wrong.columns().begin() + 1;
  const bool is_band = span > 1 && span < wrong.width() && std::ssize(wrong.columns()) == span;
  return is_band || std::ssize(wrong.rows()) < wrong.height();
}

Culprit plain_culprit(const FailedProbe& plain) {
  std::optional<Mismatch> mismatch = mismatch_of(plain);
  if (!mismatch) return Culprit::Unknown;
  const WrongElements wrong(plain.test.problem, {}, std::move(*mismatch));
  const bool unwritten = plain.examination.result.failure()->kind == FailureKind::UnwrittenOutput;
  // A fault that depends on values spares some rows too, but spoils only a few outputs of the others.
  const bool spoils_rows = 4 * wrong.count() > std::ssize(wrong.rows()) * std::ssize(wrong.columns());
  if (unwritten || (is_confined(wrong) && spoils_rows && wrong.columns().size() > 8))
    return Culprit::Dispatch;
  if (layer_spec(plain.test.problem).top_k > 1) return Culprit::Unknown;
  return outputs_agree_on_h(plain.test.problem, wrong) ? Culprit::BeforeGemm2 : Culprit::FromGemm2;
}

// In the weight's probe one route of each token counts. If some tokens get zeros and the others are right,
// that route was left out of the sum, or overwritten.
bool loses_routes(const FailedProbe& probe) {
  std::optional<Mismatch> mismatch = mismatch_of(probe);
  if (!mismatch) return false;
  const WrongElements wrong(probe.test.problem, {}, std::move(*mismatch));
  return std::ssize(wrong.rows()) < wrong.height() &&
         std::ranges::all_of(
             wrong.rows(),
             [&](const WrongRow& row) {
               return std::ranges::all_of(wrong.actual(row.index), [](float value) { return value == 0; });
             });
}

// A stage that rounds wrongly spoils its own probe and those of earlier stages, whose awkward values pass
// through it. So the last probe that fails names the stage, unless it borrows from an earlier stage whose
// probe fails too.
Culprit last_culprit(const FailedProbes& failed) {
  using enum Data;
  const auto fails = [&](Data probe) { return failed.contains(probe); };
  const auto fails_grossly = [&](Data probe) { return fails(probe) && is_gross(failed.at(probe)); };
  const auto is_accounted_for = [&](Data probe) {
    switch (probe) {
      case ProbeSum:
        return fails_grossly(ProbeWeight) && !(failed.size() == 2 && loses_routes(failed.at(ProbeWeight)));
      case ProbeGemm2:
        return fails_grossly(ProbeW2Codes) || fails_grossly(ProbeW2Scales);
      case ProbeW2Scales:
        return fails(ProbeW2Codes);
      case ProbeH:
        return fails(ProbeX) ? failed.size() == 2 : fails_grossly(ProbeW13Codes);
      case ProbeActivation:
        return failed.begin()->first != ProbeActivation;
      case ProbeGemm1:
        return fails_grossly(ProbeW13Codes) || fails_grossly(ProbeW13Scales);
      case ProbeW13Scales:
        return fails(ProbeW13Codes);
      default:
        return false;
    }
  };
  const auto last = std::find_if(failed.rbegin(), failed.rend(),
                                 [&](const auto& entry) { return !is_accounted_for(entry.first); });
  if (last == failed.rend()) return Culprit::Unknown;
  // x's probe has the plainest weights. If it fails beside theirs, the fault lies where their values meet.
  const bool is_of_w13 = last->first == ProbeW13Codes || last->first == ProbeW13Scales;
  return is_of_w13 && fails(ProbeX) && fails(ProbeW13Codes) ? Culprit::H : stage_of(last->first);
}

}  // namespace

Culprit culprit_from(const FailedProbes& failed) {
  const auto plain = failed.find(Data::ProbePlain);
  const Culprit gross = plain != failed.end() ? plain_culprit(plain->second) : Culprit::Unknown;
  if (gross == Culprit::Dispatch) return gross;
  if (const auto curve = failed.find(Data::ProbeActivation); curve != failed.end()) {
    if (const Culprit factor = constant_factor(curve->second); factor != Culprit::Unknown) return factor;
  }
  return plain != failed.end() ? gross : last_culprit(failed);
}

}  // namespace moecheck
