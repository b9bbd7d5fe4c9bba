#include "harness/ranks/rank_set.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <thread>

#include "harness/backend/call_failed.h"
#include "harness/ranks/mpirun.h"
#include "harness/ranks/tasks.h"
#include "reference/core/parallel.h"

namespace moecheck {
namespace {

// Where libraries would otherwise listen on the host's public interface.
constexpr std::array kInterfaceVariables{"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "MORI_SOCKET_IFNAME",
                                         "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"};

bool is_python(const BackendLocation& location) { return location.command.front() != worker_program(); }

// A launcher's MPI can be initialized only once, so plug-ins get an mpirun of their own at every start.
std::unique_ptr<Agents> launch_agents(const BackendLocation& location, const BackendOptions& options) {
  if (is_python(location) && launcher_tasks() != nullptr) return nullptr;
  if (const auto mpirun = find_mpirun())
    return Agents::under_mpirun(*mpirun, options.ranks, options.timeouts.setup);
  if (is_python(location)) return Agents::as_children(options.ranks, options.timeouts.setup);
  fail_to_start(
      "--ranks needs Open MPI's mpirun on the PATH; on Debian, install openmpi-bin and libopenmpi-dev");
}

Completion opening_of(const BackendDescription& description) {
  if (description.availability == Availability::Ready) return {};
  if (description.availability == Availability::NoDevice) return {Unsupported{description.problem}};
  return {broken_worker(cause::BrokenWorker::Trouble::Start, description.problem)};
}

}  // namespace

RankSet::RankSet(const BackendLocation& location, const BackendOptions& options)
    : own_agents_(launch_agents(location, options)),
      agents_(own_agents_ ? own_agents_.get() : launcher_tasks()),
      store_(create_scratch_file()),
      start_line_(create_memory_file(options.ranks * int64_t{sizeof(int64_t)})),
      row_(options.ranks),
      backends_(options.ranks) {
  static int64_t sets = 0;
  row_.worker_id = std::to_string(++sets);
  row_.stack_signal = is_python(location) ? SIGUSR1 : 0;
  for (int64_t rank = 0; rank < options.ranks; ++rank)
    links_.push_back(std::make_unique<AgentLink>(row_, rank, agents_->channel(rank)));
  opening_ = in_threads([&](int64_t rank) {
    // A cache serves one thread, and no two ranks have the same weights.
    return opening_of(backends_[rank]
                          .emplace(location, std::make_shared<WeightCache>(), options_of_rank(options, rank))
                          .description());
  });
}

// All at once, since MPI_Finalize waits for every rank.
RankSet::~RankSet() {
  {
    std::vector<std::jthread> threads;
    threads.reserve(backends_.size());
    for (std::optional<WorkerClient>& backend : backends_)
      threads.emplace_back([&backend] { backend.reset(); });
  }
  kill();
}

BackendOptions RankSet::options_of_rank(BackendOptions options, int64_t rank) const {
  std::vector<std::string>& environment = options.environment;
  const auto set = [&](const char* name, const auto& value) {
    environment.push_back(fmt::format("{}={}", name, value));
  };
  const auto set_default = [&](const char* name, const auto& value) {
    const auto names_it = [&](const std::string& entry) {
      return entry.starts_with(std::string(name) + "=");
    };
    if (std::getenv(name) == nullptr && std::ranges::none_of(environment, names_it)) set(name, value);
  };
  for (const char* name : {"RANK", "LOCAL_RANK"}) set(name, rank);
  for (const char* name : {"MOECHECK_RANKS", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}) set(name, options.ranks);
  set("MOECHECK_STORE", path_of(store_));
  set("MOECHECK_START_LINE", path_of(start_line_));
  for (const char* name : kInterfaceVariables) set_default(name, "lo");
  if (own_agents_) set_default("OMP_NUM_THREADS", std::max<int64_t>(usable_cores() / options.ranks, 1));
  if (!agents_->is_bound(rank)) options.device_index += static_cast<int>(rank);
  options.rank_link = links_[rank].get();
  return options;
}

std::vector<RankEnding> RankSet::on_all_ranks(const std::function<Completion(Backend&, int64_t)>& request) {
  return in_threads([&](int64_t rank) { return request(*backends_[rank], rank); });
}

std::vector<RankEnding> RankSet::in_threads(const std::function<Completion(int64_t)>& work) {
  std::vector<RankEnding> endings(links_.size());
  std::vector<std::exception_ptr> errors(links_.size());
  const int threads_each = std::max(thread_count() / static_cast<int>(links_.size()), 1);
  const auto drive = [&](int64_t rank) {
    set_thread_count(threads_each);
    AgentLink& rank_link = *links_[rank];
    rank_link.begin_request();
    try {
      endings[rank] = {work(rank), rank_link.is_stranded(), rank_link.is_stopped()};
    } catch (...) {
      errors[rank] = std::current_exception();
    }
    row_.lockstep.leave(errors[rank] || !endings[rank].completion.ok());
  };
  row_.lockstep.reset();
  {
    std::vector<std::jthread> threads;
    threads.reserve(links_.size());
    for (int64_t rank = 0; rank < std::ssize(links_); ++rank) threads.emplace_back(drive, rank);
  }
  for (const std::exception_ptr& error : errors) {
    if (!error) continue;
    kill();
    std::rethrow_exception(error);
  }
  return endings;
}

bool RankSet::is_connected() const { return std::ranges::all_of(links_, &AgentLink::is_connected); }

void RankSet::kill() {
  for (const std::unique_ptr<AgentLink>& rank_link : links_) rank_link->kill();
}

}  // namespace moecheck
