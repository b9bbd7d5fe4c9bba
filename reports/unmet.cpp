#include "reports/unmet.h"

#include <fmt/core.h>

#include "reports/text.h"

namespace moecheck {

std::string unmet_text(const Unmet& unmet) {
  const auto& [kind, backend, subject, count, detail] = unmet;
  switch (kind) {
    case UnmetKind::NotStarted:
      return backend + " could not start";
    case UnmetKind::NeverChecked:
      return subject + " was asked for, and never checked";
    case UnmetKind::RequiredRefused:
      return fmt::format("{} is required, and {} did not take {}", subject, backend, counted(count, "case"));
    case UnmetKind::RequiredNotProved:
      return fmt::format("{} is required, and no case of it was checked on {}", subject, backend);
    case UnmetKind::RequiredChecksLost:
      return fmt::format("{} is required, and {} refused the calls of {} in {}", subject, backend, detail,
                         counted(count, "case"));
    case UnmetKind::MixedQuantizers:
      return fmt::format("no one quantizer fits all of {}'s {} cases", backend, subject);
    case UnmetKind::GaveUp:
      return fmt::format("{} hung {} times in a row, so the rest of its {}cases did not run", backend, count,
                         subject.empty() ? "" : subject + " ");
    case UnmetKind::CodeChanged:
      return fmt::format("{} changed during the run, so the results of {} are of two builds", subject,
                         backend);
    case UnmetKind::ShardIncomplete:
      return fmt::format("{} is incomplete: it has {}", subject, counted(count, "result"));
    case UnmetKind::ShardDiffers:
      return fmt::format("{} differs from the others: {}", subject, detail);
    case UnmetKind::ShardsMissing:
      return fmt::format("{} {} {} missing", count == 1 ? "shard" : "shards", subject,
                         count == 1 ? "is" : "are");
    case UnmetKind::BrokeOnProbe:
      return fmt::format("{} broke on a valid layer: {}", backend, detail);
    case UnmetKind::NotCertified:
      return fmt::format("{} of {} did not pass on {}: {}", counted(count, "row"), subject, backend, detail);
    case UnmetKind::ShardsOverlap:
      break;
  }
  return "the shards overlap, so they did not all have the same backends and tactics";
}

}  // namespace moecheck
