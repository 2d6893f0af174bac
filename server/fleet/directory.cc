// The keys, of which all but the first start with "rondo:ERA:":
//
//   rondo:era        a hash: id, process, volume, complete, and the cursor of the purge
//   members          the set of replicas that have published
//   session:FILE     a hash: ticket, past, and while it has an owner, owner, identity and bytes
//   owned:REPLICA    the set of its files
//   usage:IDENTITY   a hash: sessions, bytes

#include "server/fleet/directory.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "server/base/random_id.h"

namespace rondo {
namespace {

constexpr std::string_view kFetchEra = R"lua(
local process, me, volume, new_id = unpack(ARGV)
if redis.call('HGET', 'rondo:era', 'process') ~= process then
  redis.call('DEL', 'rondo:era')
  redis.call('HSET', 'rondo:era', 'id', new_id, 'process', process, 'volume', volume, 'cursor', 0)
end
local era = redis.call('HMGET', 'rondo:era', 'id', 'volume', 'complete')
if era[2] ~= volume then
  return redis.error_reply('it serves a fleet whose --state-dir is another folder than this one')
end
local members = 'rondo:' .. era[1] .. ':members'
return {era[1], redis.call('SISMEMBER', members, me), era[3], redis.call('SRANDMEMBER', members)}
)lua";

// A script's own arguments start at ARGV[4].
constexpr std::string_view kPrelude = R"lua(
local process, me, id = unpack(ARGV, 1, 3)
local era = redis.call('HMGET', 'rondo:era', 'id', 'process', 'complete', 'cursor')
if era[1] ~= id or era[2] ~= process then return redis.error_reply('it has lost its data') end
local prefix = 'rondo:' .. id .. ':'
local function key(file) return prefix .. 'session:' .. file end

local function own(file, ticket, identity, bytes)
  redis.call('HSET', key(file), 'owner', me, 'ticket', ticket, 'identity', identity, 'bytes', bytes)
  redis.call('PERSIST', key(file))
  redis.call('SADD', prefix .. 'owned:' .. me, file)
  redis.call('HINCRBY', prefix .. 'usage:' .. identity, 'sessions', 1)
  redis.call('HINCRBY', prefix .. 'usage:' .. identity, 'bytes', bytes)
end

local function disown(file)
  local owner, identity, bytes = unpack(redis.call('HMGET', key(file), 'owner', 'identity', 'bytes'))
  if not owner then return end
  redis.call('HDEL', key(file), 'owner', 'identity', 'bytes')
  redis.call('SREM', prefix .. 'owned:' .. owner, file)
  redis.call('HINCRBY', prefix .. 'usage:' .. identity, 'sessions', -1)
  redis.call('HINCRBY', prefix .. 'usage:' .. identity, 'bytes', '-' .. bytes)
end

local function retire(file, past)
  disown(file)
  if past ~= '' then redis.call('HSET', key(file), 'past', past) end
  redis.call('EXPIRE', key(file), 3600 * redis.call('HEXISTS', key(file), 'past'))
end
)lua";

constexpr std::string_view kPublish = R"lua(
for i = 4, #ARGV, 5 do
  local file, ticket, past, identity, bytes = unpack(ARGV, i, i + 4)
  if ticket == '' then
    if redis.call('EXISTS', key(file)) == 0 then retire(file, past) end
  elseif redis.call('HEXISTS', key(file), 'owner') == 0 then
    own(file, ticket, identity, bytes)
    if past ~= '' then redis.call('HSET', key(file), 'past', past) end
  end
end
return {}
)lua";

constexpr std::string_view kCompareAndSwap = R"lua(
local expected, file, ticket, _, identity, bytes = unpack(ARGV, 4)
local old = redis.call('HMGET', key(file), 'ticket', 'owner', 'past', 'bytes')
if (old[1] or '') ~= expected then return {'changed'} end
if not old[2] and not era[3] then return {'incomplete'} end
disown(file)
local usage = redis.call('HMGET', prefix .. 'usage:' .. identity, 'sessions', 'bytes')
own(file, ticket, identity, old[4] or bytes)  -- A session that moves takes its pages along.
return {'won', old[3], usage[1] or 0, usage[2] or 0}
)lua";

constexpr std::string_view kResize = R"lua(
local limit, file, ticket, _, identity, bytes = unpack(ARGV, 4)
local old = redis.call('HMGET', key(file), 'ticket', 'owner', 'bytes')
if old[1] ~= ticket or old[2] ~= me then return {} end
local used = redis.call('HGET', prefix .. 'usage:' .. identity, 'bytes')
if limit ~= '' and used - old[3] + bytes > tonumber(limit) then return {'over'} end
disown(file)
own(file, ticket, identity, bytes)
return {}
)lua";

// It finds no entry if the claim was made in an earlier era, and has not been published.
constexpr std::string_view kDeleteClaim = R"lua(
local file, ticket, past = unpack(ARGV, 4)
if (redis.call('HGET', key(file), 'ticket') or ticket) == ticket then retire(file, past) end
return {}
)lua";

constexpr std::string_view kRemoveReplica = R"lua(
local files = redis.call('SPOP', prefix .. 'owned:' .. ARGV[4], 256)
for _, file in ipairs(files) do retire(file, '') end
if #files > 0 then return {'more'} end
redis.call('SREM', prefix .. 'members', ARGV[4])
return {}
)lua";

constexpr std::string_view kPurge = R"lua(
if not era[4] then return {} end
local cursor, names = unpack(redis.call('SCAN', era[4], 'MATCH', 'rondo:*:*', 'COUNT', 1000))
for _, name in ipairs(names) do
  if name:sub(1, #prefix) ~= prefix then redis.call('UNLINK', name) end
end
redis.call('HSET', 'rondo:era', 'cursor', cursor)
if cursor == '0' then redis.call('HDEL', 'rondo:era', 'cursor') end
return {}
)lua";

void Add(const FleetDirectory::Entry& entry, std::vector<std::string>& arguments) {
  arguments.insert(arguments.end(), {entry.file, entry.ticket, entry.history, entry.identity,
                                     absl::StrCat(entry.state_bytes)});
}

absl::Status MalformedReply() { return absl::UnavailableError("Valkey's answer makes no sense"); }

}  // namespace

FleetDirectory::FleetDirectory(Valkey& valkey, std::string volume, std::string replica,
                               prometheus::Counter& errors)
    : valkey_(valkey), volume_(std::move(volume)), replica_(std::move(replica)), errors_(errors) {}

absl::StatusOr<FleetDirectory::Era> FleetDirectory::FetchEra() {
  ABSL_ASSIGN_OR_RETURN(const Values values, Send(kFetchEra, {replica_, volume_, RandomId()}));
  if (values.size() != 4) return MalformedReply();
  return Era{.id = values[0],
             .joined = values[1] == "1",
             .complete = !values[2].empty(),
             .some_member = values[3]};
}

absl::Status FleetDirectory::Publish(const Era& era, std::span<const Entry> entries) {
  constexpr size_t kBatch = 256;  // Valkey does nothing else while a script runs.
  for (size_t first = 0; first < entries.size(); first += kBatch) {
    Values arguments;
    for (const Entry& entry : entries.subspan(first, std::min(kBatch, entries.size() - first))) {
      Add(entry, arguments);
    }
    ABSL_RETURN_IF_ERROR(RunIn(era.id, kPublish, std::move(arguments)).status());
  }
  return RunIn(era.id, "return {redis.call('SADD', prefix .. 'members', me)}", {}).status();
}

void FleetDirectory::Resume(const Era& era) {
  const std::lock_guard lock(mutex_);
  era_ = era.id;
}

absl::StatusOr<std::vector<std::string>> FleetDirectory::Members() {
  return Run("return redis.call('SMEMBERS', prefix .. 'members')", {});
}

absl::Status FleetDirectory::MarkComplete() {
  return Run("return {redis.call('HSET', 'rondo:era', 'complete', 1)}", {}).status();
}

absl::StatusOr<FleetDirectory::Owner> FleetDirectory::Find(const std::string& file) {
  ABSL_ASSIGN_OR_RETURN(const Values values,
                        Run("return redis.call('HMGET', key(ARGV[4]), 'owner', 'ticket')", {file}));
  if (values.size() != 2) return MalformedReply();
  return Owner{.replica = values[0], .ticket = values[1]};
}

absl::StatusOr<std::optional<FleetDirectory::SwapResult>> FleetDirectory::CompareAndSwap(
    const std::string& expected, const Entry& entry) {
  Values arguments = {expected};
  Add(entry, arguments);
  ABSL_ASSIGN_OR_RETURN(const Values values, Run(kCompareAndSwap, std::move(arguments)));
  if (values == Values{"changed"}) return std::nullopt;
  if (values == Values{"incomplete"}) {
    return absl::UnavailableError(
        "Valkey has lost its data, and not every replica has said again what it owns");
  }
  SwapResult swapped;
  if (values.size() != 4 || !absl::SimpleAtoi(values[2], &swapped.other_usage.sessions) ||
      !absl::SimpleAtoi(values[3], &swapped.other_usage.state_bytes)) {
    return MalformedReply();
  }
  swapped.history = values[1];
  return swapped;
}

absl::StatusOr<bool> FleetDirectory::Resize(const Entry& entry, std::optional<int64_t> limit) {
  Values arguments = {limit ? absl::StrCat(*limit) : ""};
  Add(entry, arguments);
  ABSL_ASSIGN_OR_RETURN(const Values over, Run(kResize, std::move(arguments)));
  return over.empty();
}

absl::Status FleetDirectory::DeleteClaim(const Entry& entry) {
  return Run(kDeleteClaim, {entry.file, entry.ticket, entry.history}).status();
}

absl::Status FleetDirectory::RemoveReplica(const std::string& replica) {
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const Values more, Run(kRemoveReplica, {replica}));
    if (more.empty()) return absl::OkStatus();
  }
}

absl::Status FleetDirectory::Purge() { return Run(kPurge, {}).status(); }

absl::StatusOr<FleetDirectory::Values> FleetDirectory::Run(std::string_view script,
                                                           Values arguments) {
  std::unique_lock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const std::string era, era_);
  lock.unlock();
  return RunIn(era, script, std::move(arguments));
}

absl::StatusOr<FleetDirectory::Values> FleetDirectory::RunIn(const std::string& era,
                                                             std::string_view script,
                                                             Values arguments) {
  arguments.insert(arguments.begin(), {replica_, era});
  return Send(absl::StrCat(kPrelude, script), arguments);
}

absl::StatusOr<FleetDirectory::Values> FleetDirectory::Send(std::string_view script,
                                                            const Values& arguments) {
  absl::StatusOr<Values> values = valkey_.Run(script, arguments);
  if (!values.ok()) {
    errors_.Increment();
    const std::lock_guard lock(mutex_);
    era_ = values.status();
  }
  return values;
}

}  // namespace rondo
