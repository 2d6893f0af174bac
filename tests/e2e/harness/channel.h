// gRPC channels for tests that make their calls without the client library.
#pragma once

#include <memory>
#include <string>

#include "grpcpp/create_channel.h"

namespace rondo::test {

inline std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                                  grpc::ChannelArguments arguments = {}) {
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

// Each of its streams takes in only 1 KiB unread, so a test that stops reading holds the server up.
// By default gRPC widens the window with the bandwidth that it measures, to tens of MiB.
inline std::shared_ptr<grpc::Channel> OpenNarrowChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 1024);
  return OpenChannel(address, arguments);
}

}  // namespace rondo::test
