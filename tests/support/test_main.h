// What the main function of every test program provides.
#pragma once

#include <filesystem>
#include <string>

#include "gtest/gtest.h"

namespace rondo::test {

// The folder of the running program, which also holds rondo-server and rondo.
std::filesystem::path BinaryFolder();

// tests/data.
std::filesystem::path DataFolder();

enum class Device { kCpu, kCuda };

// Call from SetUp. Without a GPU the test is skipped, or fails if --require-gpu was given.
void NeedGpu();

class GpuTest : public testing::Test {
 protected:
  void SetUp() override { NeedGpu(); }
};

// A test that runs once on each device:
//
//   class MyTest : public DeviceTest {};
//   RONDO_ON_EACH_DEVICE(MyTest);
class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam() == Device::kCuda) NeedGpu();
  }
};

inline std::string NameOfDevice(const testing::TestParamInfo<Device>& info) {
  return info.param == Device::kCpu ? "Cpu" : "Cuda";
}

#define RONDO_ON_EACH_DEVICE(suite)                                                        \
  INSTANTIATE_TEST_SUITE_P(                                                                \
      , suite, testing::Values(::rondo::test::Device::kCpu, ::rondo::test::Device::kCuda), \
      ::rondo::test::NameOfDevice)

}  // namespace rondo::test
