// The options that gate, report and compare share.
#pragma once

#include <string>
#include <vector>

#include "reports/gate/gate.h"

namespace moecheck {

struct RuleOptions {
  std::string threshold;  // in percent, as typed; empty for the default
  std::string noise;
  std::string known;
};

GateRules gate_rules(const RuleOptions& options);

// Makes its folder. Refuses a file that is one of `inputs`, or their results.json.
void prepare_markdown_file(const std::string& markdown, const std::vector<std::string>& inputs);

// The address of --commit-url, ready for a commit's name to be appended. Only a web address is taken.
std::string commit_url_prefix(const std::string& typed);

}  // namespace moecheck
