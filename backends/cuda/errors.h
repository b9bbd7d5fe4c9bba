#pragma once

#include "../plumbing/errors.h"

namespace cuda_backend {

using plumbing::check;
using plumbing::require;
using plumbing::Unsupported;

}  // namespace cuda_backend
