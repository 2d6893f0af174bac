# rondo_proto_library(NAME PROTOS ... [STUBS]) builds the messages, and with STUBS the services too.
function(rondo_proto_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg STUBS "" PROTOS)
  add_library(${name} STATIC ${arg_PROTOS})
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf)
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
  target_compile_options(${name} PRIVATE -w)
  protobuf_generate(TARGET ${name} LANGUAGE cpp)
  if(arg_STUBS)
    target_link_libraries(${name} PUBLIC gRPC::grpc++)
    protobuf_generate(
      TARGET ${name}
      LANGUAGE grpc
      PROTOS ${arg_PROTOS}
      GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
      PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
  endif()
endfunction()

rondo_proto_library(rondo_proto PROTOS rondo/v1/rondo.proto STUBS)
rondo_proto_library(rondo_fleet_proto PROTOS rondo/v1/fleet.proto STUBS)
rondo_proto_library(rondo_record_proto PROTOS rondo/v1/record.proto)

# The server's main port needs no stubs: see server/rpc/guarded_service.h.
rondo_proto_library(rondo_server_proto PROTOS grpc/health/v1/health.proto rondo/v1/config.proto)
rondo_proto_library(rondo_inference_proto PROTOS inference/inference.proto)
rondo_proto_library(rondo_reflection_proto PROTOS grpc/reflection/v1/reflection.proto)
rondo_proto_library(rondo_vllm_proto PROTOS vllm/engine.proto)

# Writes proto/reasons.h. It is done now, and not by the build, since nearly every target needs it.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/tools/reasons.py cpp
                OUTPUT_VARIABLE reasons COMMAND_ERROR_IS_FATAL ANY)
file(CONFIGURE OUTPUT reasons.h CONTENT "${reasons}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS tools/reasons.py rondo/v1/rondo.proto)
