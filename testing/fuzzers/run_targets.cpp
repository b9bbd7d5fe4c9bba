// What programs write: results.json, and the messages between the harness and a worker.
#include <sys/socket.h>
#include <unistd.h>

#include <limits>

#include "harness/backend/protocol/channel.h"
#include "harness/backend/protocol/messages.h"
#include "reports/console.h"
#include "reports/dashboard/dashboard.h"
#include "reports/exports/exports.h"
#include "reports/gate/gate.h"
#include "reports/gate/gate_text.h"
#include "reports/junit.h"
#include "reports/results_json.h"
#include "testing/fuzzers/target.h"

namespace moecheck {
namespace {

// A run that is accepted is also rendered and gated, which is where its numbers are used.
void fuzz_results(std::string_view input) {
  StoredRun run;
  try {
    run = parse_results(input);
  } catch (const InputError&) {
    return;
  }
  require(parse_results(results_json(run)).results.size() == run.results.size(), "a written run reads back");
  require(
      !make_dashboard({run, run}, {}).html.empty() && !junit_xml(run).empty() && !summary_text(run).empty(),
      "it renders");
  require(!benchmark_json(run).empty() && !results_csv(run).empty() && !open_metrics(run).empty(),
          "it exports");
  require(gate_markdown(compare_runs(run, run, {})).size() <= kLongestMarkdown, "a gate's summary fits");
  for (const Result& result : run.results) {
    result_text(result);
    require(parse_result(result_json(result)).status() == result.status(), "a journal's line reads back");
  }
}

Seeds results_seeds() {
  Seeds seeds = stored_samples("results");
  // One for each result too: what is short mutates quickly.
  for (const std::string& whole : Seeds(seeds)) {
    const StoredRun run = parse_results(whole);
    for (const Result& result : run.results) {
      StoredRun part = run;
      part.results = {result};
      seeds.push_back(results_json(part));
    }
  }
  return seeds;
}

void decode_message(std::string_view text) {
  if (const std::optional<Reply> reply = unless_refused([&] { return decode_reply(text); })) {
    require(decode_reply(encode(*reply)).id == reply->id, "a written reply reads back");
  }
  if (const std::optional<Request> request = unless_refused([&] { return decode_request(text); })) {
    require(decode_request(encode(*request)).inputs == request->inputs, "a written request reads back");
  }
}

void read_stream(std::string_view bytes) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) != 0) throw_errno("socketpair");
  const Descriptor ours(ends[0]);
  if (write(Descriptor(ends[1]).get(), bytes.data(), bytes.size()) < 0) throw_errno("write");
  MessageReader reader;
  while (reader.read_some(ours)) {
    const auto take = [&] { return reader.take_message(); };
    while (const auto message = unless_refused(take).value_or(std::nullopt)) decode_message(*message);
  }
}

// One message, or a stream of them with their lengths.
void fuzz_message(std::string_view input) { (input.starts_with('{') ? decode_message : read_stream)(input); }

Seeds message_seeds() {
  const Params fields{{"name", "kernel"},
                      {"host", true},
                      {"set", int64_t{3}},
                      {"eps", 0.5},
                      {"limit", std::numeric_limits<double>::infinity()}};
  const Region region{"x", {DType::BF16, {2, 4}}, {4, 1}, 4096, 16, 4096};
  Seeds seeds{encode(Reply{.id = 1, .fields = fields, .samples = {1.5, 2}}),
              encode(Reply{.id = 2, .status = ReplyStatus::Error, .fields = {{"message", "\xC3\xA9\n"}}}),
              encode(Request{.command = "run", .options = fields, .inputs = {region}}, 3)};
  std::string stream;
  for (const std::string& message : seeds) {
    stream += {static_cast<char>(message.size()), static_cast<char>(message.size() >> 8), '\0', '\0'};
    stream += message;
  }
  seeds.push_back(stream);
  return seeds;
}

}  // namespace

std::vector<FuzzTarget> run_targets() {
  return {{"results", fuzz_results, results_seeds}, {"message", fuzz_message, message_seeds}};
}

}  // namespace moecheck
