// The wire's names for the server's own types.
#pragma once

#include <string>

#include "grpcpp/support/status.h"
#include "kernels/dtype.h"
#include "rondo/v1/rondo.pb.h"
#include "server/config/capacity.h"
#include "server/config/config.h"
#include "server/core/refusal.h"
#include "server/core/request.h"

namespace rondo {

v1::DataType ToWire(DType dtype);
v1::Reason ToWire(Reason reason);
grpc::StatusCode CodeOf(Reason reason);

v1::Session DescribeSession(const Config& config, const SessionKey& key, const Answer& answer);

// All of the answer to ListModels that never changes.
v1::ListModelsResponse DescribeServer(const Config& config, const Capacity& capacity,
                                      const std::string& device);

}  // namespace rondo
