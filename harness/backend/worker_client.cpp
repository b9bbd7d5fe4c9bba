#include "harness/backend/worker_client.h"

#include <algorithm>
#include <cmath>

#include "harness/backend/available_memory.h"
#include "harness/backend/call_failed.h"
#include "harness/backend/frame.h"
#include "harness/backend/limits.h"
#include "harness/backend/timed_call.h"
#include "harness/backend/worker.h"
#include "reference/core/error.h"
#include "reference/exchange/kernel_form.h"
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

// Its members throw CallFailed, which WorkerClient's turn into results.
class WorkerClient::Requests {
 public:
  Requests(BackendLocation location, std::shared_ptr<WeightCache> cache, BackendOptions options)
      : worker_(std::move(location), std::move(options)), cache_(std::move(cache)) {}

  Worker& worker() { return worker_; }

  std::vector<std::string> tactics_for(const Case& test) {
    if (!worker_.description().tactics_by_case) return worker_.description().tactics;
    Request request = outline_request(test);
    request.command = "tactics";
    request.options = {{"tactic", ""}};
    const Params fields = worker_.ask(request, nullptr, worker_.timeouts().first_call).fields;
    std::vector<std::string> names = from_reply([&] { return fields.list("tactics"); });
    if (names.empty()) throw CallFailed(Unsupported{"it has no tactic for this case"});
    return names;
  }

  std::vector<TunedRow> tuned_rows() {
    if (!worker_.description().has_tuning_tables) return {};
    const Params fields = worker_.ask({.command = "tuned_rows"}, nullptr, worker_.timeouts().setup).fields;
    return from_reply([&] {
      std::vector<TunedRow> rows;
      for (int64_t i = 0; i < fields.integer("rows"); ++i) {
        const auto text = [&](const char* key) { return fields.text(fmt::format("{}.{}", i, key)); };
        rows.push_back({text("table"), text("row"), text("tactic"), split_list(text("cases"), '\n')});
      }
      return rows;
    });
  }

  Acceptance accept(const Case& test, const std::string& tactic) {
    const Params& fields = ask_to_accept(outline_request(test), test, tactic);
    const TensorTypes possible = stage_types(test.problem);
    return from_reply([&] {
      Acceptance acceptance{.claims = read_claims(fields, worker_.description().claims),
                            .profile = fields.under("profile.")};
      const std::vector<std::string> offered = fields.list("stages");
      for (const auto& [name, type] : possible) {
        if (contains(offered, name) || contains(offered, "*")) acceptance.stages.push_back(name);
      }
      return acceptance;
    });
  }

  RunResult run(const Case& test, const std::string& tactic, const RunOptions& options) {
    const PlannedCall job = plan(test, tactic, options);
    return checked_call("run", job, options.rewrite_weights ? rewritten_weights(job) : weights_for(job));
  }

  Repeats repeat(const Case& test, const std::string& tactic, const Tensor& expected_out, int64_t calls) {
    const PlannedCall job = plan(test, tactic, {});
    Request request = request_for("repeat", job, weights_for(job));
    request.options.merge({{"calls", calls}, {"in_place", job.in_place}});
    const auto file = written_file(job, request);
    job.frame.write_expected(file->mapping, expected_out);
    const Reply reply = worker_.ask(request, &file->descriptor, worker_.timeouts().first_call);
    return from_reply([&] {
      return Repeats{.drift = drift_in(reply, job, file->mapping), .seconds = reply.fields.real("seconds")};
    });
  }

  Timing time(const Case& test, const std::string& tactic, const TimingOptions& options) {
    const PlannedCall job = plan(test, tactic, {});
    try {
      PreparedSet& set = weights_for(job);
      Request request = request_for("begin_timing", job, set);
      request.options.merge(
          {{"cold_cache", options.cold_cache}, {"graph", options.graph}, {"in_place", job.in_place}});
      request.options.set("compare", static_cast<bool>(options.expected_out));
      const auto held = written_file(job, request);
      const Mapping& file = held->mapping;
      if (options.expected_out) job.frame.write_expected(file, options.expected_out);
      // Calls before the samples must not see the last one's input either.
      job.frame.rotate_first_row(file, 1);
      const Params setup = worker_.ask(request, &held->descriptor, worker_.timeouts().first_call).fields;
      Timing timing;
      from_reply([&] { sample_call(worker_, job.frame, file, setup, options, timing); });
      const Reply reply = worker_.ask({.command = "end_timing"}, nullptr, worker_.timeouts().call);
      static_cast<RunResult&>(timing) = collect(job, set, file, reply.fields);
      if (timing.ok() && options.expected_out)
        timing.drift =
            drift_in(worker_.ask({.command = "sample_drift"}, nullptr, worker_.timeouts().call), job, file);
      return timing;
    } catch (const NotCapturable& failure) {
      // Ranks can start again only together, so their group does this.
      if (!options.graph || worker_.rank_link() != nullptr) throw;
      TimingOptions eager = options;
      eager.graph = false;
      Timing timing = time(test, tactic, eager);
      timing.note += (timing.note.empty() ? "" : "; ") + std::string(failure.what());
      return timing;
    }
  }

  void capture(const Case& test, const std::string& tactic, const RunOptions& options) {
    release_graph();
    PlannedCall job = plan(test, tactic, options);
    if (!worker_.description().device.graphs) throw CallFailed(Unsupported{"the device has no graphs"});
    PreparedSet& set = weights_for(job);
    Request request = request_for("capture", job, set);
    const auto file = written_file(job, request);
    worker_.ask(request, &file->descriptor, 2 * worker_.timeouts().first_call);
    set.pinned = true;
    captured_ = std::move(job);
  }

  RunResult replay(const Case& test) {
    PreparedSet* set = worker_.pinned_set();
    if (set == nullptr) throw CallFailed(Skipped{"no graph is captured, or it was lost with its worker"});
    PlannedCall job{test, captured_->tactic, captured_->options, captured_->in_place,
                    Frame(test, captured_->options.stages)};
    if (kernel_params(test.problem) != set->params ||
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
  struct PlannedCall {
    Case test;
    std::string tactic;
    RunOptions options;
    bool in_place;
    Frame frame;
    Params params;  // the op's; none for a replay
  };

  std::string layout_of(const Case& test) const {
    return layout_for(test.problem, worker_.description().layout);
  }

  // The case without its data. Throws if the backend's declarations already rule it out.
  Request outline_request(const Case& test) const {
    const BackendDescription& description = worker_.description();
    const LayerSpec* layer = find_layer(test.problem);
    if (layer != nullptr && layer->collective && worker_.rank_link() == nullptr &&
        !contains(description.features, kSimulatedRanksFeature))
      throw CallFailed(Unsupported{"only check, fuzz and bench run collective cases"});
    Request request = Frame(test, {}).request();
    for (const std::string& feature : features_of(test.problem)) {
      if (is_scheme_name(feature) && contains(description.features, kAnySchemeFeature)) continue;
      if (!contains(description.features, feature))
        throw CallFailed(Unsupported{fmt::format("it does not declare the feature '{}'", feature), true});
    }
    if (layer != nullptr) {
      if (auto objection = limit_objection(description.limits, test.problem))
        throw CallFailed(Unsupported{std::move(*objection)});
      require_multiple("hidden", layer->hidden, description.hidden_multiple);
      require_multiple("intermediate", layer->intermediate, description.intermediate_multiple);
    }
    try {
      request.weights = RegionPlanner().place_all(weight_types(in_layout(test.problem, layout_of(test))));
    } catch (const InputError& error) {
      throw CallFailed(Unsupported{error.what()});
    }
    request.params = kernel_params(test.problem);
    return request;
  }

  std::string chosen(const Case& test, const std::string& tactic) {
    if (worker_.description().tactics_by_case) {
      if (!tactic.empty() && tactic != "default") return tactic;
      return tactics_for(test).front();
    }
    const std::vector<std::string>& tactics = worker_.description().tactics;
    if (tactic.empty()) return tactics.front();
    if (!contains(tactics, tactic)) refuse_unknown("tactic", tactic, tactics);
    return tactic;
  }

  const Params& ask_to_accept(Request outline, const Case& test, const std::string& tactic) {
    outline.command = "accept";
    outline.options = {{"tactic", chosen(test, tactic)}};
    return worker_.accept(outline);
  }

  PlannedCall plan(const Case& test, const std::string& tactic, const RunOptions& options) {
    const std::string name = chosen(test, tactic);
    Request outline = outline_request(test);
    Params params = outline.params;
    const Params& fields = ask_to_accept(std::move(outline), test, name);
    const bool in_place =
        from_reply([&] { return read_claims(fields, worker_.description().claims).in_place; });
    PlannedCall job{test, name, options, in_place, Frame(test, options.stages), std::move(params)};
    // The file, the worker's buffers and the tensors that are read back.
    require_memory(3 * job.frame.file_size(), "the inputs and outputs");
    return job;
  }

  PreparedSet& weights_for(const PlannedCall& job) {
    const Params& params = job.params;
    if (PreparedSet* set = worker_.find_set(job.test.weights_id, params, job.tactic)) return *set;
    worker_.release_sets(job.options.keep_weights ? 1 : 0);
    return worker_.prepare(cache_->get(job.test, layout_of(job.test)), params, job.tactic);
  }

  PreparedSet& rewritten_weights(const PlannedCall& job) {
    PreparedSet* set = worker_.latest_set();
    if (set == nullptr || !worker_.serves(*set, job.params, job.tactic) ||
        set->weights->regions != cache_->get(job.test, layout_of(job.test))->regions)
      throw CallFailed(Unsupported{"no weights of these shapes are loaded"});
    reload(job, *set);
    return *set;
  }

  // A negative distance stands for an infinite one, which JSON does not have.
  static Drift drift_in(const Reply& reply, const PlannedCall& job, const Mapping& file) {
    Drift drift{reply.samples, job.frame.read_outputs(file, {"out"}).at("out")};
    std::ranges::replace_if(drift.distances, [](double distance) { return distance < 0; }, HUGE_VAL);
    return drift;
  }

  void reload(const PlannedCall& job, PreparedSet& set) {
    std::shared_ptr<const SharedWeights> weights = cache_->get(job.test, layout_of(job.test));
    worker_.ask(request_for("reload", job, set), &weights->file, worker_.timeouts().setup);
    set.weights = std::move(weights);
  }

  static Request request_for(const std::string& command, const PlannedCall& job, const PreparedSet& set) {
    Request request = job.frame.request();
    request.command = command;
    request.options = {{"set", set.number},
                       {"tactic", job.tactic},
                       {"stages", join(job.options.stages)},
                       {"poison", int64_t{job.options.poison}},
                       {"side_stream", job.options.side_stream},
                       {"check_weights", job.options.check_weights}};
    return request;
  }

  std::shared_ptr<const FrameFile> written_file(const PlannedCall& job, Request& request) {
    std::shared_ptr<const FrameFile> file = worker_.frame_file(job.frame.file_size());
    job.frame.write(file->mapping);
    request.options.set("keep_file", file->is_kept);
    return file;
  }

  RunResult call(const std::string& command, const PlannedCall& job, PreparedSet& set,
                 const Params& settings = {}) {
    Request request = request_for(command, job, set);
    request.options.set("brief_hold_up", worker_.rank_link() == nullptr);
    request.options.merge(settings);
    const bool is_first = !set.warm_tactics.contains(job.tactic);
    const double timeout = is_first ? worker_.timeouts().first_call : worker_.timeouts().call;
    while (true) {
      const auto file = written_file(job, request);
      const Params fields = worker_.ask(request, &file->descriptor, timeout).fields;
      RunResult result = collect(job, set, file->mapping, fields);
      if (!result.ok() || !fields.has("held_too_briefly") || !request.options.flag("brief_hold_up"))
        return result;
      request.options.set("brief_hold_up", false);
    }
  }

  // Reads what a call left in its file. After a Fail the worker is gone, and `set` with it.
  RunResult collect(const PlannedCall& job, PreparedSet& set, const Mapping& file, const Params& fields) {
    set.warm_tactics.insert(job.tactic);
    std::vector<cause::DamagedBuffer> violations = job.frame.violations(file, job.in_place);
    RunResult result;
    from_reply([&] {
      result.outputs = job.frame.read_outputs(file, fields.list("written"));
      result.checks = applied_checks(job.test, job.frame, fields);
      result.implementation = fields.text("implementation", "");
      result.config = fields.text("config", "");
      if (fields.flag("fell_back", false))
        result.setback = Unsupported{"it fell back to " + result.implementation};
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
  RunResult checked_call(const std::string& command, const PlannedCall& job, PreparedSet& set) {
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
  std::optional<PlannedCall> captured_;
};

WorkerClient::WorkerClient(BackendLocation location, std::shared_ptr<WeightCache> weights,
                           BackendOptions options)
    : requests_(std::make_unique<Requests>(std::move(location), std::move(weights), std::move(options))) {}

WorkerClient::~WorkerClient() = default;

const BackendDescription& WorkerClient::description() const { return requests_->worker().description(); }

OfferedTactics WorkerClient::tactics_for(const Case& test) {
  return completed<OfferedTactics>([&] { return OfferedTactics{.names = requests_->tactics_for(test)}; });
}

TuningTables WorkerClient::tuning_tables() {
  return completed<TuningTables>([&] { return TuningTables{.rows = requests_->tuned_rows()}; });
}

Acceptance WorkerClient::accept(const Case& test, const std::string& tactic) {
  return completed<Acceptance>([&] { return requests_->accept(test, tactic); });
}

RunResult WorkerClient::run(const Case& test, const std::string& tactic, const RunOptions& options) {
  return completed<RunResult>([&] { return requests_->run(test, tactic, options); });
}

Timing WorkerClient::time(const Case& test, const std::string& tactic, const TimingOptions& options) {
  return completed<Timing>([&] { return requests_->time(test, tactic, options); });
}

Repeats WorkerClient::repeat(const Case& test, const std::string& tactic, const Tensor& expected_out,
                             int64_t calls) {
  return completed<Repeats>([&] { return requests_->repeat(test, tactic, expected_out, calls); });
}

void WorkerClient::restart() { requests_->worker().discard(); }

Ceilings WorkerClient::ceilings() {
  return completed<Ceilings>([&] {
    Worker& worker = requests_->worker();
    return Ceilings{.values = worker.ask({.command = "ceilings"}, nullptr, worker.timeouts().setup).fields};
  });
}

std::map<std::string, std::string> WorkerClient::loaded_code() { return requests_->worker().loaded_code(); }

Completion WorkerClient::capture(const Case& test, const std::string& tactic, const RunOptions& options) {
  return completed<Completion>([&] {
    requests_->capture(test, tactic, options);
    return Completion();
  });
}

RunResult WorkerClient::replay(const Case& test) {
  return completed<RunResult>([&] { return requests_->replay(test); });
}

Completion WorkerClient::release_graph() {
  return completed<Completion>([&] {
    requests_->release_graph();
    return Completion();
  });
}

}  // namespace moecheck
