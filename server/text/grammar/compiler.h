#pragma once

#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "server/text/grammar/source.h"
#include "server/text/token_table.h"

namespace xgrammar {
class CompiledGrammar;
class TokenizerInfo;
}  // namespace xgrammar

namespace rondo {

class HelperProcess;

// Compiles grammars in helper processes, and caches the results, refusals included. Identities
// share no entries, and none can occupy every helper. Thread-safe.
//
// The program's main function must call RunGrammarHelper if it is given kGrammarHelperFlag.
class GrammarCompiler {
 public:
  // The failures are those of HelperProcess::Compile, and Unavailable for a full queue.
  using Result = absl::StatusOr<std::shared_ptr<const xgrammar::CompiledGrammar>>;
  // Runs on any thread with the compiler locked, so it must be quick and must not call it.
  using OnDone = absl::AnyInvocable<void(const Result&) &&>;

  GrammarCompiler();
  ~GrammarCompiler();  // Nobody may still be waiting.

  // `tokens` must outlive the compiler. `waiter` is any address that is the caller's own. On a hit,
  // `on_done` runs before this returns.
  void Compile(const std::string& owner, const TokenTable& tokens, const GrammarSource& source,
               const void* waiter, OnDone on_done);

  // True if the waiter's `on_done` has not run, and now never will.
  bool Withdraw(const void* waiter);

 private:
  struct Job {
    std::string key;
    std::string owner;
    const TokenTable* tokens;
    GrammarSource source;
    bool running = false;
    absl::flat_hash_map<const void*, OnDone> waiters;
  };

  struct Entry {
    std::string key;
    Result result;
    int64_t bytes;
  };

  void Serve(const std::stop_token& stop);
  Result Run(const Job& job, HelperProcess& helper);
  const xgrammar::TokenizerInfo& InfoOf(const TokenTable& tokens);

  // These two need the mutex.
  std::list<Job>::iterator NextJob();
  void Remember(std::string key, const Result& result);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::list<Job> jobs_;     // A queue. NextJob skips identities that have a job running.
  std::list<Entry> cache_;  // The most recently used first.
  absl::flat_hash_map<std::string_view, std::list<Entry>::iterator> index_;
  int64_t cached_bytes_ = 0;

  // Made on first use, since sorting a large vocabulary takes a while.
  std::mutex infos_mutex_;
  std::map<const TokenTable*, std::unique_ptr<xgrammar::TokenizerInfo>> infos_;

  std::vector<std::jthread> threads_;
};

}  // namespace rondo
