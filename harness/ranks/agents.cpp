#include "harness/ranks/agents.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <random>
#include <set>
#include <sstream>
#include <thread>

#include "harness/backend/backend_text.h"
#include "harness/backend/call_failed.h"
#include "harness/backend/locate.h"
#include "harness/ranks/agent.h"
#include "harness/ranks/mpirun.h"
#include "reports/failure_text.h"
#include "reports/place_text.h"

namespace moecheck {
namespace {

constexpr std::chrono::seconds kTimeToLeave{10};
constexpr int kGreetingSeconds = 30;

std::string new_address() {
  std::random_device random;
  return fmt::format("{}/{:08x}{:08x}", getpid(), random(), random());
}

std::vector<std::string> agent_command(const std::vector<std::string>& arguments) {
  // It stays this very program even if its file is replaced meanwhile.
  std::vector<std::string> command{fmt::format("/proc/{}/exe", getpid()), std::string(kAgentArgument)};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

}  // namespace

Descriptor create_scratch_file() {
  Descriptor file(memfd_create("moecheck-ranks", MFD_CLOEXEC));
  if (!file) throw_errno("cannot create a file in memory");
  return file;
}

std::string path_of(const Descriptor& file) { return fmt::format("/proc/{}/fd/{}", getpid(), file.get()); }

Agents::Agents(const std::string& address, int64_t ranks)
    : address_(address),
      listener_(listen_for_agents(address)),
      output_(create_scratch_file()),
      channels_(ranks),
      bound_(ranks) {}

std::unique_ptr<Agents> Agents::under_mpirun(const std::filesystem::path& mpirun, int64_t ranks,
                                             double seconds) {
  auto agents = std::make_unique<Agents>(new_address(), ranks);
  const std::filesystem::path folder = agents->folder_.emplace().path();
  // The library is named by descriptor, since LD_PRELOAD cannot hold a path with a space.
  const std::filesystem::path library = runtime_dir() / "mpi" / "loopback.so";
  const Descriptor loopback(open(library.c_str(), O_RDONLY | O_CLOEXEC));
  if (!loopback) fail_to_start(library.string() + " is missing: build or install moecheck again");
  agents->spawn(mpirun_command(mpirun, ranks, folder, path_of(loopback), agent_command({agents->address_})));
  agents->gather(seconds);
  agents->bound_.assign(ranks, false);  // they all see what this process sees
  return agents;
}

std::unique_ptr<Agents> Agents::as_children(int64_t ranks, double seconds) {
  auto agents = std::make_unique<Agents>(new_address(), ranks);
  for (int64_t rank = 0; rank < ranks; ++rank)
    agents->spawn(agent_command({agents->address_, std::to_string(rank)}));
  agents->gather(seconds);
  agents->bound_.assign(ranks, false);
  return agents;
}

std::unique_ptr<Agents> Agents::among_tasks(const std::string& address, int64_t ranks, double seconds) {
  auto agents = std::make_unique<Agents>(address, ranks);
  agents->spawn(agent_command({address, "0"}));
  agents->gather(seconds);
  return agents;
}

// They get time to leave by themselves, so that each is reaped by its own parent.
Agents::~Agents() {
  if (!dismissed_) dismiss(ExitCode::Passed);
  listener_ = Descriptor();
  channels_.clear();
  const auto deadline = std::chrono::steady_clock::now() + kTimeToLeave;
  for (const ProcessGroup& process : spawned_) {
    while (!process.ending() && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void Agents::dismiss(ExitCode code) {
  dismissed_ = true;
  for (AgentChannel& channel : channels_) channel.ask({"exit", std::to_string(static_cast<int>(code))});
}

void Agents::spawn(const std::vector<std::string>& command) {
  spawned_.emplace_back(command, std::vector<std::string>(), output_, output_);
}

void Agents::gather(double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  std::set<int64_t> missing;
  for (int64_t rank = 0; rank < std::ssize(channels_); ++rank) missing.insert(rank);
  while (!missing.empty()) {
    AgentChannel channel(accept_agent(listener_, 50));
    const AgentWords greeting = channel.receive(kGreetingSeconds).value_or(AgentWords());
    if (greeting.size() == 2 && missing.erase(std::stoi(greeting[0])) > 0) {
      bound_[std::stoi(greeting[0])] = greeting[1] == "1";
      channels_[std::stoi(greeting[0])] = std::move(channel);
      continue;
    }
    for (const ProcessGroup& process : spawned_) {
      if (const std::optional<cause::ProcessEnding> ending = process.ending())
        give_up(fmt::format("{} did not start: the launcher {}", set_text("rank", index_set(missing)),
                            ending_text(*ending)));
    }
    if (std::chrono::steady_clock::now() > deadline)
      give_up(fmt::format("{} did not start within {:g} s", set_text("rank", index_set(missing)), seconds));
  }
  listener_ = Descriptor();
}

void Agents::give_up(const std::string& reason) const {
  std::ostringstream printed;
  printed << std::ifstream(path_of(output_)).rdbuf();
  const std::string text = safe_text(printed.str(), 2000);
  fail_to_start(text.empty() ? reason : reason + "\nits output:\n" + text);
}

}  // namespace moecheck
