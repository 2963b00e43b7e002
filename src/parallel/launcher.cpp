#include "parallel/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/text.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWorker = "farspan-worker";
constexpr const char* kLoopbackLibrary = "farspan-loopback.so";
constexpr int64_t kReportedOutputBytes = 2000;

// The user's environment overrides these settings. PRTE_ is Open MPI 5's spelling.
constexpr auto kSettings = std::to_array<std::string_view>({
    "OMPI_ALLOW_RUN_AS_ROOT=1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
    "OMPI_MCA_rmaps_base_oversubscribe=1",
    "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
    // Open MPI would give a rank one core. The ranks bind themselves.
    "OMPI_MCA_hwloc_base_binding_policy=none",
    "PRTE_MCA_hwloc_default_binding_policy=none",
    "OMPI_MCA_mpi_yield_when_idle=1",
    // A container seldom lets one process read another's memory.
    "OMPI_MCA_btl_vader_single_copy_mechanism=none",
    "OMPI_MCA_odls_base_sigkill_timeout=0",
    "SLURM_KILL_BAD_EXIT=1",
});
// On one host, the ranks need no ssh, pass data through shared memory, and ignore a Slurm allocation.
constexpr auto kLocalSettings = std::to_array<std::string_view>({
    "OMPI_MCA_plm_rsh_agent=false",
    "OMPI_MCA_ras=^slurm",
    "OMPI_MCA_pml=ob1",
    "OMPI_MCA_btl=self,vader",
    "PMIX_MCA_gds=hash",  // Its other stores take megabytes of shared memory.
    "NCCL_SOCKET_IFNAME=lo",
});

std::string variable(std::string_view name) {
  const char* value =
      std::getenv(std::string(name).c_str());  // NOLINT(concurrency-mt-unsafe): nothing here sets one
  return value != nullptr ? value : "";
}

// A wheel puts the worker beside the Python module, and `cmake --install` puts it among the programs.
fs::path find_worker() {
  if (const std::string named = variable("FARSPAN_WORKER"); !named.empty()) {
    require(access(named.c_str(), X_OK) == 0, "FARSPAN_WORKER must name a program, got '{}'", named);
    return fs::absolute(named);
  }
  std::vector<fs::path> folders{library_folder()};
  const std::string path = variable("PATH");
  for (const std::string_view folder : split_trimmed(path, ":")) folders.emplace_back(folder);
  for (const fs::path& folder : folders) {
    if (!folder.empty() && access((folder / kWorker).c_str(), X_OK) == 0)
      return fs::absolute(folder / kWorker);
  }
  refuse(
      "tensor_parallel_size needs the program {}, which is built only where MPI is found; install Open MPI "
      "(apt-get install libopenmpi-dev openmpi-bin), and then Farspan again",
      kWorker);
}

// An mpirun that is killed leaves its files, so they go in a folder that we can remove.
std::vector<std::string> local_settings(const fs::path& folder) {
  std::vector<std::string> settings(kLocalSettings.begin(), kLocalSettings.end());
  for (const char* name : {"OMPI_MCA_btl_vader_backing_directory", "PRTE_MCA_prte_tmpdir_base"})
    settings.push_back(text("{}={}", name, folder.string()));
  // Unlike a base, mpirun removes this folder itself, which matters if the caller is killed.
  if (variable("OMPI_MCA_orte_tmpdir_base").empty())
    settings.push_back("OMPI_MCA_orte_top_session_dir=" + folder.string());
  return settings;
}

std::vector<std::string> environment_with(std::vector<std::string> settings) {
  std::vector<std::string> entries = current_environment();
  settings.insert(settings.end(), kSettings.begin(), kSettings.end());
  for (const std::string& setting : settings) {
    if (variable(setting.substr(0, setting.find('='))).empty()) entries.push_back(setting);
  }
  return entries;
}

void append_to_list(std::vector<std::string>& environment, const std::string& name, const std::string& item) {
  std::erase_if(environment, [&](const std::string& entry) { return entry.starts_with(name + "="); });
  const std::string items = variable(name);
  environment.push_back(text("{}={}{}{}", name, items, items.empty() ? "" : ":", item));
}

// The library is found through LD_LIBRARY_PATH, since a path in LD_PRELOAD cannot hold a space.
void keep_to_loopback(std::vector<std::string>& environment, const fs::path& worker) {
  const fs::path folder = fs::canonical(worker).parent_path();
  require(fs::exists(folder / kLoopbackLibrary),
          "{}, which keeps mpirun off the network, must be beside {}; install Farspan again",
          kLoopbackLibrary, worker.string());
  append_to_list(environment, "LD_LIBRARY_PATH", folder);
  append_to_list(environment, "LD_PRELOAD", kLoopbackLibrary);
}

}  // namespace

Launcher::Folder::~Folder() { remove(); }

void Launcher::Folder::remove() {
  std::error_code ignored;
  if (!path.empty() && owner.is_current()) fs::remove_all(std::exchange(path, {}), ignored);
}

Launcher::Launcher(std::span<const std::string> command, int64_t ranks, const std::string& socket) {
  std::vector<std::string> arguments(command.begin(), command.end());
  if (command.empty()) arguments.emplace_back("mpirun");
  const fs::path worker = find_worker();
  arguments.insert(arguments.end(), {"-n", std::to_string(ranks), worker, socket});
  // The ranks exchange their data through files in this folder.
  if (command.empty()) folder_.path = make_memory_folder();
  std::vector<std::string> environment =
      environment_with(command.empty() ? local_settings(folder_.path) : std::vector<std::string>());
  if (command.empty()) keep_to_loopback(environment, worker);

  const std::error_code fault = process_.start(arguments, std::move(environment));
  require(!fault, "cannot run '{}' to start the ranks: {}{}", arguments[0], fault.message(),
          command.empty() ? "; install Open MPI (apt-get install openmpi-bin), or set launcher" : "");
}

void Launcher::stop(std::chrono::milliseconds timeout) {
  process_.stop(timeout);
  folder_.remove();
}

std::string Launcher::last_output() const {
  const std::string output = process_.last_output(kReportedOutputBytes);
  // Open MPI puts lines of dashes around each message.
  std::string lines;
  for (const std::string_view line : split_trimmed(output, "\n")) {
    if (line.find_first_not_of('-') != std::string_view::npos) lines.append("\n  ").append(line);
  }
  return lines;
}

}  // namespace farspan
