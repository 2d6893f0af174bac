#pragma once

#include <memory>

#include "server/rpc/access.h"
#include "server/rpc/environment.h"
#include "server/rpc/hosted_service.h"

namespace rondo {

// grpc.health.v1.Health, which needs no identity. gRPC's own would parse a request of any size.
std::unique_ptr<HostedService> MakeHealthService(Environment& environment, const Access& access);

}  // namespace rondo
