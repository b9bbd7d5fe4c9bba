#pragma once

#include <gmock/gmock.h>

#include "reference/core/error.h"

// Expects `statement` to be refused as bad input, with a message that holds `text`.
#define EXPECT_REFUSED(statement, text)   \
  EXPECT_THAT([&] { (void)(statement); }, \
              ::testing::ThrowsMessage<::moecheck::InputError>(::testing::HasSubstr(text)))
