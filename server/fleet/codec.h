// The bytes of what one replica leaves for another. proto/rondo/v1/fleet.proto has their layout.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/core/fleet_job.h"
#include "server/core/sessions/reply_cache.h"

namespace rondo {

// Empty if no session has ended.
std::string EncodeHistory(const History& history);
std::string EncodeReplies(std::span<const ReplyCache::Reply> replies);

// These take any bytes, and give nothing for those that they cannot read.
History DecodeHistory(std::string_view bytes);
std::vector<ReplyCache::Reply> DecodeReplies(std::string_view bytes);

}  // namespace rondo
