// The bytes of what one replica leaves for another. proto/rondo/v1/fleet.proto has their layout.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/core/fleet_job.h"
#include "server/core/reply_cache.h"

namespace rondo {

// Empty if no session has ended.
std::string EncodePast(const Past& past);
std::string EncodeReplies(std::span<const ReplyCache::Reply> replies);

// These take any bytes, and give nothing for those that they cannot read.
Past DecodePast(std::string_view bytes);
std::vector<ReplyCache::Reply> DecodeReplies(std::string_view bytes);

}  // namespace rondo
