#include "server/fleet/codec.h"

#include <cstddef>
#include <memory>
#include <utility>

#include "rondo/v1/fleet.pb.h"
#include "server/base/checksum.h"

namespace rondo {
namespace {

constexpr size_t kChecksumDigits = 16;

std::shared_ptr<Payload> PayloadWith(std::string output) {
  const auto owner = std::make_shared<std::string>(std::move(output));
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(*owner));
  return std::make_shared<Payload>(Lease(owner, bytes.data()), nullptr, bytes);
}

}  // namespace

std::string EncodeHistory(const History& history) {
  if (history.endings.empty()) return "";
  v1::PastSessions message;
  for (const auto& [opening_request, why] : history.endings) {
    v1::PastSessions::Ending& ending = *message.add_endings();
    ending.set_opening_request(opening_request);
    ending.set_expired(why == Reason::kSessionExpired);
  }
  message.set_last_epoch(Number(history.last_epoch));
  return message.SerializeAsString();
}

History DecodeHistory(std::string_view bytes) {
  v1::PastSessions message;
  if (!message.ParseFromString(bytes)) return {};
  History history{.last_epoch = Epoch{message.last_epoch()}};
  for (const v1::PastSessions::Ending& ending : message.endings()) {
    history.endings.push_back({ending.opening_request(), ending.expired()
                                                             ? Reason::kSessionExpired
                                                             : Reason::kSessionClosed});
  }
  return history;
}

std::string EncodeReplies(std::span<const ReplyCache::Reply> replies) {
  v1::SavedReplies message;
  for (const ReplyCache::Reply& reply : replies) {
    if (reply.payload->delivers()) continue;  // Its output went to shared memory on this host.
    v1::SavedReplies::Reply& saved = *message.add_replies();
    saved.set_epoch(Number(reply.epoch));
    saved.set_request_id(reply.request.request_id);
    saved.set_position(Number(reply.request.position));
    saved.set_tokens(reply.request.tokens);
    saved.set_draft(reply.request.draft);
    saved.set_rewind(reply.request.rewind);
    saved.set_readout(static_cast<int>(reply.request.readout));
    saved.set_input_digest(reply.request.input_digest);
    saved.set_not_finite(reply.answer.refusal.has_value());
    saved.set_next_epoch(Number(reply.answer.epoch));
    saved.set_next_position(Number(reply.answer.position));
    saved.set_rewindable_tokens(reply.answer.rewindable_tokens);
    saved.set_output(reply.payload->ReadOutput());
  }
  const std::string bytes = message.SerializeAsString();
  // The file of replies is not synced, so a loss of power can leave anything in it.
  return HexOf(ChecksumOf(bytes)) + bytes;
}

std::vector<ReplyCache::Reply> DecodeReplies(std::string_view bytes) {
  if (bytes.size() < kChecksumDigits) return {};
  const std::string_view body = bytes.substr(kChecksumDigits);
  v1::SavedReplies message;
  if (!bytes.starts_with(HexOf(ChecksumOf(body))) || !message.ParseFromString(body)) return {};
  std::vector<ReplyCache::Reply> replies;
  for (v1::SavedReplies::Reply& saved : *message.mutable_replies()) {
    replies.push_back({.epoch = Epoch{saved.epoch()},
                       .request = {.request_id = saved.request_id(),
                                   .position = Position{saved.position()},
                                   .tokens = saved.tokens(),
                                   .draft = saved.draft(),
                                   .rewind = saved.rewind(),
                                   .readout = static_cast<Readout>(saved.readout()),
                                   .input_digest = saved.input_digest()},
                       .answer = {.epoch = Epoch{saved.next_epoch()},
                                  .position = Position{saved.next_position()},
                                  .rewindable_tokens = saved.rewindable_tokens()},
                       .payload = PayloadWith(std::move(*saved.mutable_output()))});
    if (saved.not_finite()) replies.back().answer.refusal = NotFinite(/*committed=*/true);
  }
  return replies;
}

}  // namespace rondo
