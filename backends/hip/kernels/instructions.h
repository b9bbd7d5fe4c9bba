// multiply<Instruction>(), in whichever form this platform has it.
#pragma once

#ifdef __HIP_PLATFORM_AMD__
#include "kernels/mfma.h"
#else
#include "kernels/lanewise.h"
#endif
