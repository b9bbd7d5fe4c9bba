#include "harness/cli/examples.h"

#include <array>
#include <string_view>

namespace moecheck {
namespace {

struct Example {
  std::string_view command;
  std::string_view words;
};

constexpr auto kExamples = std::to_array<Example>({
    {"moecheck", "check --backend python:my_kernel.py:moe"},
    {"moecheck", "check --backend vllm-layer --model config.json"},
    {"moecheck", "bench --backend cuda --model qwen3-30b-a3b"},
    {"moecheck", "check --help"},
    {"check", "check --backend python:my_kernel.py:moe --scheme fp8_block -x"},
    {"check", "check --backend ./my_plugin.so 'bf16 tokens=9' --out run"},
    {"check", "check --suite nightly --scheme int8 --list"},
    {"certify", "certify --backend vllm-layer --table 'E=128,N=768,*' --out run"},
    {"fuzz", "fuzz --backend cuda --seconds 300 --out run"},
    {"identify", "identify --backend python:my_kernel.py:moe --scheme fp8_block --out profiles"},
    {"verify", "verify vectors/"},
    {"bench", "bench --backend cuda --model qwen3-30b-a3b --scheme fp8_block --tokens 16,1024"},
    {"merge", "merge shard-0 shard-1 --out run"},
    {"gate", "gate baseline run --known known.json"},
    {"gate", "gate baseline run --accept"},
    {"compare", "compare runs/monday runs/tuesday"},
    {"compare", "compare 1a2b3c4 5d6e7f8 --in history --markdown change.md"},
    {"compare", "compare cuda/auto cuda/few_tokens --in run"},
    {"compare", "compare cuda best --in runs/ --case fp8_block --out page"},
    {"excuse", "excuse run --group 1 --reason 'a fix is in review' --known known.json"},
    {"report", "report runs/ --out dashboard"},
    {"report", "report runs/ --matrix"},
    {"nightly", "nightly --backend cuda --accept ~/history"},
    {"nightly", "nightly --backend cuda --gate '--known known.json' ~/history"},
    {"selftest", "selftest --suite smoke"},
    {"list", "list backends"},
    {"list", "list suites smoke > my-suite.json"},
    {"completion", "completion bash > ~/.local/share/bash-completion/completions/moecheck"},
});

}  // namespace

std::string examples_of(const std::string& command) {
  std::string text;
  for (const Example& example : kExamples) {
    if (example.command == command)
      text.append(text.empty() ? "Examples:" : "").append("\n  moecheck ").append(example.words);
  }
  return text;
}

}  // namespace moecheck
