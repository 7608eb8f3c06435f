#include "ascend/tiling.h"

int msf::ascend::cube_cores() { return MSF_CUBE_CORES; }
