add_library(rondo_proto STATIC rondo/v1/rondo.proto)
target_link_libraries(rondo_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
target_include_directories(rondo_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_compile_options(rondo_proto PRIVATE -w)

protobuf_generate(TARGET rondo_proto LANGUAGE cpp)
protobuf_generate(
  TARGET rondo_proto
  LANGUAGE grpc
  PROTOS rondo/v1/rondo.proto
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")

# Between replicas.
add_library(rondo_fleet_proto STATIC rondo/v1/fleet.proto)
target_link_libraries(rondo_fleet_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
target_include_directories(rondo_fleet_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(rondo_fleet_proto PRIVATE -w)
protobuf_generate(TARGET rondo_fleet_proto LANGUAGE cpp)
protobuf_generate(
  TARGET rondo_fleet_proto
  LANGUAGE grpc
  PROTOS rondo/v1/fleet.proto
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")

# Messages without stubs, for the server alone.
add_library(rondo_server_proto STATIC grpc/health/v1/health.proto rondo/v1/config.proto)
target_link_libraries(rondo_server_proto PUBLIC protobuf::libprotobuf)
target_include_directories(rondo_server_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(rondo_server_proto PRIVATE -w)
protobuf_generate(TARGET rondo_server_proto LANGUAGE cpp)

# In a state folder's files.
add_library(rondo_record_proto STATIC rondo/v1/record.proto)
target_link_libraries(rondo_record_proto PUBLIC protobuf::libprotobuf)
target_include_directories(rondo_record_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(rondo_record_proto PRIVATE -w)
protobuf_generate(TARGET rondo_record_proto LANGUAGE cpp)

add_library(rondo_inference_proto STATIC inference/inference.proto)
target_link_libraries(rondo_inference_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
target_include_directories(rondo_inference_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(rondo_inference_proto PRIVATE -w)
protobuf_generate(TARGET rondo_inference_proto LANGUAGE cpp)
protobuf_generate(
  TARGET rondo_inference_proto
  LANGUAGE grpc
  PROTOS inference/inference.proto
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")

add_library(rondo_reflection_proto STATIC grpc/reflection/v1/reflection.proto)
target_link_libraries(rondo_reflection_proto PUBLIC protobuf::libprotobuf)
target_include_directories(rondo_reflection_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(rondo_reflection_proto PRIVATE -w)
protobuf_generate(TARGET rondo_reflection_proto LANGUAGE cpp)
