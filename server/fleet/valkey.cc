#include "server/fleet/valkey.h"

#include <hiredis/hiredis.h>

#include <cstddef>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/base/address.h"

namespace rondo {
namespace {

using Reply = std::unique_ptr<redisReply, decltype(&freeReplyObject)>;

constexpr timeval kTimeout{.tv_sec = 2, .tv_usec = 0};

std::string TextOf(const redisReply& reply) {
  if (reply.type == REDIS_REPLY_INTEGER) return absl::StrCat(reply.integer);
  return reply.str != nullptr ? std::string(reply.str, reply.len) : "";
}

// The value of the line "name:value" in Valkey's answer to INFO, or empty if there is no such line.
std::string FieldOf(std::string_view info, std::string_view name) {
  for (std::string_view line : absl::StrSplit(info, "\r\n")) {
    if (absl::ConsumePrefix(&line, name) && absl::ConsumePrefix(&line, ":"))
      return std::string(line);
  }
  return "";
}

}  // namespace

struct Valkey::Connection {
  absl::StatusOr<Reply> Send(const std::vector<std::string_view>& command) const {
    std::vector<const char*> words;
    std::vector<size_t> sizes;
    for (const std::string_view word : command) {
      words.push_back(word.data());
      sizes.push_back(word.size());
    }
    Reply reply(static_cast<redisReply*>(redisCommandArgv(
                    context.get(), static_cast<int>(words.size()), words.data(), sizes.data())),
                freeReplyObject);
    if (reply == nullptr) return Failure(context->errstr);
    if (reply->type == REDIS_REPLY_ERROR) return Failure(TextOf(*reply));
    return reply;
  }

  absl::Status Failure(std::string_view cause) const {
    return absl::UnavailableError(absl::StrCat("Valkey at ", address, ": ", cause));
  }

  std::string_view address;
  std::unique_ptr<redisContext, decltype(&redisFree)> context{nullptr, redisFree};
  std::string process;
};

Valkey::Valkey(std::string address, std::string password)
    : address_(std::move(address)), password_(std::move(password)) {}

Valkey::~Valkey() = default;

absl::StatusOr<std::vector<std::string>> Valkey::Run(std::string_view script,
                                                     std::span<const std::string> arguments) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Connection> connection, TakeConnection());
  std::vector<std::string_view> command = {"EVAL", script, "0", connection->process};
  command.insert(command.end(), arguments.begin(), arguments.end());
  const absl::StatusOr<Reply> reply = connection->Send(command);

  const std::lock_guard lock(mutex_);
  if (!reply.ok()) {
    idle_.clear();  // If one is broken, the others most likely are.
    return reply.status();
  }
  idle_.push_back(std::move(connection));
  std::vector<std::string> values;
  for (const redisReply* value : std::span((*reply)->element, (*reply)->elements)) {
    values.push_back(TextOf(*value));
  }
  return values;
}

absl::StatusOr<std::unique_ptr<Valkey::Connection>> Valkey::TakeConnection() {
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    std::unique_ptr<Connection> connection = std::move(idle_.back());
    idle_.pop_back();
    return connection;
  }
  return Connect();
}

absl::StatusOr<std::unique_ptr<Valkey::Connection>> Valkey::Connect() const {
  auto connection = std::make_unique<Connection>();
  connection->address = address_;
  const std::optional<int> port = PortOf(address_);
  if (!port) return connection->Failure("no port");
  redisContext* context = redisConnectWithTimeout(BareHostOf(address_).c_str(), *port, kTimeout);
  connection->context.reset(context);
  if (context == nullptr) return connection->Failure("out of memory");
  if (context->err != 0 || redisSetTimeout(context, kTimeout) != REDIS_OK) {
    return connection->Failure(context->errstr);
  }

  if (!password_.empty()) {
    ABSL_RETURN_IF_ERROR(connection->Send({"AUTH", password_}).status());
  }
  ABSL_ASSIGN_OR_RETURN(const Reply reply, connection->Send({"INFO", "server", "memory"}));
  const std::string info = TextOf(*reply);
  if (FieldOf(info, "maxmemory_policy") != "noeviction") {
    return connection->Failure("its maxmemory-policy must be noeviction");
  }
  connection->process = FieldOf(info, "run_id");
  if (connection->process.empty()) return connection->Failure("INFO gives no run_id");
  return connection;
}

}  // namespace rondo
