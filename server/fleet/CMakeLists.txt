find_package(hiredis REQUIRED)
find_package(OpenSSL REQUIRED)

add_library(
  rondo_fleet STATIC
  codec.cc
  directory.cc
  fleet.cc
  holdings.cc
  peers.cc
  upkeep.cc
  valkey.cc
  volume.cc)
target_link_libraries(
  rondo_fleet
  PUBLIC rondo_rpc
  PRIVATE rondo_fleet_proto absl::random_random hiredis::hiredis OpenSSL::Crypto spdlog::spdlog
          ${XXHASH_LIBRARY})
