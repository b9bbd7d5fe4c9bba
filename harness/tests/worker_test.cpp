#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "harness/backend/available_memory.h"
#include "harness/backend/backend_text.h"
#include "harness/backend/protocol/messages.h"
#include "harness/backend/regions.h"
#include "harness/backend/shared_weights.h"
#include "harness/backend/worker_client.h"
#include "harness/median.h"
#include "testing/errors.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;

constexpr int64_t kExperts = 3;
constexpr int64_t kIntermediate = 8;

Tensor filled(DType dtype, const Shape& shape, uint16_t value) {
  return Tensor::from_values(dtype, shape, std::vector<uint16_t>(element_count(shape), value));
}

// Every weight is `value`.
class CountingExperts final : public ExpertStore {
 public:
  CountingExperts(int64_t hidden, int64_t intermediate, uint16_t value)
      : types_{{"w13", {DType::BF16, {2 * intermediate, hidden}}},
               {"w2", {DType::BF16, {hidden, intermediate}}}},
        value_(value) {}

  int64_t count() const override { return kExperts; }
  TensorTypes types() const override { return types_; }
  TensorMap expert(int64_t /*local_index*/) const override {
    ++made;
    TensorMap tensors;
    for (const auto& [name, type] : types_) tensors[name] = filled(type.dtype, type.shape, value_);
    return tensors;
  }

  mutable std::atomic<int> made = 0;

 private:
  TensorTypes types_;
  uint16_t value_;
};

struct Recipe {
  int64_t tokens = 4;
  int64_t hidden = 16;
  int64_t intermediate = kIntermediate;
  uint16_t weight = 0x0100;
  uint16_t first_x = 1;
  int64_t row_padding = 0;
};

Case make_case(const Recipe& recipe = {}) {
  Tensor x(DType::BF16, {recipe.tokens, recipe.hidden});
  uint16_t next = recipe.first_x;
  for (uint16_t& element : x.mutable_values<uint16_t>()) element = next++;
  return {.weights_id = fmt::format("{} {} {}", recipe.hidden, recipe.intermediate, recipe.weight),
          .problem = {.op = LayerSpec{find_scheme("bf16"), kExperts, 1, recipe.hidden, recipe.intermediate},
                      .inputs = {{"x", x},
                                 {"topk_ids", Tensor(DType::I32, {recipe.tokens, 1})},
                                 {"topk_weights", Tensor(DType::F32, {recipe.tokens, 1})}},
                      .experts = std::make_shared<CountingExperts>(recipe.hidden, recipe.intermediate,
                                                                   recipe.weight)},
          .row_padding = recipe.row_padding};
}

int experts_made(const Case& test) {
  return dynamic_cast<const CountingExperts&>(*test.problem.experts).made;
}

Status status_of(const Completion& ended) { return ended.ok() ? Status::Pass : ended.setback->status(); }

void expect_right(const RunResult& result, const Recipe& recipe = {}) {
  ASSERT_EQ(status_of(result), Status::Pass) << result.message();
  Tensor expected = make_case(recipe).problem.inputs.at("x");
  for (uint16_t& element : expected.mutable_values<uint16_t>()) element ^= recipe.weight;
  EXPECT_TRUE(result.outputs.at("out") == expected);
}

void expect_ended(const Completion& result, Status status, const std::string& text) {
  EXPECT_EQ(name_of(status_of(result)), name_of(status)) << result.message();
  EXPECT_THAT(result.message(), HasSubstr(text));
}

WorkerClient start(const std::string& plugin, BackendOptions options = {},
                   std::shared_ptr<WeightCache> cache = std::make_shared<WeightCache>()) {
  const std::filesystem::path library = testing::build_dir() / "tests" / "plugins" / (plugin + ".so");
  return {locate_backend(library.string()), std::move(cache), std::move(options)};
}

// Gone, or dead and waiting for init to notice.
bool ends_soon(pid_t process) {
  for (int attempt = 0; attempt < 2000; ++attempt) {
    std::string line;
    std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line);
    if (line.empty() || line.find(") Z") != std::string::npos) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return false;
}

void expect_no_survivors(const std::string& printed) {
  ASSERT_THAT(printed, HasSubstr("pids "));
  pid_t worker = 0;
  pid_t child = 0;
  std::istringstream(printed.substr(printed.find("pids ") + 5)) >> worker >> child;
  ASSERT_GT(child, 0);
  EXPECT_TRUE(ends_soon(worker));
  EXPECT_TRUE(ends_soon(child));
}

class HostAndDevice : public ::testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Worker, HostAndDevice, ::testing::Values("host", "device", "batching"),
                         [](const auto& tested) { return tested.param; });

TEST_P(HostAndDevice, RunsAndNamesTheChecksThatApplied) {
  WorkerClient backend = start(GetParam());
  const RunResult plain = backend.run(make_case(), "", {});
  expect_right(plain);
  EXPECT_THAT(plain.checks, ElementsAre("input-guards", "inputs-unchanged", "output-guards", "output-poison",
                                        "workspace-guards", "workspace-poison"));
  const RunResult full =
      backend.run(make_case({.row_padding = 8}), "", {.stages = {"act"}, .check_weights = true});
  expect_right(full);
  EXPECT_THAT(full.checks, IsSupersetOf({"weights-unchanged", "row-padding"}));
  EXPECT_EQ(full.outputs.at("act").shape(), (Shape{4, 1, kIntermediate}));
  expect_right(backend.run(make_case({.tokens = 0}), "", {}), {.tokens = 0});
}

TEST_P(HostAndDevice, NamesEachStrayWriteAndRecovers) {
  const std::vector<std::pair<std::string, std::string>> faults{
      {"overrun", "wrote past the end of output 'out' BF16[4,16]: first at byte offset +4 from its end"},
      {"underrun", "wrote before the start of output 'out' BF16[4,16]: first at byte offset -2"},
      {"skip_row",
       "never wrote 16 of the 64 elements of output 'out': the first is [3,0] and the last [3,15]"},
      {"change_input", "changed input 'x' BF16[4,16]: first at element [1,3]"},
      {"change_padding", "wrote to the padding after row 1 of input 'x'"},
      {"change_weight", "changed weight 'w2' BF16[3,16,8]: first at element [2,15,7]"},
      {"weight_overrun", "wrote past the end of weight 'w2'"},
      {"workspace_overrun", "wrote past the end of the workspace: first at byte offset +0"}};
  WorkerClient backend = start(GetParam());
  const Case test = make_case({.row_padding = 8});
  for (const auto& [tactic, message] : faults) {
    expect_ended(backend.run(test, tactic, {.check_weights = true}), Status::Fail, message);
    expect_right(backend.run(test, "good", {}));
  }
  expect_right(backend.run(test, "in_place", {}));
}

TEST_P(HostAndDevice, StrayReadsMeetPoison) {
  WorkerClient backend = start(GetParam());
  const auto out = [&](const std::string& tactic, uint8_t poison, int64_t element) {
    return backend.run(make_case({.row_padding = 8}), tactic, {.poison = poison})
        .outputs.at("out")
        .values<uint16_t>()[element];
  };
  EXPECT_EQ(out("stale_workspace", 0x22, 0), 0x1111);
  EXPECT_EQ(out("ignore_stride", 0x22, 16), 0xFFFF ^ 0x0100);
}

TEST(Worker, TriesTheServicesThatAPassRestsOn) {
  EXPECT_THAT(start("batching", {.environment = {"MISBEHAVE_TRANSFER=blind"}}).description().problem,
              HasSubstr("its transfer() overlooks a change"));
  EXPECT_THAT(start("batching", {.environment = {"MISBEHAVE_TRANSFER=mute"}}).description().problem,
              HasSubstr("came back changed"));
}

// With the longer latency, a brief hold-up has ended before the results are read.
TEST(Worker, WorkOnTheDefaultStreamComesTooLateHoweverSlowTheDevice) {
  for (const char* latency : {"MISBEHAVE_LATENCY=10", "MISBEHAVE_LATENCY=1000"}) {
    WorkerClient backend = start("batching", {.environment = {latency}});
    expect_right(backend.run(make_case(), "good", {.side_stream = true}));
    expect_right(backend.run(make_case(), "default_stream", {}));
    expect_ended(backend.run(make_case(), "default_stream", {.side_stream = true}), Status::Fail,
                 "never wrote 64");
  }
}

TEST(Worker, ReusesBuffersUnlessToldNotTo) {
  for (const bool reuses : {true, false}) {
    ::testing::internal::CaptureStderr();
    {
      WorkerClient backend = start("batching", {.echo_output = true, .reuses_buffers = reuses});
      for (const uint16_t first_x : {1, 500})
        expect_right(backend.run(make_case({.first_x = first_x}), "", {}), {.first_x = first_x});
    }
    std::istringstream printed(::testing::internal::GetCapturedStderr());
    std::string first;
    std::string second;
    std::getline(std::getline(printed, first), second);
    EXPECT_THAT(second, HasSubstr("run after"));
    EXPECT_EQ(first == second, reuses) << first << second;
  }
}

TEST(Worker, ALargeCallIsCheckedInEveryPiece) {
  // Its tensors, and its weights, are more than can be staged at once.
  const Recipe large{.tokens = 5000, .hidden = 2048, .intermediate = 1024};
  WorkerClient backend = start("batching");
  expect_ended(backend.run(make_case(large), "skip_row", {}), Status::Fail, "never wrote 2048 of");
  expect_right(backend.run(make_case(large), "good", {.check_weights = true}), large);
  expect_right(backend.run(make_case(), "good", {}));
}

TEST(Worker, AResultThatEqualsThePoisonIsNotCalledUnwritten) {
  const Recipe recipe{.first_x = 0xFFFF ^ 0x0100};
  expect_right(start("host").run(make_case(recipe), "", {}), recipe);
}

TEST(Worker, DescribesAndAcceptsWithoutMakingWeights) {
  WorkerClient backend = start("device");
  const BackendDescription& description = backend.description();
  EXPECT_EQ(description.availability, Availability::Ready);
  EXPECT_EQ(description.name, "misbehaving");
  EXPECT_THAT(description.version, ::testing::StartsWith("1?[2J"));
  EXPECT_EQ(description.tactics.front(), "good");
  EXPECT_EQ(description.device.name, "test device");
  EXPECT_TRUE(description.device.graphs && description.device.events && !description.device.host);

  const Case test = make_case();
  const Acceptance acceptance = backend.accept(test, "");
  EXPECT_THAT(acceptance.stages, ElementsAre("act"));
  EXPECT_EQ(acceptance.profile.text("combine"), "f32");
  EXPECT_TRUE(acceptance.claims.deterministic && !acceptance.claims.in_place);
  expect_ended(backend.run(test, "refuse", {}), Status::Unsupported, "not today");
  expect_ended(backend.run(make_case({.hidden = 12}), "", {}), Status::Unsupported,
               "hidden must be a multiple of 8");
  EXPECT_EQ(experts_made(test), 0);
  EXPECT_REFUSED(backend.accept(test, "god"), "unknown tactic");
}

TEST(Worker, SaysWhyABackendCannotStart) {
  WorkerClient absent = start("no_device");
  EXPECT_EQ(absent.description().availability, Availability::NoDevice);
  EXPECT_EQ(absent.description().name, "misbehaving");
  expect_ended(absent.run(make_case(), "", {}), Status::Skipped, "no such chip here");

  const auto problem = [](const WorkerClient& backend) {
    EXPECT_EQ(backend.description().availability, Availability::Broken);
    return backend.description().problem;
  };
  EXPECT_THAT(problem(start("wrong_abi")), HasSubstr("built for ABI version 99"));
  EXPECT_THAT(problem(start("no_symbol")), HasSubstr("does not export moecheck_get_backend"));
  EXPECT_THAT(problem(start("host", {.environment = {"MISBEHAVE_LAYOUT=odd"}})),
              HasSubstr("unknown weight layout"));
  EXPECT_THAT(problem({locate_backend((testing::source_dir() / "CMakeLists.txt").string()), nullptr}),
              HasSubstr("cannot be loaded"));
  EXPECT_THAT(problem({{"x", {"/no/such/python"}}, nullptr}), HasSubstr("cannot run /no/such/python"));
}

TEST(Worker, RefusesBackendsThatDoNotExist) {
  EXPECT_REFUSED(locate_backend("cuba"), "unknown backend");
  EXPECT_REFUSED(locate_backend("missing.so"), "there is no backend library");
  EXPECT_REFUSED(locate_backend("python:missing.py:f"), "there is no file missing.py");
  EXPECT_REFUSED(locate_backend("python:kernel.py"), "python:FILE_OR_MODULE:FUNCTION");
  EXPECT_REFUSED(locate_backend("kernel.py:f"), "python:FILE:FUNCTION");
}

TEST(Worker, EachAbuseOfTheProcessCostsOneCase) {
  const std::vector<std::pair<std::string, std::string>> faults{
      {"crash", "killed by SIGSEGV (Segmentation fault) in run\nits last output:\nabout to crash"},
      {"exit", "exited with code 0 in run"},
      {"out_of_memory", "SIGKILL (out of memory?) in run\nits last output:\noom_score_adj 1000"},
      {"signal_group", "killed by SIGTERM"},
      {"flood", "flooded its output"},
      {"garbage", "corrupted the worker's protocol"},
      {"bad_json", "corrupted the worker's protocol"},
      {"wrong_id", "was answered as 0"},
      {"close_socket", "exited"},
      {"error", "run() returned an error: launch failed"},
      {"bad_reply", "'deterministic' must be true or false"},
      {"device_fault", "device error in synchronize: an illegal memory access"}};
  WorkerClient backend = start("device");
  for (const auto& [tactic, message] : faults) {
    const RunResult result = backend.run(make_case(), tactic, {});
    expect_ended(result, Status::Crash, message);
    EXPECT_EQ(result.returned_error, tactic == "error");
    EXPECT_LT(result.message().size(), 4096U);
    expect_right(backend.run(make_case(), "good", {}));
  }
}

TEST(Worker, ARestartLeavesTheDescriptionInPlace) {
  WorkerClient backend = start("host");
  const std::string* tactics = backend.description().tactics.data();
  backend.run(make_case(), "crash", {});
  expect_right(backend.run(make_case(), "", {}));
  EXPECT_EQ(backend.description().tactics.data(), tactics);
}

TEST(Worker, HangsAndCrashesLeaveNoProcess) {
  WorkerClient backend = start("host", {.timeouts = {.first_call = 1.5}});
  const RunResult hung = backend.run(make_case(), "fork_and_hang", {});
  expect_ended(hung, Status::Timeout, "hung in run: no answer within 1.5 s");
  expect_no_survivors(hung.message());
  const RunResult crashed = backend.run(make_case(), "fork_and_crash", {});
  expect_ended(crashed, Status::Crash, "SIGSEGV");
  expect_no_survivors(crashed.message());
  expect_no_survivors(backend.run(make_case(), "fork_and_kill_group", {}).message());
}

TEST(Worker, ACrashLeavesNoSharedMemoryOfOpenMp) {
  const RunResult result = start("host").run(make_case(), "register_and_crash", {});
  expect_ended(result, Status::Crash, "SIGSEGV");
  const size_t at = result.message().find("/__KMP_REGISTERED_LIB_");
  if (at == std::string::npos) GTEST_SKIP() << "this machine has no named shared memory";
  std::string name;
  std::istringstream(result.message().substr(at)) >> name;
  EXPECT_NE(shm_unlink(name.c_str()), 0) << name;
}

TEST(Worker, AKilledSupervisorTakesItsWorkerAlong) {
  const RunResult result = start("host").run(make_case(), "kill_supervisor", {});
  expect_ended(result, Status::Crash, "ended with its supervisor");
  expect_no_survivors(result.message());
}

TEST(Worker, AKilledHarnessLeavesNoProcessOrSharedMemory) {
  // A process that has used OpenMP cannot use it after a fork, so the weights are made before.
  const auto cache = std::make_shared<WeightCache>();
  struct stat memory{};
  ASSERT_EQ(fstat(cache->get(make_case(), "canonical")->file.get(), &memory), 0);
  EXPECT_EQ(memory.st_nlink, 0U) << "memory that has a name outlives its processes";
  std::array<int, 2> printed{};
  ASSERT_EQ(pipe(printed.data()), 0);
  const pid_t harness = fork();
  if (harness == 0) {
    dup2(printed[1], STDERR_FILENO);
    start("host", {.echo_output = true}, cache).run(make_case(), "fork_and_hang", {});
    _exit(0);
  }
  close(printed[1]);
  std::string text(100, '\0');
  EXPECT_GT(read(printed[0], text.data(), text.size()), 0);
  close(printed[0]);
  kill(harness, SIGKILL);
  waitpid(harness, nullptr, 0);
  expect_no_survivors(text);
}

TEST(Worker, PreparesWeightsOnceAndReleasesEverythingOnExit) {
  ::testing::internal::CaptureStderr();
  {
    WorkerClient backend = start("device", {.echo_output = true});
    for (const uint16_t weight : {1, 2, 1, 2, 1}) {
      expect_right(backend.run(make_case({.weight = weight}), "", {.keep_weights = true}),
                   {.weight = weight});
    }
    EXPECT_TRUE(backend.time(make_case({.weight = 1}), "", {}).ok());
    EXPECT_TRUE(backend.capture(make_case({.weight = 2}), "", {}).ok());
  }
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "closed with 0 objects alive after 2 prepares\n");
}

TEST(Worker, WeightsAreMadeOnceForAllAndCannotBeCorrupted) {
  const auto cache = std::make_shared<WeightCache>();
  const Case test = make_case();
  EXPECT_TRUE(start("host", {}, cache).run(test, "change_weight", {}).ok());
  expect_right(start("device", {}, cache).run(test, "", {}));
  EXPECT_TRUE(cache->reuse(test).problem.experts->expert(2).at("w2") ==
              filled(DType::BF16, {16, kIntermediate}, 0x0100));
  EXPECT_EQ(experts_made(test), kExperts);
  const int file = cache->get(test, "canonical")->file.get();
  EXPECT_EQ(mmap(nullptr, 1, PROT_WRITE, MAP_SHARED, file, 0), MAP_FAILED);
  EXPECT_LT(write(file, "x", 1), 0);
}

TEST(Worker, WhatDoesNotFitIsSkipped) {
  WorkerClient backend = start("device");
  const Case huge = make_case({.tokens = 1, .hidden = 1 << 20, .intermediate = 1 << 20});
  expect_ended(backend.run(huge, "", {}), Status::Skipped, "the weights need 19791.2 GB of memory");
  EXPECT_EQ(experts_made(huge), 0);
  expect_ended(backend.run(make_case(), "huge_workspace", {}), Status::Skipped,
               "does not fit in the device's memory");
  expect_right(backend.run(make_case(), "", {}));
}

TEST(Regions, CannotAddUpToAnOverflow) {
  const TensorType largest{DType::F64, {int64_t{1} << 56}};
  EXPECT_REFUSED(RegionPlanner().place_all({{"a", largest}, {"b", largest}}), "impossibly large");
}

TEST(Worker, AvailableMemoryHonoursControlGroups) {
  const testing::TemporaryFolder root;
  const auto put = [&](const std::string& path, const std::string& text) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  put("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 10 kB\n");
  EXPECT_EQ(available_memory(root.path()), 10240);
  put("proc/self/cgroup", "0::/job/step\n");
  put("sys/fs/cgroup/job/step/memory.max", "max\n");
  put("sys/fs/cgroup/job/memory.max", "5000\n");
  put("sys/fs/cgroup/job/memory.current", "3000\n");
  put("sys/fs/cgroup/job/memory.stat", "anon 2500\ninactive_file 400\nactive_file 100\n");
  EXPECT_EQ(available_memory(root.path()), 2500);
  put("proc/self/cgroup", "4:memory:/\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
  EXPECT_EQ(available_memory(root.path()), 700);
}

TEST(Worker, ReplaysAGraphOnNewInputsAndReloadedWeights) {
  WorkerClient backend = start("device");
  ASSERT_TRUE(backend.capture(make_case(), "", {}).ok());
  expect_right(backend.run(make_case({.tokens = 50, .weight = 9}), "", {}), {.tokens = 50, .weight = 9});
  for (const Recipe& recipe : {Recipe{.first_x = 77}, Recipe{.weight = 5}, Recipe{}}) {
    const RunResult result = backend.replay(make_case(recipe));
    expect_right(result, recipe);
    EXPECT_THAT(result.checks, Contains("graph-canaries"));
  }
  EXPECT_REFUSED(backend.replay(make_case({.tokens = 5})), "shapes of the captured one");
  backend.run(make_case(), "crash", {});
  expect_ended(backend.replay(make_case()), Status::Skipped, "lost with its worker");
}

TEST(Worker, SaysWhatAGraphCannotDo) {
  expect_ended(start("host").capture(make_case(), "", {}), Status::Unsupported, "no graphs");
  WorkerClient backend = start("device", {.environment = {"MISBEHAVE_SHORT_TABLE=1"}});
  expect_ended(backend.capture(make_case(), "synchronizes", {}), Status::Unsupported, "cannot be captured");
  ASSERT_TRUE(backend.capture(make_case(), "", {}).ok());
  expect_ended(backend.replay(make_case({.weight = 5})), Status::Unsupported, "cannot reload");
  expect_right(backend.replay(make_case()));
}

TEST(Worker, TimesWithEventsAroundTheKernelAlone) {
  WorkerClient backend = start("device");
  const Timing timing =
      backend.time(make_case(), "", {.sampling = {.max_samples = 40, .budget_seconds = 100}});
  expect_right(timing);
  EXPECT_EQ(timing.samples_us, std::vector<double>(40, 7));
  EXPECT_TRUE(timing.device_events && timing.graph && timing.cold_cache && timing.throttled);
  EXPECT_EQ(timing.clock_mhz, 900);
  EXPECT_EQ(
      backend.time(make_case(), "", {.sampling = {.min_samples = 3, .budget_seconds = 0}}).samples_us.size(),
      3U);
  EXPECT_EQ(backend.ceilings().values.real("bandwidth"), 1e9);

  const Timing eager = backend.time(make_case(), "synchronizes", {});
  expect_right(eager);
  EXPECT_FALSE(eager.graph);
  EXPECT_THAT(eager.note, HasSubstr("cannot be captured"));
}

TEST(Worker, TimesTheStagesThatABackendMarks) {
  WorkerClient backend = start("device");
  const Timing timing = backend.time(make_case(), "marks", {});
  expect_right(timing);
  EXPECT_THAT(timing.samples_us, Each(21));
  EXPECT_EQ(timing.stages_us, (decltype(timing.stages_us){{"gemm", 14}, {"act+ quantized", 7}}));
  EXPECT_TRUE(backend.time(make_case(), "", {}).stages_us.empty());
}

TEST(Sampler, KeepsEverySampleInOrderAndPassesFailuresOn) {
  const TakeSample count_down = [](int remaining) { return remaining + 0.032; };
  EXPECT_EQ(take_samples(3, count_down), (std::vector{2.032, 1.032, 0.032}));
  int calls = 0;
  const TakeSample fail = [&](int /*remaining*/) -> double {
    throw std::range_error(std::to_string(++calls));
  };
  EXPECT_THROW(take_samples(3, fail), std::range_error);
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(take_samples(1, count_down), std::vector{0.032});
}

TEST(Median, IsTheMiddleValueOrTheMeanOfTheMiddleTwo) {
  EXPECT_EQ(median_of({7}), 7);
  EXPECT_EQ(median_of({9, 1, 4}), 4);
  EXPECT_EQ(median_of({2, 9, 5, 0, 8, 1}), 3.5);
}

TEST(Worker, TimesOnTheHostAndSaysSo) {
  WorkerClient backend = start("host");
  const Timing timing = backend.time(make_case(), "in_place", {});
  expect_right(timing);
  EXPECT_THAT(timing.samples_us, Each(::testing::Gt(0)));
  EXPECT_FALSE(timing.device_events || timing.graph || timing.cold_cache);
  EXPECT_THAT(timing.note, HasSubstr("host's clock"));
  expect_ended(backend.ceilings(), Status::Unsupported, "ceilings");
}

TEST(Worker, TheTimedOutputComesFromTheLastCall) {
  EXPECT_TRUE(start("host").time(make_case(), "first_call_only", {}).outputs.at("out") ==
              filled(DType::BF16, {4, 16}, 0xFFFF));
}

TEST(Protocol, ValuesKeepTheirTypesAndNonsenseIsRefused) {
  const Params values{{"flag", true},
                      {"whole", int64_t{-3}},
                      {"real", 2.0},
                      {"text", std::string("é")},
                      {"limit", -std::numeric_limits<double>::infinity()}};
  EXPECT_TRUE(decode_request(encode(Request{.params = values})).params == values);
  for (const std::string& text :
       {std::string(), std::string(R"({"id":1})"), std::string(200000, '[') + std::string(200000, ']'),
        std::string(R"({"id":9223372036854775808,"status":"ok","fields":{},"samples":[]})"),
        std::string(R"({"id":1e99,"status":"ok","fields":{},"samples":[]})"),
        std::string(R"({"id":1,"status":"ok","fields":{"a":null},"samples":[]})"),
        std::string(R"({"id":1,"status":"great","fields":{},"samples":[]})")}) {
    EXPECT_THROW(decode_reply(text), InputError);
  }
}

TEST(Protocol, TextFromABackendIsMadeSafe) {
  EXPECT_EQ(safe_text("a\x1b[0m\né\xc2\x9b\xed\xa0\x80\xe2\x82"), "a?[0m\né???????");
  EXPECT_EQ(safe_text("0123456789", 4), "01 [...] 89");
}

}  // namespace
}  // namespace moecheck
