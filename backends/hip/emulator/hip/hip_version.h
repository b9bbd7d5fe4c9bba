// The emulator stands in for a recent HIP.
#pragma once

#define HIP_VERSION_MAJOR 7
