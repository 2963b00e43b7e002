#include "parallel/launcher.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/finally.h"
#include "core/text.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kWorker = "farspan-worker";
constexpr const char* kLoopbackLibrary = "farspan-loopback.so";
constexpr int64_t kLastWords = 2000;

// The user's environment counts for more than these. PRTE_ is Open MPI 5's spelling.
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
// For one host: no ssh, data through shared memory, and no spreading over a Slurm allocation.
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

// A wheel has it beside the Python module, and `cmake --install` among the programs.
fs::path find_worker() {
  if (const std::string named = variable("FARSPAN_WORKER"); !named.empty()) {
    require(access(named.c_str(), X_OK) == 0, "FARSPAN_WORKER must name a program, got '{}'", named);
    return fs::absolute(named);
  }
  std::vector<fs::path> folders;
  if (Dl_info own{}; dladdr(kWorker, &own) != 0) folders.push_back(fs::path(own.dli_fname).parent_path());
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

// It is in memory if possible, since the ranks exchange their data through files in it.
fs::path make_private_folder() {
  const fs::path parent = access("/dev/shm", W_OK) == 0 ? "/dev/shm" : fs::temp_directory_path();
  std::string path = parent / "farspan-XXXXXX";
  if (mkdtemp(path.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), "cannot make a folder in " + parent.string());
  return path;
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
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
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

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& string) { return string.data(); });
  return pointers;
}

}  // namespace

Launcher::Launcher(std::span<const std::string> command, int64_t ranks, const std::string& socket)
    : output_(fdopen(memfd_create("ranks", MFD_CLOEXEC), "a+"), std::fclose), owner_(getpid()) {
  if (!output_) throw std::system_error(errno, std::generic_category(), "cannot keep the ranks' output");
  std::vector<std::string> arguments(command.begin(), command.end());
  if (command.empty()) arguments.emplace_back("mpirun");
  const fs::path worker = find_worker();
  arguments.insert(arguments.end(), {"-n", std::to_string(ranks), worker, socket});
  if (command.empty()) folder_ = make_private_folder();
  const Finally unless_started([&] {
    if (process_ == 0) remove_folder();
  });
  std::vector<std::string> environment =
      environment_with(command.empty() ? local_settings(folder_) : std::vector<std::string>());
  if (command.empty()) keep_to_loopback(environment, worker);

  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&files);
  posix_spawnattr_init(&attributes);
  const Finally release([&] {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  });
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_adddup2(&files, fileno(output_.get()), stream);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  // In a group of their own, the ranks outlive a Ctrl-C that the caller handles.
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  const int fault = posix_spawnp(&process_, arguments[0].c_str(), &files, &attributes,
                                 pointers_to(arguments).data(), pointers_to(environment).data());
  require(fault == 0, "cannot run '{}' to start the ranks: {}{}", arguments[0],
          std::generic_category().message(fault),
          command.empty() ? "; install Open MPI (apt-get install openmpi-bin), or set launcher" : "");
}

bool Launcher::is_running() {
  if (process_ != 0 && waitpid(process_, nullptr, WNOHANG) != 0) process_ = 0;
  return process_ != 0;
}

bool Launcher::ends_within(std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (is_running() && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(2ms);
  return !is_running();
}

void Launcher::remove_folder() {
  std::error_code ignored;
  if (!folder_.empty() && getpid() == owner_) fs::remove_all(std::exchange(folder_, {}), ignored);
}

void Launcher::stop(std::chrono::milliseconds timeout) {
  const Finally clean_up([&] { remove_folder(); });
  for (const int signal : {SIGTERM, SIGKILL}) {
    if (ends_within(timeout)) return;
    kill(-process_, signal);
    timeout = 3s;
  }
  ends_within(timeout);
}

std::string Launcher::last_output() const {
  struct stat file {};
  fstat(fileno(output_.get()), &file);
  std::string tail(std::min<int64_t>(file.st_size, kLastWords), '\0');
  tail.resize(std::max<ssize_t>(
      pread(fileno(output_.get()), tail.data(), tail.size(), file.st_size - std::ssize(tail)), 0));
  // Open MPI rules off each message.
  std::string words;
  for (const std::string_view line : split_trimmed(tail, "\n")) {
    if (line.find_first_not_of('-') != std::string_view::npos) words.append("\n  ").append(line);
  }
  return words;
}

}  // namespace farspan
