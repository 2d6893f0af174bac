// gRPC's server reflection, for tools such as grpcurl. gRPC's own would parse a request of any size
// that the port allows, from a caller with no identity.
#pragma once

#include <memory>
#include <string_view>

#include "server/rpc/access.h"
#include "server/rpc/environment.h"
#include "server/rpc/hosted_service.h"

namespace rondo {

// `version` is "v1" or "v1alpha", which have the same messages.
std::unique_ptr<HostedService> MakeReflectionService(std::string_view version,
                                                     Environment& environment,
                                                     const Access& access);

}  // namespace rondo
