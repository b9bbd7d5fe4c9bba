// The runtime that ../plumbing calls.
#pragma once

#include <cuda_runtime_api.h>

#define GPU(name) cuda##name
#define GPU_RUNTIME "CUDA"
