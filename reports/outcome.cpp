#include "reports/outcome.h"

#include "reports/failure_text.h"

namespace moecheck {

Status Outcome::status() const {
  if (passed() != nullptr) return Status::Pass;
  if (failure() != nullptr) return failure()->status();
  return std::holds_alternative<Unsupported>(value_) ? Status::Unsupported : Status::Skipped;
}

std::optional<Verdict> Outcome::verdict() const {
  if (passed() != nullptr) return passed()->verdict;
  return status() == Status::Fail ? std::optional(failure()->verdict) : std::nullopt;
}

Evidence Outcome::evidence() const {
  return std::visit(
      [](const auto& value) {
        if constexpr (requires { value.evidence; }) return value.evidence;
        return Evidence{};
      },
      value_);
}

std::string Outcome::message() const {
  if (passed() != nullptr) return passed()->note;
  if (failure() != nullptr) return failure_words(*failure()).message;
  const auto* skipped = std::get_if<Skipped>(&value_);
  return skipped != nullptr ? skipped->reason : std::get<Unsupported>(value_).reason;
}

const Failure* Outcome::failure() const {
  const auto* failed = std::get_if<Failed>(&value_);
  return failed != nullptr ? &failed->failure : nullptr;
}

Failure* Outcome::failure() {
  auto* failed = std::get_if<Failed>(&value_);
  return failed != nullptr ? &failed->failure : nullptr;
}

bool Outcome::is_proof() const {
  return passed() != nullptr && passed()->evidence.rows > 0 && !passed()->evidence.is_too_loose();
}

Outcome Outcome::with_evidence(const Evidence& evidence) const {
  Outcome outcome = *this;
  std::visit(
      [&](auto& value) {
        if constexpr (requires { value.evidence; }) value.evidence = evidence;
      },
      outcome.value_);
  return outcome;
}

}  // namespace moecheck
