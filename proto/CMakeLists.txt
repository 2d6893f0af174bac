add_library(rondo_proto STATIC rondo/v1/rondo.proto)
target_link_libraries(rondo_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
target_include_directories(rondo_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(rondo_proto PRIVATE -w)

protobuf_generate(TARGET rondo_proto LANGUAGE cpp)
protobuf_generate(
  TARGET rondo_proto
  LANGUAGE grpc
  PROTOS rondo/v1/rondo.proto
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
