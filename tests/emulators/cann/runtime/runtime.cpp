#include "runtime.h"

#include <string.h>

#include "acl/acl.h"

StandInDevice stand_in_device{"Ascend910B3", 0, 0};

const char* aclrtGetSocName() { return stand_in_device.chip; }

// CANN compares only the family with the one that was built for.
bool cann::is_right_chip() {
  const char *chip = stand_in_device.chip, *family = "Ascend910B";
  return chip && strlen(chip) > strlen(family) && strncmp(chip, family, strlen(family)) == 0;
}
