#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/mailbox.h"
#include "engine/runner.h"
#include "farspan/engine.h"
#include "platform/process.h"

namespace farspan {

// Returning false cancels the request.
using OnUpdate = std::function<bool(Update&)>;

// What an Engine does, in this process or on ranks. Methods mean what Engine's do, and are as thread-safe.
class Service {
 public:
  virtual ~Service() = default;

  // Whether this process is a fork of the one that opened the service. A fork has none of the threads, and
  // shares its parent's locks on the disk.
  bool is_inherited() const { return !owner_.is_current(); }

  std::vector<Update> step(const Interrupt& interrupt) {
    return collect(kEngineMailbox, Until::one_step, interrupt);
  }
  // Returns nothing if interrupted. The updates then stay in the mailbox, even if the step ended before the
  // ranks heard of the interrupt, because only `take` removes them and it cannot be interrupted.
  std::vector<Update> collect(MailboxId mailbox, Until until, const Interrupt& interrupt) {
    return advance(mailbox, until, interrupt) ? take(mailbox) : std::vector<Update>();
  }

  virtual RequestId submit(std::span<const Token> prompt, const SamplingParams& params,
                           MailboxId mailbox = kEngineMailbox) = 0;
  // StepLoop describes `advance`, `take` and `cancel_all`.
  virtual bool advance(MailboxId mailbox, Until until, const Interrupt& interrupt) = 0;
  virtual std::vector<Update> take(MailboxId mailbox) = 0;
  virtual void cancel_all(MailboxId mailbox) = 0;
  virtual void cancel(RequestId request) = 0;
  virtual bool idle() = 0;

  virtual FinishReason generate(std::span<const Token> prompt, const SamplingParams& params,
                                const OnUpdate& on_update) = 0;
  virtual std::vector<float> logits(std::span<const Token> tokens, std::optional<int64_t> last,
                                    const Interrupt& interrupt) = 0;
  virtual std::vector<float> attention_mass(std::span<const Token> tokens, std::span<const int32_t> starts,
                                            int64_t last, const Interrupt& interrupt) = 0;
  // Refuses tokens that the model or its cache cannot take.
  virtual void check_tokens(std::span<const Token> tokens) = 0;
  // Prefills the first `prompt` of the tokens, which have been checked, and decodes the others one by one.
  virtual FinishReason replay(std::span<const Token> tokens, int64_t prompt, const OnUpdate& on_update,
                              const Interrupt& interrupt) = 0;

  // Moves a refresh of the disk cache on to its next prefix.
  virtual RefreshState advance_refresh() = 0;
  // Calls `keep_prefix` with the salt that a request with this `cache_salt` has. It refuses a prefix that is
  // too long for a request.
  virtual bool keep(KeepOrder order, const std::string& cache_salt) = 0;

  virtual HookId add_hook(std::span<const std::string> taps, Hook hook) = 0;
  virtual void remove_hook(HookId hook) = 0;

  virtual const ModelSpec& spec() const = 0;
  virtual const ModelInfo& info() const = 0;
  virtual const std::string& precision() const = 0;  // see Runner
  virtual Stats stats() = 0;
  virtual std::vector<std::string> take_warnings() = 0;

 private:
  OwnerProcess owner_;
};

// Opens the model in this process or on ranks. The options must have been checked.
std::unique_ptr<Service> open_service(const std::filesystem::path& folder, const EngineOptions& options,
                                      const ModelSlice& model_slice, const Interrupt& interrupt);
// Returns a service in this process. The runner may be rank 0.
std::unique_ptr<Service> service_of(std::shared_ptr<Runner> runner);

}  // namespace farspan
