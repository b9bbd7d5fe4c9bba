#include "harness/ranks/agent_link.h"

#include "harness/backend/call_failed.h"

namespace moecheck {

void AgentLink::start(const std::vector<std::string>& command, const std::vector<std::string>& environment,
                      const Descriptor& output, const Descriptor& socket) {
  AgentWords order{"start", row_.worker_id, std::to_string(command.size())};
  order.insert(order.end(), command.begin(), command.end());
  order.insert(order.end(), environment.begin(), environment.end());
  agent_.ask({"output"}, &output);
  const AgentWords obstacle = agent_.ask(order, &socket).value_or(AgentWords{"the launcher's task is gone"});
  if (!obstacle.empty()) fail_to_start(obstacle.front());
  connected_ = true;
}

std::optional<cause::ProcessEnding> AgentLink::ending() {
  using How = cause::ProcessEnding::How;
  if (const std::optional<AgentWords> answer = agent_.ask({"ending", row_.worker_id})) {
    if (answer->empty()) return std::nullopt;
    return {{static_cast<How>(std::stoi(answer->at(0))), std::stoi(answer->at(1))}};
  }
  // A launcher that loses one task kills the others.
  if (!std::exchange(agent_lost_, true)) stranded_ = row_.agent_lost.exchange(true);
  return {{How::WithLauncher}};
}

void AgentLink::probe() {
  stopped_ =
      agent_.ask({"probe", row_.worker_id, std::to_string(row_.stack_signal)}) == AgentWords{"stopped"};
}

double AgentLink::largest(double value) {
  if (const std::optional<double> result = row_.lockstep.largest(value)) return *result;
  strand();
}

void AgentLink::heed_others() {
  if (row_.lockstep.is_hopeless()) strand();
}

void AgentLink::kill() { agent_.ask({"kill", row_.worker_id}); }

void AgentLink::strand() {
  stranded_ = true;
  throw CallFailed(Skipped{"another rank failed"});
}

}  // namespace moecheck
