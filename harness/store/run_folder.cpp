#include "harness/store/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "cases/files/atomic_file.h"
#include "harness/store/hardware_file.h"
#include "harness/store/journal.h"
#include "harness/store/run_file.h"
#include "harness/version.h"
#include "reference/core/error.h"
#include "reports/dashboard/dashboard.h"
#include "reports/identified.h"
#include "reports/junit.h"
#include "reports/roofline.h"
#include "reports/text.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

// results.json leaves first, so that a move that is cut short leaves no run with parts missing.
constexpr std::array<std::string_view, 7> kRunFiles{
    "results.json", "results.journal", "junit.xml", "report.html", "roofline.svg", "failures", "identified"};

template <typename Action>
void writing_to(const fs::path& folder, Action action) {
  try {
    action();
  } catch (const fs::filesystem_error& error) {
    refuse("cannot write to {}: {}", folder.string(), error.code().message());
  }
}

fs::path failure_file(const fs::path& folder, int64_t order, std::string_view extension) {
  return folder / "failures" / fmt::format("{:04}{}", order + 1, extension);
}

// Changes nothing unless the command ends with a file of the name that `kept` has.
void redirect_replay(Result& result, const fs::path& kept, const fs::path& moved) {
  Failure* failure = result.outcome.failure();
  if (failure != nullptr && fs::path(failure->replay.file).filename() == kept.filename())
    failure->replay.file = moved;
}

// Where there are several devices, this draws the accelerator's roofline.
std::string roofline_picture(const StoredRun& run) {
  std::string picture;
  for (const Device& device : run.devices) {
    if (std::string plot = roofline_svg(run, device);
        !plot.empty() && (picture.empty() || device.accelerator))
      picture = std::move(plot);
  }
  return picture;
}

void write_run_files(const fs::path& folder, const StoredRun& run) {
  write_run(folder / "results.json", run);
  std::error_code ignored;
  fs::remove(journal_beside(folder / "results.json"), ignored);
  write_file_atomically(folder / "junit.xml", junit_xml(run));
  for (const auto& [name, text] : identified_profile_files(run)) {
    writing_to(folder, [&] { fs::create_directories(folder / "identified"); });
    write_file_atomically(folder / "identified" / name, text + "\n");
  }
  write_file_atomically(folder / "report.html", make_dashboard({run}, load_hardware()).html);
  if (const std::string picture = roofline_picture(run); !picture.empty())
    write_file_atomically(folder / "roofline.svg", picture);
}

// A moved run's replay commands would otherwise run the failure files of the run that takes its place.
void redirect_moved_run(const fs::path& folder) {
  if (!fs::exists(folder / "failures")) return;
  try {
    StoredRun run = read_run(folder);
    if (run.version != version()) return;  // it may have keys that this version would drop
    for (Result& result : run.results) {
      const fs::path file = failure_file(folder, result.order, ".safetensors");
      if (fs::exists(file)) redirect_replay(result, file, file);
    }
    write_run_files(folder, run);
  } catch (const InputError& error) {
    fmt::print("Its replay commands are left as they were: {}\n", plain_text(error.what()));
  }
}

}  // namespace

// The kernel drops the lock when the process ends, so none is ever stale. NFS locks only a file that is open
// for writing. On a file system without locks the run goes ahead.
RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  writing_to(path_, [&] { fs::create_directories(path_); });
  lock_ = Descriptor(open((path_ / ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_) {
    const std::string cause = std::generic_category().message(errno);
    refuse("cannot write to {}: {}", path_.string(), cause);
  }
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    refuse("another run is writing to {}: give each run, and each shard, its own --out", path_.string());
}

void RunFolder::set_earlier_run_aside() const {
  writing_to(path_, [&] {
    if (std::ranges::none_of(kRunFiles, [&](std::string_view name) { return fs::exists(path_ / name); }))
      return;
    fs::create_directories(path_ / "earlier");
    fs::path archive;
    for (int number = 1; archive.empty() || !fs::create_directory(archive); ++number)
      archive = path_ / "earlier" / std::to_string(number);
    for (const std::string_view name : kRunFiles) {
      if (fs::exists(path_ / name)) fs::rename(path_ / name, archive / name);
    }
    fmt::print("The earlier run is now in {}\n", plain_text(archive.string()));
    redirect_moved_run(archive);
  });
}

void RunFolder::write_results(const StoredRun& run) const { write_run(results_file(), run); }

void RunFolder::write_reports(const StoredRun& run) const { write_run_files(path_, run); }

fs::path RunFolder::new_failure_file(int64_t order, std::string_view extension) const {
  fs::path file = failure_file(path_, order, extension);
  writing_to(path_, [&] { fs::create_directories(file.parent_path()); });
  return file;
}

double RunFolder::failure_bytes() const {
  double bytes = 0;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_ / "failures", missing)) {
    if (entry.is_regular_file()) bytes += static_cast<double>(entry.file_size());
  }
  return bytes;
}

void RunFolder::copy_failure_files(const fs::path& folder, int64_t order, Result& result) const {
  for (const char* extension : {".safetensors", ".json", ".txt"}) {
    const fs::path kept = failure_file(folder, order, extension);
    if (std::error_code unusable; !fs::is_regular_file(kept, unusable)) continue;
    const fs::path copy = new_failure_file(result.order, extension);
    const Tensor bytes = map_file(kept);
    write_file_atomically(
        copy, std::string_view(reinterpret_cast<const char*>(bytes.bytes().data()), bytes.bytes().size()));
    redirect_replay(result, kept, copy);
  }
}

}  // namespace moecheck
