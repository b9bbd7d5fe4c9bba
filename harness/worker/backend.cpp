#include "harness/worker/backend.h"

#include <algorithm>

#include "harness/ranks/group.h"
#include "harness/worker/available_memory.h"
#include "harness/worker/call_failed.h"
#include "harness/worker/frame.h"
#include "harness/worker/timed_call.h"
#include "harness/worker/worker.h"
#include "reference/core/error.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

constexpr double kLeastSetupSeconds = 120;
constexpr uint8_t kSecondPoisonMask = 0xA5;

bool contains(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

template <typename Result, typename Work>
Result completed(Work work) {
  try {
    return work();
  } catch (const CallFailed& failure) {
    Result result;
    result.setback = failure.outcome();
    result.returned_error = dynamic_cast<const ReturnedError*>(&failure) != nullptr;
    return result;
  }
}

// A field of the wrong type is the backend's fault, not the user's.
template <typename Read>
auto from_reply(Read read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw CallFailed(broken_worker(cause::BrokenWorker::Trouble::Reply, error.what()));
  }
}

void require_multiple(std::string_view key, int64_t size, int64_t multiple) {
  if (size % multiple == 0) return;
  throw CallFailed(Unsupported{fmt::format("{} must be a multiple of {}", key, multiple)});
}

std::vector<std::string> applied_checks(const Case& test, const Frame& frame, const Params& fields) {
  std::vector<std::string> checks{"input-guards", "inputs-unchanged"};
  const std::vector<std::string> guarded = fields.list("guarded");
  const auto is_covered = [&](const Region& output) {
    return !frame.is_result(output.name) || contains(guarded, output.name);
  };
  if (std::ranges::all_of(frame.request().outputs, is_covered)) {
    checks.insert(checks.end(), {"output-guards", "output-poison"});
  }
  if (fields.flag("workspace", false)) checks.insert(checks.end(), {"workspace-guards", "workspace-poison"});
  if (fields.flag("allocations_poisoned", false)) checks.emplace_back("allocation-poison");
  if (fields.flag("allocations_guarded", false)) checks.emplace_back("allocation-guards");
  if (fields.flag("weights_checked", false)) checks.emplace_back("weights-unchanged");
  if (test.row_padding > 0 && (test.problem.inputs.contains("x") || test.problem.inputs.contains("logits"))) {
    checks.emplace_back("row-padding");
  }
  if (fields.has("canaries_intact")) checks.emplace_back("graph-canaries");
  return checks;
}

cause::DamagedBuffer changed_weight(const SharedWeights& weights, const Params& fields) {
  const auto region = std::ranges::find(weights.regions, fields.text("changed"), &Region::name);
  const int64_t offset = fields.integer("changed_offset");
  if (region == weights.regions.end()) refuse("there is no weight '{}'", fields.text("changed"));
  return damage_at(cause::DamagedBuffer::Role::Weight, *region, offset);
}

cause::DamagedBuffer damaged_allocation(const Params& fields) {
  using Side = cause::DamagedBuffer::Side;
  const int64_t offset = fields.integer("damaged_offset");
  return {.role = cause::DamagedBuffer::Role::Allocation,
          .name = fields.text("damaged_allocation"),
          .side = offset < 0 ? Side::Before : Side::Past,
          .offset =
              offset < 0 ? offset : offset - std::clamp<int64_t>(fields.integer("damaged_bytes"), 0, offset)};
}

}  // namespace

Timeouts Timeouts::for_call(double seconds) {
  return {.call = seconds, .first_call = 5 * seconds, .setup = std::max(10 * seconds, kLeastSetupSeconds)};
}

// Its members throw CallFailed, which Backend's turn into results.
class Backend::Session {
 public:
  Session(BackendLocation location, std::shared_ptr<WeightCache> cache, BackendOptions options)
      : worker_(std::move(location), std::move(options)), cache_(std::move(cache)) {}

  Worker& worker() { return worker_; }

  Acceptance accept(const Case& test, const std::string& tactic) {
    const BackendDescription& description = worker_.description();
    const LayerSpec* layer = find_layer(test.problem);
    if (layer != nullptr && layer->collective && worker_.seat() == nullptr)
      throw CallFailed(Unsupported{"only check and bench run collective cases"});
    Request request = Frame(test, {}).request();
    if (layer != nullptr) {
      require_multiple("hidden", layer->hidden, description.hidden_multiple);
      require_multiple("intermediate", layer->intermediate, description.intermediate_multiple);
    }
    try {
      request.weights = RegionPlanner().place_all(weight_types(in_layout(test.problem, layout_of(test))));
    } catch (const InputError& error) {
      throw CallFailed(Unsupported{error.what()});
    }
    request.command = "accept";
    request.options = {{"tactic", chosen(tactic)}};
    request.params = to_params(test.problem);
    const Params fields = worker_.ask(request, nullptr, worker_.timeouts().first_call).fields;
    const TensorTypes possible = stage_types(test.problem);
    return from_reply([&] {
      Acceptance acceptance{.claims = read_claims(fields, description.claims),
                            .profile = fields.under("profile.")};
      const std::vector<std::string> offered = fields.list("stages");
      for (const auto& [name, type] : possible) {
        if (contains(offered, name) || contains(offered, "*")) acceptance.stages.push_back(name);
      }
      return acceptance;
    });
  }

  RunResult run(const Case& test, const std::string& tactic, const RunOptions& options) {
    const Job job = plan(test, tactic, options);
    return checked_call("run", job, weights_for(job));
  }

  Timing time(const Case& test, const std::string& tactic, const TimingOptions& options) {
    const Job job = plan(test, tactic, {});
    try {
      PreparedSet& set = weights_for(job);
      Request request = request_for("begin_timing", job, set);
      request.options.merge(
          {{"cold_cache", options.cold_cache}, {"graph", options.graph}, {"in_place", job.in_place}});
      const Descriptor file = job.frame.write();
      const Params setup = worker_.ask(request, &file, worker_.timeouts().first_call).fields;
      Timing timing;
      from_reply([&] { sample_call(worker_, job.frame, file, setup, options, timing); });
      const Reply reply = worker_.ask({.command = "end_timing"}, nullptr, worker_.timeouts().call);
      static_cast<RunResult&>(timing) = collect(job, set, file, reply.fields);
      return timing;
    } catch (const NotCapturable& failure) {
      // Ranks can start again only together, so their group does this.
      if (!options.graph || worker_.seat() != nullptr) throw;
      TimingOptions eager = options;
      eager.graph = false;
      Timing timing = time(test, tactic, eager);
      timing.note += (timing.note.empty() ? "" : "; ") + std::string(failure.what());
      return timing;
    }
  }

  void capture(const Case& test, const std::string& tactic, const RunOptions& options) {
    release_graph();
    Job job = plan(test, tactic, options);
    if (!worker_.description().device.graphs) throw CallFailed(Unsupported{"the device has no graphs"});
    PreparedSet& set = weights_for(job);
    const Descriptor file = job.frame.write();
    worker_.ask(request_for("capture", job, set), &file, 2 * worker_.timeouts().first_call);
    set.pinned = true;
    captured_ = std::move(job);
  }

  RunResult replay(const Case& test) {
    PreparedSet* set = worker_.pinned_set();
    if (set == nullptr) throw CallFailed(Skipped{"no graph is captured, or it was lost with its worker"});
    Job job{test, captured_->tactic, captured_->options, captured_->in_place,
            Frame(test, captured_->options.stages)};
    if (to_params(test.problem) != set->params ||
        job.frame.request().inputs != captured_->frame.request().inputs ||
        weight_types(test.problem) != weight_types(captured_->test.problem)) {
      refuse("a graph replays only cases with the parameters and shapes of the captured one");
    }
    if (test.weights_id.empty() || test.weights_id != set->weights->weights_id) reload(job, *set);
    return checked_call("replay", job, *set);
  }

  void release_graph() {
    captured_.reset();
    if (PreparedSet* set = worker_.pinned_set()) {
      set->pinned = false;
      worker_.ask({.command = "release_graph"}, nullptr, worker_.timeouts().setup);
    }
  }

 private:
  struct Job {
    Case test;
    std::string tactic;
    RunOptions options;
    bool in_place;
    Frame frame;
  };

  std::string layout_of(const Case& test) const {
    return layout_for(test.problem, worker_.description().layout);
  }

  std::string chosen(const std::string& tactic) const {
    const std::vector<std::string>& tactics = worker_.description().tactics;
    if (tactic.empty()) return tactics.front();
    if (!contains(tactics, tactic)) refuse_unknown("tactic", tactic, tactics);
    return tactic;
  }

  Job plan(const Case& test, const std::string& tactic, const RunOptions& options) {
    Job job{test, chosen(tactic), options, accept(test, tactic).claims.in_place, Frame(test, options.stages)};
    // The file, the worker's buffers and the tensors that are read back.
    require_memory(3 * job.frame.file_size(), "the inputs and outputs");
    return job;
  }

  PreparedSet& weights_for(const Job& job) {
    const Params params = to_params(job.test.problem);
    if (PreparedSet* set = worker_.find_set(job.test.weights_id, params)) return *set;
    worker_.release_sets(job.options.keep_weights ? 1 : 0);
    return worker_.prepare(cache_->get(job.test, layout_of(job.test)), params, job.tactic);
  }

  void reload(const Job& job, PreparedSet& set) {
    std::shared_ptr<const SharedWeights> weights = cache_->get(job.test, layout_of(job.test));
    worker_.ask(request_for("reload", job, set), &weights->file, worker_.timeouts().setup);
    set.weights = std::move(weights);
  }

  static Request request_for(const std::string& command, const Job& job, const PreparedSet& set) {
    Request request = job.frame.request();
    request.command = command;
    request.params = set.params;
    request.options = {{"set", set.number},
                       {"tactic", job.tactic},
                       {"stages", join(job.options.stages)},
                       {"poison", int64_t{job.options.poison}},
                       {"check_weights", job.options.check_weights}};
    return request;
  }

  RunResult call(const std::string& command, const Job& job, PreparedSet& set, const Params& settings = {}) {
    Request request = request_for(command, job, set);
    request.options.merge(settings);
    const bool is_first = !set.warm_tactics.contains(job.tactic);
    const double timeout = is_first ? worker_.timeouts().first_call : worker_.timeouts().call;
    const Descriptor file = job.frame.write();
    return collect(job, set, file, worker_.ask(request, &file, timeout).fields);
  }

  // Reads what a call left in its file. After a Fail the worker is gone, and `set` with it.
  RunResult collect(const Job& job, PreparedSet& set, const Descriptor& file, const Params& fields) {
    set.warm_tactics.insert(job.tactic);
    std::vector<cause::DamagedBuffer> violations = job.frame.violations(file, job.in_place);
    RunResult result;
    from_reply([&] {
      result.outputs = job.frame.read_outputs(file, fields.list("written"));
      result.checks = applied_checks(job.test, job.frame, fields);
      if (fields.has("changed")) violations.push_back(changed_weight(*set.weights, fields));
      if (fields.has("damaged_allocation")) violations.push_back(damaged_allocation(fields));
      if (!fields.flag("canaries_intact", true))
        violations.push_back({cause::DamagedBuffer::Role::FreedMemory});
    });
    if (!violations.empty()) {
      result.setback = damage(std::move(violations));
      // Stray writes may have hit more than was seen, and must not spoil the next case.
      worker_.discard();
    }
    return result;
  }

  // A result may equal the poison by chance, so only a second call with another one proves it unwritten.
  RunResult checked_call(const std::string& command, const Job& job, PreparedSet& set) {
    RunResult result = call(command, job, set);
    const uint8_t poison = job.options.poison;
    const auto is_suspect = [&](const auto& output) {
      return job.frame.is_result(output.first) && holds_poison(output.second, poison);
    };
    if (!result.ok() || !worker_.on_any_rank(std::ranges::any_of(result.outputs, is_suspect))) return result;

    const uint8_t other = poison ^ kSecondPoisonMask;
    RunResult again = call(command, job, set, {{"poison", int64_t{other}}});
    if (!again.ok()) return again;
    for (const auto& [name, tensor] : result.outputs) {
      if (!job.frame.is_result(name)) continue;
      result.setback = find_unwritten(name, tensor, poison, again.outputs.at(name), other);
      if (!result.ok()) break;
    }
    return result;
  }

  Worker worker_;
  std::shared_ptr<WeightCache> cache_;
  std::optional<Job> captured_;
};

Backend::Backend(BackendLocation location, std::shared_ptr<WeightCache> weights, BackendOptions options) {
  if (options.ranks > 0 && options.seat == nullptr) {
    group_ = std::make_unique<RankGroup>(std::move(location), std::move(weights), std::move(options));
  } else {
    session_ = std::make_unique<Session>(std::move(location), std::move(weights), std::move(options));
  }
}

Backend::~Backend() = default;
Backend::Backend(Backend&&) noexcept = default;
Backend& Backend::operator=(Backend&&) noexcept = default;

const BackendDescription& Backend::description() const {
  return group_ ? group_->description() : session_->worker().description();
}

Acceptance Backend::accept(const Case& test, const std::string& tactic) {
  if (group_) return group_->accept(test, tactic);
  return completed<Acceptance>([&] { return session_->accept(test, tactic); });
}

RunResult Backend::run(const Case& test, const std::string& tactic, const RunOptions& options) {
  if (group_) return group_->run(test, tactic, options);
  return completed<RunResult>([&] { return session_->run(test, tactic, options); });
}

Timing Backend::time(const Case& test, const std::string& tactic, const TimingOptions& options) {
  if (group_) return group_->time(test, tactic, options);
  return completed<Timing>([&] { return session_->time(test, tactic, options); });
}

Ceilings Backend::ceilings() {
  if (group_) return group_->ceilings();
  return completed<Ceilings>([&] {
    Worker& worker = session_->worker();
    return Ceilings{.values = worker.ask({.command = "ceilings"}, nullptr, worker.timeouts().setup).fields};
  });
}

std::map<std::string, std::string> Backend::loaded_code() {
  return group_ ? group_->loaded_code() : session_->worker().loaded_code();
}

Completion Backend::capture(const Case& test, const std::string& tactic, const RunOptions& options) {
  if (group_) return group_->capture(test, tactic, options);
  return completed<Completion>([&] {
    session_->capture(test, tactic, options);
    return Completion();
  });
}

RunResult Backend::replay(const Case& test) {
  if (group_) return group_->replay(test);
  return completed<RunResult>([&] { return session_->replay(test); });
}

Completion Backend::release_graph() {
  if (group_) return group_->release_graph();
  return completed<Completion>([&] {
    session_->release_graph();
    return Completion();
  });
}

}  // namespace moecheck
