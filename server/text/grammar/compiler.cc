#include "server/text/grammar/compiler.h"

#include <pthread.h>

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/text/grammar/helper_process.h"
#include "xgrammar/compiler.h"

namespace rondo {
namespace {

constexpr int kHelpers = 2;
constexpr int kMaxJobsPerOwner = 256;
constexpr int64_t kCacheBytes = 256 << 20;
constexpr int64_t kEntryOverheadBytes = 1024;

}  // namespace

GrammarCompiler::GrammarCompiler() {
  for (int helper = 0; helper < kHelpers; ++helper) {
    threads_.emplace_back([this](const std::stop_token& stop) { Serve(stop); });
  }
}

GrammarCompiler::~GrammarCompiler() = default;

void GrammarCompiler::Compile(const std::string& owner, const TokenTable& tokens,
                              const GrammarSource& source, const void* waiter, OnDone on_done) {
  std::string key = absl::StrCat(reinterpret_cast<uintptr_t>(&tokens), " ", owner.size(), " ",
                                 owner, static_cast<int>(source.kind), source.text);
  const std::lock_guard lock(mutex_);
  if (const auto hit = index_.find(key); hit != index_.end()) {
    cache_.splice(cache_.begin(), cache_, hit->second);
    return std::move(on_done)(hit->second->result);
  }
  auto job = std::ranges::find(jobs_, key, &Job::key);
  if (job == jobs_.end()) {
    if (std::ranges::count(jobs_, owner, &Job::owner) >= kMaxJobsPerOwner) {
      return std::move(on_done)(absl::UnavailableError(
          absl::StrCat("the caller already has ", kMaxJobsPerOwner, " waiting to be compiled")));
    }
    job = jobs_.insert(
        job, {.key = std::move(key), .owner = owner, .tokens = &tokens, .source = source});
    changed_.notify_all();
  }
  job->waiters.emplace(waiter, std::move(on_done));
}

bool GrammarCompiler::Withdraw(const void* waiter) {
  const std::lock_guard lock(mutex_);
  for (auto job = jobs_.begin(); job != jobs_.end(); ++job) {
    if (job->waiters.erase(waiter) == 0) continue;
    if (job->waiters.empty() && !job->running) jobs_.erase(job);
    return true;
  }
  return false;
}

void GrammarCompiler::Serve(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "rondo-grammar");
  HelperProcess helper(stop);
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return NextJob() != jobs_.end(); })) {
    const auto job = NextJob();
    job->running = true;
    lock.unlock();
    const Result result = Run(*job, helper);
    lock.lock();

    for (auto& [waiter, on_done] : job->waiters) std::move(on_done)(result);
    // Any other failure might not happen again.
    if (result.ok() || absl::IsInvalidArgument(result.status()) ||
        absl::IsOutOfRange(result.status())) {
      Remember(std::move(job->key), result);
    }
    // Owners take turns: this one's other grammars go behind everyone else's.
    const std::string owner = std::move(job->owner);
    jobs_.erase(job);
    jobs_.sort([&](const Job& a, const Job& b) { return a.owner != owner && b.owner == owner; });
    changed_.notify_all();
  }
}

GrammarCompiler::Result GrammarCompiler::Run(const Job& job, HelperProcess& helper) {
  ABSL_ASSIGN_OR_RETURN(const std::string json, helper.Compile(*job.tokens, job.source));
  auto read = xgrammar::CompiledGrammar::DeserializeJSON(json, InfoOf(*job.tokens));
  if (const auto* compiled = std::get_if<xgrammar::CompiledGrammar>(&read)) {
    return std::make_shared<const xgrammar::CompiledGrammar>(*compiled);
  }
  return absl::InvalidArgumentError("xgrammar cannot read back what it compiled it to");
}

const xgrammar::TokenizerInfo& GrammarCompiler::InfoOf(const TokenTable& tokens) {
  const std::lock_guard lock(infos_mutex_);
  auto& info = infos_[&tokens];
  if (!info) info = std::make_unique<xgrammar::TokenizerInfo>(MakeTokenizerInfo(tokens.bytes()));
  return *info;
}

// An identity gets one helper at a time. Without identities all callers are one, who may have all.
std::list<GrammarCompiler::Job>::iterator GrammarCompiler::NextJob() {
  std::vector<std::string_view> busy;
  for (const Job& job : jobs_) {
    if (job.running && !job.owner.empty()) busy.push_back(job.owner);
  }
  return std::ranges::find_if(jobs_, [&](const Job& job) {
    return !job.running && std::ranges::count(busy, job.owner) == 0;
  });
}

void GrammarCompiler::Remember(std::string key, const Result& result) {
  const int64_t bytes = kEntryOverheadBytes + std::ssize(key) +
                        (result.ok() ? static_cast<int64_t>((*result)->MemorySizeBytes()) : 0);
  cache_.push_front({.key = std::move(key), .result = result, .bytes = bytes});
  index_.emplace(cache_.front().key, cache_.begin());
  for (cached_bytes_ += bytes; cached_bytes_ > kCacheBytes; cache_.pop_back()) {
    cached_bytes_ -= cache_.back().bytes;
    index_.erase(cache_.back().key);
  }
}

}  // namespace rondo
