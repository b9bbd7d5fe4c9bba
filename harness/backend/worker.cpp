#include "harness/backend/worker.h"

#include <algorithm>

#include "harness/backend/call_failed.h"
#include "harness/backend/code_hash.h"
#include "harness/backend/limits.h"
#include "reference/core/error.h"
#include "reference/layouts/weight_layout.h"

namespace moecheck {
namespace {

constexpr size_t kMostAccepted = 1024;

int64_t read_multiple(const Params& fields, std::string_view key) {
  const int64_t multiple = fields.integer(key, 1);
  if (multiple < 1 || multiple > (1 << 20)) refuse("'{}' cannot be {}", key, multiple);
  return multiple;
}

void read_description(const Params& fields, BackendDescription& description) {
  if (!fields.text("name", "").empty()) description.name = fields.text("name");
  description.version = fields.text("version", "");
  if (!fields.list("tactics").empty()) description.tactics = fields.list("tactics");
  description.tactics_by_case = fields.flag("tactics_by_case", false);
  description.prepares_by_tactic = fields.flag("prepares_by_tactic", false);
  description.has_tuning_tables = fields.flag("tuning_tables", false);
  description.claims = read_claims(fields, {});
  description.collective = fields.flag("collective", false);
  description.features = fields.list("features");
  description.layout = fields.text("layout", kCanonical);
  if (description.layout != kCanonical) find_by_name(weight_layouts(), description.layout, "weight layout");
  description.hidden_multiple = read_multiple(fields, "multiple.hidden");
  description.intermediate_multiple = read_multiple(fields, "multiple.intermediate");
  description.limits = read_limits(fields);
}

DeviceDescription read_device(const Params& fields) {
  return {.name = fields.text("device", "unnamed device"),
          .arch = fields.text("arch", ""),
          .driver = fields.text("driver", ""),
          .pci_id = fields.text("pci_id", ""),
          .compute_units = fields.integer("compute_units", 0),
          .memory_bytes = fields.integer("memory_bytes", 0),
          .host = fields.flag("host"),
          .events = fields.flag("events"),
          .graphs = fields.flag("graphs"),
          .streams = fields.flag("streams", false)};
}

}  // namespace

Claims read_claims(const Params& fields, const Claims& fallback) {
  return {.deterministic = fields.flag("deterministic", fallback.deterministic),
          .batch_invariant = fields.flag("batch_invariant", fallback.batch_invariant),
          .in_place = fields.flag("in_place", fallback.in_place)};
}

Failure failure_to_restart(const Outcome& start) {
  Failure failure = start.failure() != nullptr
                        ? *start.failure()
                        : broken_worker(cause::BrokenWorker::Trouble::Start, start.message());
  failure.after_restart = true;
  return failure;
}

Worker::Worker(BackendLocation location, BackendOptions options)
    : location_(std::move(location)),
      options_(std::move(options)),
      description_{.spec = location_.spec, .name = location_.spec} {
  try {
    start(description_);
    description_.availability = Availability::Ready;
  } catch (const CallFailed& failure) {
    if (failure.outcome().status() == Status::Unsupported) description_.availability = Availability::NoDevice;
    description_.problem = failure.what();
  }
}

Worker::~Worker() {
  if (connection_) connection_->close();
}

void Worker::start(BackendDescription& description) {
  try {
    connection_ = std::make_unique<Connection>(location_.command, options_);
    read_description(exchange({.command = "describe"}, nullptr, timeouts().setup).fields, description);
    if (rank_link() != nullptr && !description.collective)
      throw CallFailed(Unsupported{"it does not declare itself collective, so it cannot run on ranks"});
    const Request open{.command = "open",
                       .options = {{"device_index", int64_t{options_.device_index}},
                                   {"reuse_buffers", options_.reuses_buffers}}};
    const Params opened = exchange(open, nullptr, timeouts().setup).fields;
    description.device = read_device(opened);
    description.version = opened.text("version", description.version);
  } catch (const InputError& error) {
    discard();
    throw CallFailed(broken_worker(cause::BrokenWorker::Trouble::Description, error.what()));
  } catch (const CallFailed&) {
    if (connection_) connection_->close();
    discard();
    throw;
  }
}

const Params& Worker::accept(const Request& request) {
  // Ranks have shapes of their own, and would not agree on when to ask.
  if (rank_link() != nullptr || accepted_.size() == kMostAccepted) accepted_.clear();
  std::string question = encode(request);
  if (const auto known = accepted_.find(question); known != accepted_.end()) return known->second;
  Params fields = ask(request, nullptr, timeouts().first_call).fields;
  return accepted_[std::move(question)] = std::move(fields);
}

void Worker::discard() {
  connection_.reset();
  accepted_.clear();
  frame_files_.drop();  // what is left of the worker may still write to it
  sets_.clear();
  hashes_.clear();
}

std::map<std::string, std::string> Worker::loaded_code() {
  try {
    if (!connection_) return {};
    const Params fields = exchange({.command = "loaded"}, nullptr, timeouts().call).fields;
    for (const std::string& path : split_list(fields.text("paths", ""), '\n')) {
      if (!hashes_.contains(path)) hashes_[path] = code_hash(path);
    }
  } catch (const CallFailed&) {
    return {};  // the next request starts a new worker, which is then asked
  }
  std::map<std::string, std::string> known = hashes_;
  std::erase_if(known, [](const auto& entry) { return entry.second.empty(); });
  return known;
}

Reply Worker::ask(const Request& request, const Descriptor* file, double timeout_seconds) {
  if (description_.availability != Availability::Ready) {
    throw CallFailed(Skipped{"the backend cannot start: " + description_.problem});
  }
  // A rank that asked early would spend its time limit waiting for the others.
  if (rank_link() != nullptr) rank_link()->largest(0);
  try {
    // Callers hold references into the first description, so that one stays.
    BackendDescription repeated;
    if (!connection_) start(repeated);
  } catch (const CallFailed& failure) {
    throw CallFailed(failure_to_restart(failure.outcome()));
  }
  return exchange(request, file, timeout_seconds);
}

Reply Worker::exchange(const Request& request, const Descriptor* file, double timeout_seconds) {
  Reply reply;
  try {
    reply = connection_->ask(request, file, timeout_seconds);
  } catch (const CallFailed&) {
    discard();
    throw;
  }
  if (reply.fields.has("used.device")) {
    try {
      description_.device = read_device(reply.fields.under("used."));
    } catch (const InputError& error) {
      throw CallFailed(broken_worker(cause::BrokenWorker::Trouble::Reply, error.what()));
    }
  }
  if (reply.status == ReplyStatus::Ok) return reply;
  const Params::Entries& fields = reply.fields.entries();
  const std::string message =
      fields.contains("message") ? to_string(fields.at("message")) : "no reason given";
  if (reply.status == ReplyStatus::Unsupported) throw CallFailed(Unsupported{message});
  if (reply.status == ReplyStatus::Malformed)
    throw CallFailed(quoting(FailureKind::MalformedOutput, message));

  const std::string tail = connection_->output_tail();
  if (!fields.contains("healthy") || fields.at("healthy") != Params::Value(true)) discard();
  if (reply.status == ReplyStatus::NotCapturable) throw NotCapturable(message);
  if (reply.status == ReplyStatus::NoMemory) {
    throw CallFailed(Skipped{"the case does not fit in the device's memory: " + message});
  }
  if (reply.status == ReplyStatus::ReturnedError) throw ReturnedError(message + tail);
  throw CallFailed(quoting(FailureKind::Error, message + tail));
}

PreparedSet* Worker::find_set(const std::string& weights_id, const Params& params,
                              const std::string& tactic) {
  const auto found = std::ranges::find_if(sets_, [&](const PreparedSet& set) {
    return !weights_id.empty() && set.weights->weights_id == weights_id && serves(set, params, tactic);
  });
  if (found == sets_.end()) return nullptr;
  sets_.splice(sets_.begin(), sets_, found);
  return &sets_.front();
}

bool Worker::serves(const PreparedSet& set, const Params& params, const std::string& tactic) const {
  return set.params == params && (!description_.prepares_by_tactic || set.tactic == tactic);
}

PreparedSet* Worker::pinned_set() {
  const auto found = std::ranges::find(sets_, true, &PreparedSet::pinned);
  return found != sets_.end() ? &*found : nullptr;
}

PreparedSet& Worker::prepare(std::shared_ptr<const SharedWeights> weights, const Params& params,
                             const std::string& tactic) {
  const int64_t number = ++last_set_;
  ask({.command = "prepare",
       .options = {{"set", number}, {"tactic", tactic}},
       .params = params,
       .weights = weights->regions},
      &weights->file, timeouts().setup);
  sets_.push_front({.number = number, .weights = std::move(weights), .params = params, .tactic = tactic});
  return sets_.front();
}

void Worker::release_sets(size_t kept) {
  std::vector<int64_t> numbers;
  for (const PreparedSet& set : sets_) {
    if (!set.pinned) numbers.push_back(set.number);
  }
  for (size_t i = kept; i < numbers.size(); ++i) {
    sets_.remove_if([&](const PreparedSet& set) { return set.number == numbers[i]; });
    ask({.command = "release", .options = {{"set", numbers[i]}}}, nullptr, timeouts().setup);
  }
}

}  // namespace moecheck
