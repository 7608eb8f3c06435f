// The names of CANN's runtime that the host code and the stubs use.
#pragma once

#include <stdint.h>

extern "C" const char* aclrtGetSocName();
