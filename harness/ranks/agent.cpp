#include "harness/ranks/agent.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <map>
#include <thread>

#include "harness/backend/call_failed.h"
#include "harness/backend/process_group.h"
#include "harness/ranks/agent_channel.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

// A task sees just one device under `srun --gpus-per-task=1`, for example.
bool sees_one_device() {
  return std::ranges::any_of(
      std::array{"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"},
      [](const char* name) {
        const char* devices = std::getenv(name);
        return devices != nullptr && split_list(devices).size() == 1;
      });
}

bool is_suspended(pid_t process) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("State:")) return line.find("stop") != std::string::npos;
  }
  return false;
}

AgentWords ending_words(cause::ProcessEnding ending) {
  return {std::to_string(static_cast<int>(ending.how)), std::to_string(ending.number)};
}

class Agent {
 public:
  AgentWords obey(const AgentWords& order, Descriptor file) {
    const std::string& verb = order.at(0);
    if (verb == "output") {
      output_ = std::move(file);
    } else if (verb == "start") {
      return start(order, file);
    } else if (verb == "kill") {
      workers_.erase(order.at(1));
    } else if (verb == "exit") {
      code_ = static_cast<ExitCode>(std::stoi(order.at(1)));
    } else if (!workers_.contains(order.at(1))) {
      return ending_words({cause::ProcessEnding::How::ByHarness});
    } else if (const std::optional<cause::ProcessEnding> ending = workers_.at(order[1]).ending()) {
      return ending_words(*ending);
    } else if (verb == "probe") {
      return probe(workers_.at(order[1]).worker(), std::stoi(order.at(2)));
    }
    return {};
  }

  ExitCode code() const { return code_; }

 private:
  AgentWords start(const AgentWords& order, const Descriptor& socket) {
    const Descriptor output = std::move(output_);
    const auto command = order.begin() + 3;
    const auto environment = command + std::stoi(order.at(2));
    try {
      workers_.try_emplace(order[1], AgentWords(command, environment), AgentWords(environment, order.end()),
                           output, socket);
    } catch (const CallFailed& failure) {
      return {failure.what()};
    }
    return {};
  }

  static AgentWords probe(pid_t worker, int signal) {
    if (is_suspended(worker)) return {"stopped"};
    if (worker > 0 && signal != 0 && kill(worker, signal) == 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
    return {};
  }

  std::map<std::string, ProcessGroup> workers_;
  Descriptor output_;
  ExitCode code_ = ExitCode::NothingChecked;  // if the harness vanishes
};

}  // namespace

ExitCode serve_rank(const std::string& address, int64_t rank, double patience_seconds) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(patience_seconds);
  Descriptor socket;
  while (!(socket = connect_to_harness(address))) {
    if (Clock::now() > deadline) refuse("rank {} did not find rank 0 within {:g} s", rank, patience_seconds);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  AgentChannel channel(std::move(socket));
  channel.send({std::to_string(rank), sees_one_device() ? "1" : "0"});
  Agent agent;
  while (const std::optional<AgentWords> order = channel.receive(-1))
    channel.send(agent.obey(*order, channel.take_file()));
  return agent.code();
}

ExitCode run_agent(const std::vector<std::string>& arguments) {
  const char* mpi_rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (arguments.size() == 2) return serve_rank(arguments[0], std::stoi(arguments[1]), 0);
  if (arguments.size() != 1 || mpi_rank == nullptr) refuse("{} is for moecheck's own use", kAgentArgument);
  return serve_rank(arguments[0], std::stoi(mpi_rank), 0);
}

}  // namespace moecheck
