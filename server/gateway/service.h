#pragma once

#include <memory>

#include "server/config/capacity.h"
#include "server/rpc/access.h"
#include "server/rpc/environment.h"
#include "server/rpc/hosted_service.h"

namespace rondo::gateway {

// vllm.grpc.engine.VllmEngine, which docs/gateway.md describes. The contract knows one model, so it
// serves the config's first language model. The environment and the access must outlive it.
std::unique_ptr<HostedService> MakeService(Environment& environment, const Access& access,
                                           const Capacity& capacity);

}  // namespace rondo::gateway
