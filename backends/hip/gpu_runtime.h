// The runtime that ../plumbing calls: HIP's, on either of its platforms.
#pragma once

#ifdef __HIP_PLATFORM_NVIDIA__
#include "platform/nvidia_adapter.h"
#else
#include "platform/amd_adapter.h"
#endif

#define GPU(name) hip##name
#define GPU_RUNTIME "HIP"
