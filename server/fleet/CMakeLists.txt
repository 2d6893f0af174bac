find_package(hiredis REQUIRED)

add_library(
  rondo_fleet STATIC
  claim_table.cc
  codec.cc
  directory.cc
  fleet.cc
  maintenance.cc
  peers.cc
  valkey.cc
  volume.cc)
target_link_libraries(
  rondo_fleet
  PUBLIC rondo_config rondo_engine rondo_metrics
  PRIVATE rondo_fleet_proto absl::random_random hiredis::hiredis OpenSSL::Crypto spdlog::spdlog)
