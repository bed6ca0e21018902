#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/util/env.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <tuple>
#include <vector>

namespace leanops::test {

/// Why nothing can run on this device, or null.
inline const char* reason_to_skip(at::Device device) {
  if (device.is_cpu()) return nullptr;
#ifdef LEANOPS_WITH_CUDA
  return at::hasCUDA() ? nullptr : "there is no GPU";
#else
  return "leanops was built without CUDA";
#endif
}

/// The devices that tests can run on. GoogleTest prints lines for each test that skips, so those for a missing GPU are
/// left out instead. One line says so, unless the filter leaves them out anyway.
inline const std::vector<at::DeviceType>& usable_devices() {
  static const std::vector<at::DeviceType> devices = []() -> std::vector<at::DeviceType> {
    const char* reason = reason_to_skip(at::kCUDA);
    if (!reason) return {at::kCPU, at::kCUDA};
    if (testing::GTEST_FLAG(filter).find("-*_cuda") == std::string::npos) {
      if (c10::utils::check_env("LEANOPS_REQUIRE_GPU") == true) {
        std::cerr << "LEANOPS_REQUIRE_GPU is set, but " << reason << ".\n";
        std::_Exit(EXIT_FAILURE);
      }
      std::cout << "The CUDA tests are left out, because " << reason << ".\n";
    }
    return {at::kCPU};
  }();
  return devices;
}

/// What every table's rows start with.
struct Named {
  std::string name;

  friend std::ostream& operator<<(std::ostream& stream, const Named& row) { return stream << row.name; }
};

/// Runs each test on each row of a table, on each device.
template <class Row>
class TableTest : public testing::TestWithParam<std::tuple<Row, at::DeviceType>> {
 protected:
  void SetUp() override { at::manual_seed(0); }

  const Row& row = std::get<0>(this->GetParam());
  const at::Device device = std::get<1>(this->GetParam());
};

template <class Row>
std::string name_of_case(const testing::TestParamInfo<std::tuple<Row, at::DeviceType>>& test) {
  return c10::str(std::get<0>(test.param).name, "_", std::get<1>(test.param));
}

#define LEANOPS_TEST_TABLE(Suite, rows)                                                                       \
  INSTANTIATE_TEST_SUITE_P(                                                                                   \
      , Suite, testing::Combine(testing::ValuesIn(rows), testing::ValuesIn(leanops::test::usable_devices())), \
      [](const auto& test) { return leanops::test::name_of_case(test); })

/// Whether `call` throws an `Error` whose message has `text` in it.
template <class Error, class Call>
testing::AssertionResult refuses(const Call& call, const std::string& text) {
  try {
    call();
  } catch (const c10::Error& error) {
    if (dynamic_cast<const Error*>(&error) && error.msg().find(text) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "it threw " << c10::demangle(typeid(error).name()) << ": " << error.msg();
  }
  return testing::AssertionFailure() << "it threw nothing";
}

/// Whether two tensors, on any devices, have the same dtype, shape and values.
inline bool same(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.cpu().equal(b.cpu());
}

}  // namespace leanops::test
