#include "platform/process.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "core/finally.h"

namespace farspan {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& string) { return string.data(); });
  return pointers;
}

}  // namespace

ChildProcess::ChildProcess() : output_(fdopen(memfd_create("output", MFD_CLOEXEC), "a+"), std::fclose) {
  if (!output_)
    throw std::system_error(errno, std::generic_category(), "cannot keep a child process's output");
}

std::error_code ChildProcess::start(std::vector<std::string> arguments,
                                    std::vector<std::string> environment) {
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
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  return {posix_spawnp(&id_, arguments[0].c_str(), &files, &attributes, pointers_to(arguments).data(),
                       pointers_to(environment).data()),
          std::generic_category()};
}

bool ChildProcess::is_running() {
  if (id_ != 0 && waitpid(id_, nullptr, WNOHANG) != 0) id_ = 0;
  return id_ != 0;
}

bool ChildProcess::ends_within(std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (is_running() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  return !is_running();
}

void ChildProcess::stop(std::chrono::milliseconds timeout) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    if (ends_within(timeout)) return;
    kill(-id_, signal);
    timeout = std::chrono::seconds(3);
  }
  ends_within(timeout);
}

std::string ChildProcess::last_output(int64_t bytes) const {
  struct stat file {};
  fstat(fileno(output_.get()), &file);
  std::string last(std::min<int64_t>(file.st_size, bytes), '\0');
  last.resize(std::max<ssize_t>(
      pread(fileno(output_.get()), last.data(), last.size(), file.st_size - std::ssize(last)), 0));
  return last;
}

std::vector<std::string> current_environment() {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return entries;
}

std::filesystem::path library_folder() {
  static const char anchor = 0;
  Dl_info own{};
  return dladdr(&anchor, &own) != 0 ? std::filesystem::path(own.dli_fname).parent_path() : "";
}

std::filesystem::path make_memory_folder() {
  const std::filesystem::path parent =
      access("/dev/shm", W_OK) == 0 ? "/dev/shm" : std::filesystem::temp_directory_path();
  std::string path = parent / "farspan-XXXXXX";
  if (mkdtemp(path.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), "cannot make a folder in " + parent.string());
  return path;
}

}  // namespace farspan
