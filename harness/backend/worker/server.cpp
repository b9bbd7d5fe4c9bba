#include "harness/backend/worker/server.h"

#include <fcntl.h>

#include <chrono>
#include <map>

#include "harness/backend/protocol/channel.h"
#include "harness/backend/worker/canaries.h"
#include "harness/backend/worker/hold_up.h"
#include "harness/backend/worker/loaded_libraries.h"
#include "harness/backend/worker/refusal.h"
#include "harness/backend/worker/timing.h"

namespace moecheck {
namespace {

constexpr int kFillsToDisturb = 8;

class Server {
 public:
  explicit Server(std::string path) : path_(std::move(path)) {}

  Reply answer(const Request& request, const Descriptor& file) {
    try {
      return dispatch(request, file);
    } catch (const Refusal& refusal) {
      return {.status = refusal.status(), .fields = {{"message", std::string(refusal.what())}}};
    } catch (const std::exception& error) {
      return {.status = is_lack_of_memory(error) ? ReplyStatus::NoMemory : ReplyStatus::Error,
              .fields = {{"message", std::string(error.what())}}};
    }
  }

 private:
  Reply dispatch(const Request& request, const Descriptor& file) {
    const std::string& command = request.command;
    if (command == "sample") return timed_.value().sample(request.options);
    if (command == "sample_stages") return timed_.value().sample_stages();
    if (command == "end_timing") return {.fields = timed_.value().finish()};
    if (command == "sample_drift") return timed_.value().drift();
    timed_.reset();
    // The backend may free more, and then new ones are needed.
    if (command != "replay") canaries_.reset();
    if (command == "describe") return {.fields = plugin_.emplace(path_).describe()};
    Plugin& plugin = plugin_.value();
    if (command == "open")
      return {.fields = plugin.open(request.options.integer("device_index"),
                                    request.options.flag("reuse_buffers"))};
    if (command == "accept") return {.fields = plugin.accept(request)};
    if (command == "loaded") return {.fields = {{"paths", libraries_.added_since_start()}}};
    if (command == "ceilings") return {.fields = plugin.device().measure_ceilings()};

    const int64_t set = request.options.integer("set", 0);
    if (command == "prepare") {
      sets_[set] = std::make_shared<WeightSet>(plugin, request, file);
    } else if (command == "reload") {
      sets_.at(set)->reload(request, file);
    } else if (command == "release") {
      sets_.erase(set);
    } else if (command == "release_graph") {
      captured_.reset();
    } else if (command == "begin_timing") {
      return {.fields = timed_.emplace(plugin, sets_.at(set), request, file).setup()};
    } else {
      Reply reply = call(plugin, sets_.at(set), request, mapped_frame(file));
      if (!request.options.flag("keep_file")) frame_.reset();
      return reply;
    }
    return {};
  }

  // The harness sends the same file for one call after another.
  const Mapping& mapped_frame(const Descriptor& file) {
    if (!frame_ || !frame_->is_of(file)) frame_.emplace(file, Mapping::Access::Shared);
    return *frame_;
  }

  Reply call(const Plugin& plugin, const std::shared_ptr<WeightSet>& weights, const Request& request,
             const Mapping& frame) {
    if (request.command == "replay") return replay(plugin.device(), request, frame);
    auto call = std::make_unique<Call>(plugin, weights, request, frame);
    if (request.command == "capture") {
      call->capture();
      captured_ = std::move(call);
      return {};
    }
    if (request.command == "repeat") return repeat(plugin.device(), *call, request.options, frame);
    std::optional<HoldUp> hold_up;
    if (request.options.flag("side_stream") && plugin.device().has_streams())
      hold_up.emplace(plugin.device(), request.options.flag("brief_hold_up")
                                           ? std::optional(request.workspace.offset)
                                           : std::nullopt);
    call->launch();
    Reply reply{.fields = call->finish(frame, request.options.flag("check_weights"))};
    if (hold_up && !hold_up->end()) reply.fields.set("held_too_briefly", true);
    return reply;
  }

  static Reply repeat(const PluginDevice& device, const Call& call, const Params& options,
                      const Mapping& frame) {
    DriftWatch watch(device, call.out(), frame, 0);
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < options.integer("calls"); ++i) {
      if (options.flag("in_place")) call.load_inputs(frame);
      call.poison(options.integer("poison"));
      const bool disturbs = i % 2 == 1 && device.has_streams();
      if (disturbs) device.occupy(PluginDevice::OtherStream::Second, kFillsToDisturb);
      call.launch();
      device.synchronize();
      if (disturbs) device.wait_for(PluginDevice::OtherStream::Second);
      watch.note();
    }
    Reply reply = watch.report(frame);
    reply.fields.set("seconds",
                     std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    return reply;
  }

  Reply replay(const PluginDevice& device, const Request& request, const Mapping& frame) {
    if (!canaries_) canaries_.emplace(device);
    captured_->load(frame, request.options.integer("poison"));
    captured_->launch();
    Reply reply{.fields = captured_->finish(frame, request.options.flag("check_weights"))};
    reply.fields.set("canaries_intact", canaries_->intact());
    return reply;
  }

  // In the order of their dependence, so that they are released in reverse.
  std::string path_;
  LoadedLibraries libraries_;
  std::optional<Plugin> plugin_;
  std::map<int64_t, std::shared_ptr<WeightSet>> sets_;
  std::unique_ptr<Call> captured_;
  std::optional<Canaries> canaries_;
  std::optional<TimedCall> timed_;
  std::optional<Mapping> frame_;
};

}  // namespace

void serve_plugin(const std::string& path) {
  const Descriptor socket(kWorkerSocket);
  if (fcntl(socket.get(), F_SETFD, FD_CLOEXEC) != 0) throw_errno("this program is started by moecheck");
  Server server(path);
  MessageReader reader;
  while (reader.read_some(socket)) {
    const std::optional<std::string> message = reader.take_message();
    if (!message) continue;
    const Request request = decode_request(*message);
    Reply reply = server.answer(request, reader.take_file());
    reply.id = request.id;
    if (!send_message(socket, encode(reply))) return;
    spin_until_readable(socket);
  }
}

}  // namespace moecheck
