#include "../amdgpu.h"

#include <gtest/gtest.h>
#include <unistd.h>

namespace plumbing {
namespace {

namespace fs = std::filesystem;

class Amdgpu : public ::testing::Test {
 protected:
  void SetUp() override { fs::create_directories(device_ / "hwmon/hwmon7"); }
  void TearDown() override { fs::remove_all(device_); }
  void write(const char* name, int64_t value) {
    std::ofstream(device_ / "hwmon/hwmon7" / name) << value << '\n';
  }
  GpuState read() const { return read_amdgpu(device_); }

 private:
  fs::path device_ = fs::temp_directory_path() / ("moecheck-amdgpu-" + std::to_string(getpid()));
};

TEST_F(Amdgpu, TellsNothingThatTheDriverDoesNot) {
  write("temp2_input", 60'000);
  for (const GpuState& state : {read(), read_amdgpu("/no/such/device")})
    EXPECT_FALSE(state.clock_mhz || state.memory_clock_mhz || state.throttled.has_value());
}

TEST_F(Amdgpu, ReadsBothClocks) {
  write("freq1_input", 2'100'000'000);
  write("freq2_input", 1'300'000'000);
  EXPECT_EQ(read().clock_mhz, 2100);
  EXPECT_EQ(read().memory_clock_mhz, 1300);
}

TEST_F(Amdgpu, IsThrottledWhileAnySensorIsAtItsLimit) {
  write("temp2_crit", 100'000);
  write("temp3_crit", 94'000);
  write("temp2_input", 99'000);
  write("temp3_input", 70'000);
  EXPECT_EQ(read().throttled, false);
  write("temp2_input", 100'000);
  EXPECT_EQ(read().throttled, true);
}

}  // namespace
}  // namespace plumbing
