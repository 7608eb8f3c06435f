// Asks CANN which chip this is. All of the 910B family run the same code.
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "acl/acl.h"
#include "ascend/tiling.h"

namespace msf::ascend {
namespace {

int cube_cores_of(const char* chip) {
  static constexpr std::pair<std::string_view, int> kChips[] = {
      {"Ascend910B1", 24}, {"Ascend910B2", 24}, {"Ascend910B2C", 24},
      {"Ascend910B3", 20}, {"Ascend910B4", 20}, {"Ascend910B4-1", 20}};
  if (!chip) throw std::runtime_error("CANN cannot tell which chip this is");
  for (const auto& [known, cores] : kChips) {
    if (chip == known) return cores;
  }
  throw std::runtime_error("the kernels were built for " MSF_SOC_VERSION ", and this chip is " +
                           std::string(chip));
}

}  // namespace

int cube_cores() {
  static const int count = cube_cores_of(aclrtGetSocName());
  return count;
}

}  // namespace msf::ascend
